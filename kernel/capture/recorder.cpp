#include "recorder.h"

#include <ATen/ScalarOps.h>
#include <torch/library.h>

#include "../aten/lowerings.h"
#include "access.h"
#include "overrides.h"
#include "views.h"

namespace add2::fuse {
namespace {

enum class Role {
  Other,
  Composite,  // It calls other operators, and touches no element itself.
  Blind,      // It looks at no element of its arguments.
  Step,
};

struct Operator : Overload {
  using Overload::Overload;

  Role role = Role::Other;
  bool is_convolution = (name_of(op) == "convolution" || name_of(op) == "_convolution") && !writes;
  bool is_empty = name_of(op).find("empty") != std::string::npos;  // As `empty_like` is.
  mutable LeftCalls left;
  // A kernel under this key works the keys out anew, and would drop ours.
  c10::DispatchKeySet skipped = {};
};

auto& known_operators =
    *new ska::flat_hash_map<const c10::FunctionSchema*, std::unique_ptr<Operator>>;

Role role_of(const Overload& overload) {
  using Key = c10::DispatchKey;
  const c10::OperatorHandle& op = overload.op;
  const std::string name = name_of(op);
  const uint32_t traits = overload.rule ? overload.rule->traits : 0;
  const bool is_like = name.size() > 5 && name.substr(name.size() - 5) == "_like";
  if (traits & kCallsOthers ||
      (op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
       !op.hasKernelForDispatchKey(Key::CPU) && !op.hasKernelForDispatchKey(Key::CUDA)))
    return Role::Composite;
  if (!overload.writes && (is_like || name.rfind("new_", 0) == 0 || name.rfind("empty", 0) == 0))
    return Role::Blind;
  return overload.lower ? Role::Step : Role::Other;
}

// Null for another library's operator.
const Operator* operator_of(const c10::OperatorHandle& op) {
  const auto found = known_operators.find(&op.schema());
  return found == known_operators.end() ? nullptr : found->second.get();
}

// What one pass over a call's tensors tells.
struct Survey {
  explicit Survey(Arguments arguments) {
    for (const c10::IValue& argument : arguments) {
      for_each_tensor(argument, [&](const Tensor& x) {
        has_pending |= bool(LazyTensor::of(x, LazyStorage::State::Stale));
        is_on_gpu |= x.is_cuda();
        if (x.unsafeGetTensorImpl()->autograd_meta())
          concerns_autograd |= needs_grad(x) || has_tangent(x);
      });
    }
  }

