// The recorder's two places in torch's dispatcher.
//
// Above autograd it hears of every operator that is not composite, and flushes for those that
// torch is to run. To the rest it adds a second key, which brings them back below autograd. There
// they are put on the tape. So composite operators arrive in pieces, autocast has been applied, and
// the graph is eager's.
#pragma once

#include <torch/library.h>

#include "../aten/convolution.h"
#include "../aten/gather_and_loss.h"
#include "../aten/norm_gradients.h"
#include "../aten/reduce.h"
#include "access.h"
#include "overrides.h"
#include "views.h"

namespace add2::fuse {

class Recorder {
 public:
  static void install() { static const Recorder* const only [[maybe_unused]] = new Recorder; }

  // For enable(): a call of an operator that reduces, as if it were a fused function of its own.
  static bool run_alone(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    if (Tape::is_running) return false;
    install();
    const Operator& known = operator_of(op);
    {
      const Locked locked;
      const Watching paused(false);
      const Call call(Call::Kind::Function);
      const auto recording = scoped(running, Running::Recorder);
      // Ours has nothing on torch's kernel for one long softmax.
      const bool is_softmax = known.in_short_rows == &ReduceLowering::softmax ||
                              known.in_short_rows == &ReduceLowering::log_softmax;
      const Results results = reduce(op, known, stack, &call, /*may_decompose=*/!is_softmax);
      if (results.empty()) return false;
      Tape::get().must_run_at_once([] { return false; });
      compute(results);
      stack.assign(results.begin(), results.end());
    }
    await_kernels(/*is_patient=*/true);
    return true;
  }

 private:
  using Decompose = Results (*)(const c10::OperatorHandle&, Arguments);

  enum class Role {
    Other,
    Foreign,      // It is another library's.
    Composite,    // It calls other operators, and touches no element itself.
    Blind,        // It looks at no element of its arguments.
    Convolution,  // It adds its bias with an operator, which is worth hearing of.
    Step,
  };

  struct Operator {
    Role role = Role::Other;
    uint64_t writes = 0;  // Bit i: argument i.
    // The ways in which it may be recorded.
    Overload overload = {};
    bool (ReduceLowering::*in_short_rows)() = nullptr;
    Decompose decompose = nullptr;
    // A kernel under this key works the keys out anew, and would drop ours.
    c10::DispatchKeySet skipped = {};
  };

  static inline auto& operators_ = *new ska::flat_hash_map<const c10::FunctionSchema*, Operator>;

  // ---- What each of ATen's operators is