  bool has_pending = false, is_on_gpu = false;
  bool concerns_autograd = false;  // If not, the call is spared the way down.
};

// A convolution adds its bias with an operator, which is then worth hearing of.
bool has_large_bias(const Operator& known, const torch::jit::Stack& stack) {
  if (!known.is_convolution) return false;
  const Arguments arguments = arguments_of(known.op, stack);
  const Tensor& input = arguments[0].toTensor();
  return arguments[2].isTensor() && arguments[2].toTensor().defined() && input.is_cuda() &&
         input.numel() > cuda::tuning::kCompiledAbove / 4;
}

// The site of the operator that has come, and whether to defer it or the writes to its results.
std::pair<Site*, bool> visit_site(const Operator& known) {
  Call* const call = Call::here();
  BackwardPass* const pass = call ? nullptr : BackwardPass::here();
  Site* const site = call   ? call->path.advance(&known)
                     : pass ? pass->path.advance(&known)
                            : nullptr;
  const bool is_rows = call && call->kind == Call::Kind::Rows;
  return {site,
          !site || log || is_rows || known.lower == lower::foreach || site->is_worth_trying()};
}

// Runs one of torch's own operators. If its new results are adopted, writes to them may wait.
void run_kernel(const Operator& known, c10::DispatchKeySet keys, torch::jit::Stack* stack,
                bool adopts) {
  using State = LazyStorage::State;
  const auto inside = scoped(running, Running::Kernel);
  known.op.redispatchBoxed(keys, stack);
  // An empty tensor is about to be filled, often through slices. Only the views of a stale tensor
  // are followed, so that writes through them may wait too.
  const State state = known.is_empty ? State::Stale : State::Private;
  for (size_t i = 1; adopts && i <= known.op.schema().returns().size(); ++i) {
    if (stack->end()[-i].isTensor()) LazyTensor::adopt(stack->end()[-i].toTensor(), state);
  }
}

// Before an operator that torch runs. One that `is_skipped` has gained nothing at its site so far.
void flush_for(const c10::OperatorHandle& op, const Operator* known, const torch::jit::Stack& stack,
               bool is_skipped = false) {
  Tape::check_may_run();
  if (known && !is_skipped) known->left.count(arguments_of(op, stack));
  // Another library's operator may write whatever it is given.
  flush_for_arguments(arguments_of(op, stack), known ? known->writes : ~uint64_t{0});
  if (!log || !Call::here()) return;
  const bool has_rule = known && known->role == Role::Step;
  log->left.push_back(
      {name_of(op), has_rule ? Log::Left::Reason::Declined : Log::Left::Reason::NoRule});
}

void read_cpu_scalar(const Rule& rule, c10::IValue* arguments) {
  if (!is_cpu_scalar_operand(rule, Arguments(arguments, 2))) return;
  const Tensor& other = arguments[1].toTensor();
  Tape::get().flush_for({&other}, {});
  const BelowEverything below;
  arguments[1] = at::native::wrapped_scalar_tensor(other.item());
}

// Replaces the call's arguments with its results, unless it declines.
bool put_on_tape(const Operator& known, torch::jit::Stack& stack, bool is_on_gpu) {
  const Locked locked;
  Call* const call = Call::here();
  if (!call && !BackwardPass::is_in_fused_node()) return false;
  if (is_called_by_extension() || is_overridden(known.op, is_on_gpu)) return false;
  const auto recording = scoped(running, Running::Recorder);
  const Arguments arguments = arguments_of(known.op, stack);
  Lowering lowering(known, arguments, call);
  // The rows of a list may each have another.
  if (!lowering.raises())
    read_cpu_scalar(*known.rule, stack.data() + stack.size() - arguments.size());
  if (!lowering.record()) return false;
  Tape& tape = Tape::get();
  if (tape.must_run_at_once([&] { return call && call->runs_only_operators(); })) {
    tape.compute(lowering.results, std::move(lowering.due));
  } else if (!lowering.due.empty()) {
    tape.run(std::move(lowering.due));
  }
  torch::jit::drop(stack, arguments.size());
  for (Tensor& result : lowering.results) stack.emplace_back(std::move(result));
  if (lowering.list_result) stack.emplace_back(std::move(*lowering.list_result));
  return true;
}

// The kernel above autograd.
void watch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kAutocast({Key::AutocastCPU, Key::AutocastCUDA});
  const auto inside = scoped(running, Running::Operator);
  keys = keys.remove(kRecorderKey);
  const Operator* const known = operator_of(op);
  if (!are_ordinary(keys) || !known) {
    // A wrapper's inner tensors cannot be seen from here.
    if (!are_ordinary(keys) && !Tape::is_idle()) Locked(), Tape::get().materialize_all();
    if (are_ordinary(keys)) flush_for(op, known, *stack);
    const Watching paused(false);
    return op.redispatchBoxed(keys, stack);
  }
  if (keys.has_any(kAutocast)) return op.redispatchBoxed(keys, stack);  // It comes back cast.
  const auto [site, is_tried] = visit_site(*known);
  const auto at_site = scoped(current_site, site);

  if (known->lower) {
    const Survey survey(arguments_of(op, *stack));
    if (known->role != Role::Step) {
      if (!survey.concerns_autograd && put_on_tape(*known, *stack, survey.is_on_gpu)) return;
    } else if (is_tried || survey.has_pending) {
      if (survey.concerns_autograd)
        return op.redispatchBoxed((keys - known->skipped).add(kLowKey), stack);
      const Watching paused(false);
      if (put_on_tape(*known, *stack, survey.is_on_gpu)) {
        if (known->target >= 0 && keys.has(Key::ADInplaceOrView) && !op.schema().returns().empty())
          bump_version(stack->back().toTensor());
        return;
      }
    }
  }
  if (known->role == Role::Composite) return op.redispatchBoxed(keys, stack);
  // A blind operator's result may be one more input that a pending step keeps alive.
  known->role == Role::Blind ? flush_for_arguments({}, 0)
                             : flush_for(op, known, *stack, known->role == Role::Step && !is_tried);
  if (has_large_bias(*known, *stack)) return op.redispatchBoxed(keys, stack);
  const Watching paused(false);
  run_kernel(*known, keys, stack, is_tried);
}

// The kernel below autograd.
void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Watching paused(false);
  const Operator& known = *operator_of(op);
  if (put_on_tape(known, *stack, keys.has(c10::DispatchKey::CUDA))) return;
  flush_for(op, &known, *stack);
  keys = keys.remove(kLowKey) | known.skipped;
  if (has_large_bias(known, *stack)) return Watching(true), op.redispatchBoxed(keys, stack);
  run_kernel(known, keys, stack, /*adopts=*/true);
}

class Registrations {
 public:
  Registrations() {
    everything_.fallback(torch::CppFunction::makeFromBoxedFunction<watch>());
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = name.name.rfind("aten::", 0) ? std::nullopt : dispatcher.findSchema(name);
      if (op) add(*op, c10::toString(name));
    }
    register_views(watched_, recorded_);
    install_access_hooks();
#ifndef _WIN32
    // A child would stay inside the call for ever, as a DataLoader's workers do.
    pthread_atfork(nullptr, nullptr, [] {
      new (&Locked::mutex()) std::recursive_mutex;
      c10::impl::tls_set_dispatch_key_included(kRecorderKey, false);
    });
#endif
  }

 private:
  void add(const c10::OperatorHandle& op, const std::string& name) {
    Operator& known = *(known_operators[&op.schema()] = std::make_unique<Operator>(op));
    known.role = role_of(known);
    if (known.role == Role::Step) {
      recorded_.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<record>());
      if (op.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect))
        known.skipped = c10::DispatchKeySet(c10::DispatchKey::BackendSelect);
    } else if (!known.rule || !(known.rule->traits & kAboveAutograd)) {
      known.lower = nullptr;
    }
    if (known.role == Role::Composite && !known.lower)
      watched_.impl(name.c_str(), torch::CppFunction::makeFallthrough());
  }

  torch::Library everything_{torch::Library::IMPL, "_", kRecorderKey, __FILE__, __LINE__};
  torch::Library watched_{torch::Library::IMPL, "aten", kRecorderKey, __FILE__, __LINE__};
  torch::Library recorded_{torch::Library::IMPL, "aten", kLowKey, __FILE__, __LINE__};
};

}  // namespace

void install_recorder() {
  static const Registrations* const only [[maybe_unused]] = new Registrations;
}

py::list left_calls(bool resets) {
  py::list all;
  for (const auto& [schema, known] : known_operators) {
    LeftCalls& left = known->left;
    if (!left.calls) continue;
    const auto reason =
        known->role == Role::Step ? Log::Left::Reason::Declined : Log::Left::Reason::NoRule;
    all.append(py::make_tuple(name_of(known->op), reason, left.calls.load(), left.bytes.load(),
                              left.line.load()));
    if (resets) left.calls = left.bytes = 0, left.bytes_at_line = -1, left.line = "";
  }
  return all;
}

bool run_alone(const Overload& overload, torch::jit::Stack& stack) {
  if (Tape::is_running) return false;
  install_recorder();
  bool is_lowered;
  {
    const Locked locked;
    const Watching paused(false);
    Call call(Call::Kind::Function);
    const auto recording = scoped(running, Running::Recorder);
    Lowering lowering(overload, stack, &call);
    lowering.is_alone = true;
    if ((is_lowered = lowering.record())) {
      Tape::get().must_run_at_once([] { return false; });
      Tape::get().compute(lowering.results, std::move(lowering.due));
      stack.assign(lowering.results.begin(), lowering.results.end());
    }
  }
  await_kernels(/*is_patient=*/true);
  return is_lowered;
}

}  // namespace add2::fuse