  Recorder() {
    everything_.fallback(torch::CppFunction::makeFromBoxedFunction<watch>());
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = name.name.rfind("aten::", 0) ? std::nullopt : dispatcher.findSchema(name);
      if (!op) continue;
      const Operator& known = operators_[&op->schema()] = describe(*op);
      const std::string full_name = c10::toString(name);
      if (known.role == Role::Step)
        recorded_.impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunction<record>());
      if (known.role == Role::Composite && !known.decompose)
        watched_.impl(full_name.c_str(), torch::CppFunction::makeFallthrough());
    }
    register_views(watched_, recorded_);
#ifndef _WIN32
    // A child would stay inside the call for ever, as a DataLoader's workers do.
    pthread_atfork(nullptr, nullptr, [] {
      new (&Locked::mutex()) std::recursive_mutex;
      c10::impl::tls_set_dispatch_key_included(kRecorderKey, false);
    });
#endif
  }

  static bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
    return std::find(names.begin(), names.end(), name) != names.end();
  }

  static Operator describe(const c10::OperatorHandle& op) {
    using Key = c10::DispatchKey;
    const c10::FunctionSchema& schema = op.schema();
    const std::string name = schema.name().substr(6);
    Operator known;
    known.writes = writes_of(schema);
    const bool is_like = name.size() > 5 && name.substr(name.size() - 5) == "_like";
    find_others(c10::toString(schema.operator_name()), known);
    if (op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
        !op.hasKernelForDispatchKey(Key::CPU) && !op.hasKernelForDispatchKey(Key::CUDA)) {
      known.role = Role::Composite;
    } else if (!known.writes && (is_like || name.rfind("new_", 0) == 0)) {
      known.role = Role::Blind;
    } else if (is_one_of(name, {"convolution", "_convolution"}) && !known.writes) {
      known.role = Role::Convolution;
    } else if ((known.overload = overload_of(schema, name, known.writes)).read ||
               known.in_short_rows || known.decompose) {
      known.role = Role::Step;
      if (op.hasKernelForDispatchKey(Key::BackendSelect))
        known.skipped = c10::DispatchKeySet(Key::BackendSelect);
    }
    return known;
  }

  template <class Kind, bool (Kind::*function)()>
  static Results run_decomposition(const c10::OperatorHandle& op, Arguments arguments) {
    const BelowEverything below;
    Kind decomposition(op, arguments);
    return (decomposition.*function)() ? std::move(decomposition.results) : Results();
  }

  // Those that are not pointwise.
  static void find_others(const std::string& name, Operator& known) {
    static const std::map<std::string, std::pair<bool (ReduceLowering::*)(), Decompose>> kAll = {
        {"aten::sum.dim_IntList", {&ReduceLowering::sum, nullptr}},
        {"aten::mean.dim", {&ReduceLowering::mean, nullptr}},
        {"aten::amax", {&ReduceLowering::amax, nullptr}},
        {"aten::native_layer_norm", {&ReduceLowering::layer_norm, nullptr}},
        {"aten::native_layer_norm_backward",
         {&ReduceLowering::layer_norm_backward,
          run_decomposition<NormGradients, &NormGradients::layer_norm>}},
        {"aten::_fused_rms_norm", {&ReduceLowering::rms_norm, nullptr}},
        {"aten::_fused_rms_norm_backward",
         {&ReduceLowering::rms_norm_backward,
          run_decomposition<NormGradients, &NormGradients::rms_norm>}},
        {"aten::_softmax",
         {&ReduceLowering::softmax, run_decomposition<LongRows, &LongRows::softmax>}},
        {"aten::_safe_softmax", {&ReduceLowering::safe_softmax, nullptr}},
        {"aten::_softmax_backward_data", {&ReduceLowering::softmax_backward, nullptr}},
        {"aten::_log_softmax",
         {&ReduceLowering::log_softmax, run_decomposition<LongRows, &LongRows::log_softmax>}},
        {"aten::_log_softmax_backward_data",
         {nullptr, run_decomposition<GatherAndLoss, &GatherAndLoss::log_softmax_backward>}},
        {"aten::native_group_norm", {nullptr, run_decomposition<LongRows, &LongRows::group_norm>}},
        {"aten::native_batch_norm",
         {nullptr, run_decomposition<ConvolutionLayers, &ConvolutionLayers::batch_norm>}},
        {"aten::convolution",
         {nullptr, run_decomposition<ConvolutionLayers, &ConvolutionLayers::convolution>}},
        {"aten::max_pool2d",
         {nullptr, run_decomposition<ConvolutionLayers, &ConvolutionLayers::max_pool>}},
        {"aten::gather", {nullptr, run_decomposition<GatherAndLoss, &GatherAndLoss::gather>}},
        {"aten::gather_backward",
         {nullptr, run_decomposition<GatherAndLoss, &GatherAndLoss::gather_backward>}},
        {"aten::nll_loss_forward",
         {nullptr, run_decomposition<GatherAndLoss, &GatherAndLoss::nll_loss>}},
        {"aten::nll_loss_backward",
         {nullptr, run_decomposition<GatherAndLoss, &GatherAndLoss::nll_loss_backward>}},
    };
    if (const auto found = kAll.find(name); found != kAll.end())
      std::tie(known.in_short_rows, known.decompose) = found->second;
  }

  static Overload overload_of(const c10::FunctionSchema& schema, std::string name,
                              uint64_t writes) {
    static const std::map<std::string, bool (PointwiseLowering::*)()> kOthers = {
        {"aten::_to_copy", &PointwiseLowering::cast},
        {"aten::clone", &PointwiseLowering::clone},
        {"aten::constant_pad_nd", &PointwiseLowering::pad},
        {"aten::copy_", &PointwiseLowering::copy},
        {"aten::fill_.Scalar", &PointwiseLowering::fill},
        {"aten::zero_", &PointwiseLowering::fill},
        {"aten::scalar_tensor", &PointwiseLowering::scalar_tensor},
        {"aten::cat", &PointwiseLowering::cat},
        {"aten::stack", &PointwiseLowering::stack},
        {"aten::select_backward", &PointwiseLowering::select_backward},
        {"aten::slice_backward", &PointwiseLowering::slice_backward},
    };
    Overload overload{nullptr, nullptr, writes ? ceil_log2(writes) : -1};
    if (const auto other = kOthers.find(c10::toString(schema.operator_name()));
        other != kOthers.end())
      return overload.read = other->second, overload;

    if (name.back() == '_') name.pop_back();
    const auto rule =
        std::find_if(std::begin(kRules), std::end(kRules), [&](auto& x) { return x.name == name; });
    if (rule == std::end(kRules)) return {};
    for (size_t i = 0; i < schema.arguments().size(); ++i) {
      const c10::Argument& argument = schema.arguments()[i];
      if (is_one_of(argument.name(), {"mask", "condition"})) overload.masks |= 1 << i;
      if (!rule->choose && !is_one_of(argument.type()->str(), {"Tensor", "Scalar"})) return {};
    }
    return overload.read = &PointwiseLowering::pointwise, overload.rule = rule, overload;
  }

  // Another library's operator may write whatever it is given.
  static const Operator& operator_of(const c10::OperatorHandle& op) {
    static const Operator kForeign{Role::Foreign, ~uint64_t{0}};
    const auto found = operators_.find(&op.schema());
    return found == operators_.end() ? kForeign : found->second;
  }

  // ---- The kernels

  // If not, the call is spared the way down.
  static bool concerns_autograd(Arguments arguments) {
    bool concerns = false;
    for (const c10::IValue& argument : arguments)
      for_each_tensor(argument,
                      [&](const Tensor& x) { concerns |= needs_grad(x) || has_tangent(x); });
    return concerns;
  }

  static bool has_large_bias(Arguments arguments) {
    const Tensor& input = arguments[0].toTensor();
    return arguments[2].isTensor() && arguments[2].toTensor().defined() && input.is_cuda() &&
           input.numel() > cuda::tuning::kCompiledAbove / 4;
  }

  static void watch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet kAutocast({Key::AutocastCPU, Key::AutocastCUDA});
    const auto inside = scoped(running, Running::Operator);
    keys = keys.remove(kRecorderKey);
    const Operator& known = operator_of(op);
    if (!are_ordinary(keys) || known.role == Role::Foreign) {
      // A wrapper's inner tensors cannot be seen from here.
      if (!are_ordinary(keys) && !Tape::is_idle()) Locked(), Tape::get().materialize_all();
      if (are_ordinary(keys)) flush_for(op, known, *stack, Log::Left::Reason::NotPointwise);
      const Watching paused(false);
      return op.redispatchBoxed(keys, stack);
    }
    if (keys.has_any(kAutocast)) return op.redispatchBoxed(keys, stack);  // It comes back cast.
    const auto [site, is_tried] = visit_site(known);
    const auto at_site = scoped(current_site, site);

    if (known.role == Role::Step && (is_tried || has_pending(arguments_of(op, *stack)))) {
      if (concerns_autograd(arguments_of(op, *stack)))
        return op.redispatchBoxed((keys - known.skipped).add(kLowKey), stack);
      const Watching paused(false);
      if (!record_or_flush(op, known, *stack)) return run_kernel(op, keys, stack, is_tried);
      if (known.overload.target >= 0 && keys.has(Key::ADInplaceOrView))
        bump_version(stack->back().toTensor());
      return;
    }
    if (known.role != Role::Step && known.decompose && put_on_tape(op, known, *stack)) return;
    if (known.role == Role::Composite) return op.redispatchBoxed(keys, stack);
    if (known.role == Role::Blind) {
      flush_for_arguments({},
                          0);  // Its result may be one more input that a pending step keeps alive.
    } else {
      flush_for(op, known, *stack, Log::Left::Reason::NotPointwise);
    }
    if (known.role == Role::Convolution && has_large_bias(arguments_of(op, *stack)))
      return op.redispatchBoxed(keys, stack);
    const Watching paused(false);
    run_kernel(op, keys, stack, is_tried);
  }

  // The site of the operator that has come, and whether to defer it or the writes to its results.
  static std::pair<Site*, bool> visit_site(const Operator& known) {
    Call* const call = Call::here();
    BackwardPass* const pass = call ? nullptr : BackwardPass::here();
    Site* const site = call   ? call->path.advance(&known)
                       : pass ? pass->path.advance(&known)
                              : nullptr;
    const bool is_rows = call && call->kind == Call::Kind::Rows;
    return {site, !site || log || is_rows || site->is_worth_trying()};
  }

  static bool has_pending(Arguments arguments) {
    bool has = false;
    for (const c10::IValue& argument : arguments)
      for_each_tensor(argument, [&](const Tensor& x) {
        has |= bool(LazyTensor::of(x, LazyStorage::State::Stale));
      });
    return has;
  }

  // Runs one of torch's own operators. If its new results are adopted, writes to them may wait.
  static void run_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack, bool adopts) {
    const auto inside = scoped(running, Running::Kernel);
    op.redispatchBoxed(keys, stack);
    for (size_t i = 1; adopts && i <= op.schema().returns().size(); ++i) {
      if (stack->end()[-i].isTensor()) LazyTensor::adopt(stack->end()[-i].toTensor());
    }
  }

  static void flush_for(const c10::OperatorHandle& op, const Operator& known,
                        const torch::jit::Stack& stack, Log::Left::Reason reason) {
    Tape::check_may_run();
    flush_for_arguments(arguments_of(op, stack), known.writes);
    if (log && Call::here()) log->left.push_back({name_of(op), reason});
  }

  static void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
    const Watching paused(false);
    const Operator& known = operator_of(op);
    if (!record_or_flush(op, known, *stack))
      run_kernel(op, keys.remove(kLowKey) | known.skipped, stack, /*adopts=*/true);
  }

  static bool record_or_flush(const c10::OperatorHandle& op, const Operator& known,
                              torch::jit::Stack& stack) {
    if (put_on_tape(op, known, stack)) return true;
    flush_for(op, known, stack,
              known.overload.read ? Log::Left::Reason::NotExact : Log::Left::Reason::NotPointwise);
    return false;
  }

  // Replaces the call's arguments with its results, unless it declines.
  static bool put_on_tape(const c10::OperatorHandle& op, const Operator& known,
                          torch::jit::Stack& stack) {
    const Locked locked;
    Call* const call = Call::here();
    if (!call && !BackwardPass::is_in_fused_node()) return false;
    const Arguments arguments = arguments_of(op, stack);
    if (is_called_by_extension() || is_overridden(op, arguments)) return false;
    const auto recording = scoped(running, Running::Recorder);
    // The rows of a list may each have another.
    if (known.overload.rule && !Tape::is_rehearsing && !(call && call->kind == Call::Kind::Rows))
      read_cpu_scalar(*known.overload.rule, stack.data() + stack.size() - arguments.size());
    Results results = known.overload.read ? map(op, known.overload, arguments, call)
                                          : reduce(op, known, arguments, call);
    if (results.empty()) return false;
    if (Tape::get().must_run_at_once([&] { return call && call->runs_only_operators(); }))
      compute(results);
    torch::jit::drop(stack, arguments.size());
    for (Tensor& result : results) stack.emplace_back(std::move(result));
    return true;
  }

  // Also makes every pending write.
  static void compute(const Results& results) {
    TensorRefs to_compute;
    for (const Tensor& result : results) to_compute.push_back(&result);
    Tape::get().flush_for(to_compute, {});
  }

  // Beside a GPU's floats, torch takes a CPU tensor without dimensions as it would that number.
  static void read_cpu_scalar(const Rule& rule, c10::IValue* arguments) {
    if (!(rule.traits & kKeepsPrecision) || !arguments[0].isTensor() || !arguments[1].isTensor())
      return;
    const Tensor &self = arguments[0].toTensor(), &other = arguments[1].toTensor();
    if (!other.is_cpu() || other.dim() > 0 || !is_recordable(other) || !is_recordable(self) ||
        !self.is_cuda() || self.dim() == 0 || !self.is_floating_point() ||
        !(other.is_floating_point() || other.scalar_type() == at::kLong))
      return;
    Tape::get().flush_for({&other}, {});
    const BelowEverything below;
    arguments[1] = at::native::wrapped_scalar_tensor(other.item());
  }

  static Results map(const c10::OperatorHandle& op, const Overload& overload, Arguments arguments,
                     Call* call) {
    const bool is_strict = call && call->kind == Call::Kind::Rows;
    PointwiseLowering lowering(overload, arguments, is_strict);
    if (is_strict) call->is_refused = true;
    std::unique_ptr<Step> step = lowering.step();
    if (is_strict) call->is_refused = false;
    if (!step) return {};
    step->caller = call;
    step->invocation = invocation_of(op, arguments, overload.target);
    return {Tape::get().record(std::move(step), lowering.operands, lowering.target, is_strict)};
  }

  static Results reduce(const c10::OperatorHandle& op, const Operator& known, Arguments arguments,
                        const Call* call, bool may_decompose = true) {
    Tape::check_may_run();
    if (ReduceLowering short_rows(op, arguments, call);
        known.in_short_rows && (short_rows.*known.in_short_rows)())
      return std::move(short_rows.results);
    if (!known.decompose || !may_decompose) return {};
    // Any other comes from above autograd.
    if (known.role != Role::Step && concerns_autograd(arguments)) return {};
    Results results = known.decompose(op, arguments);
    if (current_site && !results.empty()) current_site->note_gain();
    return results;
  }

  torch::Library everything_{torch::Library::IMPL, "_", kRecorderKey, __FILE__, __LINE__};
  torch::Library watched_{torch::Library::IMPL, "aten", kRecorderKey, __FILE__, __LINE__};
  torch::Library recorded_{torch::Library::IMPL, "aten", kLowKey, __FILE__, __LINE__};
  AccessHooks hooks_;
};

}  // namespace add2::fuse
