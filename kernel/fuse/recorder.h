// The recorder's two places in torch's dispatcher.
//
// Above autograd it hears of every operator, and makes way for those that torch is to run. To the
// rest it adds a second key, which brings them back below autograd. There they are put on the tape.
// So composite operators arrive in pieces, autocast has been applied, and the graph is eager's.
#pragma once

#include <torch/library.h>

#include "call.h"

namespace add2::fuse {

class Recorder {
 public:
  static void install() { static const Recorder* const only [[maybe_unused]] = new Recorder; }

 private:
  // torch has no kernel of its own under it.
  static constexpr c10::DispatchKey kLowKey = c10::DispatchKey::CustomRNGKeyId;

  enum class Role {
    Other,
    Composite,  // It calls other operators, and touches no element itself.
    Blind,      // It looks at no element of its arguments.
    View,
    Step,
  };

  struct Operator {
    Role role = Role::Other;
    uint64_t writes = 0;  // Bit i: argument i.
    Reader reader = {};
    // A kernel under this key works the keys out anew, and would drop ours.
    c10::DispatchKeySet skipped = {};
  };

  static inline auto& operators_ = *new ska::flat_hash_map<const c10::FunctionSchema*, Operator>;
  static inline thread_local bool is_in_operator_ = false, is_making_view_ = false;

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
      if (known.role == Role::View && name.name != "aten::detach")
        recorded_.impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunction<make_view>());
    }
    PromisedTensor::keep = keep;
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
    for (size_t i = 0; i < schema.arguments().size(); ++i) {
      const c10::Argument& argument = schema.arguments()[i];
      // Batch norm does not own up to its writes.
      const bool writes = argument.alias_info() ? argument.alias_info()->isWrite()
                                                : argument.name().rfind("running_", 0) == 0;
      known.writes |= uint64_t{writes} << i;
    }
    const bool is_like = name.size() > 5 && name.substr(name.size() - 5) == "_like";
    // `x.data = y` asks this of its two tensors, and then copies y's storage unseen.
    if (name == "_has_compatible_shallow_copy_type") return known;
    if (op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
        !op.hasKernelForDispatchKey(Key::CPU) && !op.hasKernelForDispatchKey(Key::CUDA)) {
      known.role = Role::Composite;
    } else if (!known.writes && (is_like || name.rfind("new_", 0) == 0)) {
      known.role = Role::Blind;
    } else if (is_one_of(name, {"view", "_unsafe_view", "_reshape_alias", "as_strided", "alias", "detach", "t", "transpose", "permute", "select", "slice", "squeeze", "unsqueeze", "expand", "split", "split_with_sizes", "unbind", "diagonal", "unfold"})) {
      known.role = known.writes ? Role::Other : Role::View;
    } else if ((known.reader = reader_of(schema, name, known.writes)).read) {
      known.role = Role::Step;
      if (op.hasKernelForDispatchKey(Key::BackendSelect)) known.skipped = c10::DispatchKeySet(Key::BackendSelect);
    }
    return known;
  }

  static Reader reader_of(const c10::FunctionSchema& schema, std::string name, uint64_t writes) {
    static const std::map<std::string, bool (Reading::*)()> kOthers = {
        {"aten::_to_copy", &Reading::cast},
        {"aten::clone", &Reading::clone},
        {"aten::copy_", &Reading::copy},
        {"aten::fill_.Scalar", &Reading::fill},
        {"aten::zero_", &Reading::fill},
        {"aten::scalar_tensor", &Reading::scalar_tensor},
        {"aten::cat", &Reading::cat},
        {"aten::stack", &Reading::stack},
        {"aten::select_backward", &Reading::select_backward},
        {"aten::slice_backward", &Reading::slice_backward},
    };
    Reader reader{nullptr, nullptr, writes ? ceil_log2(writes) : -1};
    if (const auto other = kOthers.find(c10::toString(schema.operator_name())); other != kOthers.end())
      return reader.read = other->second, reader;

    if (name.back() == '_') name.pop_back();
    const auto row = std::find_if(std::begin(kRows), std::end(kRows), [&](auto& x) { return x.name == name; });
    if (row == std::end(kRows)) return {};
    for (size_t i = 0; i < schema.arguments().size(); ++i) {
      const c10::Argument& argument = schema.arguments()[i];
      if (is_one_of(argument.name(), {"mask", "condition"})) reader.masks |= 1 << i;
      if (!row->choose && !is_one_of(argument.type()->str(), {"Tensor", "Scalar"})) return {};
    }
    return reader.read = &Reading::pointwise, reader.row = row, reader;
  }

  // Another library's operator may write whatever it is given.
  static const Operator& operator_of(const c10::OperatorHandle& op) {
    static const Operator kForeign{Role::Other, ~uint64_t{0}};
    const auto found = operators_.find(&op.schema());
    return found == operators_.end() ? kForeign : found->second;
  }

  // ---- The kernels

  static Arguments arguments_of(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
    return torch::jit::last(stack, op.schema().arguments().size());
  }

  template <class Body>
  static void for_each_tensor(const c10::IValue& argument, const Body& body) {
    for (const c10::IValue& item : argument.isList() ? argument.toListRef() : Arguments(argument)) {
      if (item.isTensor() && item.toTensor().defined()) body(item.toTensor());
    }
  }

  // If not, the call is spared the way down.
  static bool concerns_autograd(Arguments arguments) {
    bool concerns = false;
    for (const c10::IValue& argument : arguments)
      for_each_tensor(argument, [&](const Tensor& x) { concerns |= needs_grad(x) || has_tangent(x); });
    return concerns;
  }

  static void watch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet kAutocast({Key::AutocastCPU, Key::AutocastCUDA});
    constexpr c10::DispatchKeySet kOrdinary = kPlainKeys | c10::DispatchKeySet(Key::BackendSelect);
    const auto inside = scoped(is_in_operator_, true);
    keys = keys - c10::DispatchKeySet(kRecorderKey);
    const Operator& known = operator_of(op);
    const c10::DispatchKeySet with_low_key = (keys - known.skipped).add(kLowKey);

    if ((keys | kOrdinary) != kOrdinary) {
      // A wrapper's inner tensors cannot be seen from here.
      if (!Tape::is_idle()) Locked(), Tape::get().keep_all();
    } else if (known.role == Role::Composite || keys.has_any(kAutocast)) {
      return op.redispatchBoxed(keys, stack);
    } else if (known.role == Role::View) {
      const Tensor& self = arguments_of(op, *stack)[0].toTensor();
      if (PromisedTensor::of(self) && op.hasKernelForDispatchKey(kLowKey)) keys = with_low_key;
    } else if (known.role == Role::Step) {
      if (concerns_autograd(arguments_of(op, *stack))) return op.redispatchBoxed(with_low_key, stack);
      const Watching paused(false);
      if (!record_or_make_way(op, known, *stack)) return op.redispatchBoxed(keys, stack);
      if (known.writes && keys.has(Key::ADInplaceOrView)) bump_version(stack->back().toTensor());
      return;
    } else if (known.role == Role::Other) {
      make_way(op, known, *stack, Log::Left::Reason::NotPointwise);
    }
    const Watching paused(false);
    op.redispatchBoxed(keys, stack);
  }

  static void make_way(const c10::OperatorHandle& op, const Operator& known, const torch::jit::Stack& stack,
                       Log::Left::Reason reason) {
    Tape::check_may_run();
    if (!Tape::is_idle()) {
      TensorRefs read, written;
      const Arguments arguments = arguments_of(op, stack);
      for (size_t i = 0; i < arguments.size(); ++i) {
        for_each_tensor(arguments[i], [&](const Tensor& tensor) {
          read.push_back(&tensor);
          if (known.writes >> std::min<size_t>(i, 63) & 1) written.push_back(&tensor);
        });
      }
      const Locked locked;
      Tape::get().make_way(read, written);
    }
    if (log && Call::here()) log->left.push_back({Trial::name_of(op), reason});
  }

  static void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const Watching paused(false);
    const Operator& known = operator_of(op);
    if (!record_or_make_way(op, known, *stack)) op.redispatchBoxed(keys.remove(kLowKey) | known.skipped, stack);
  }

  static bool record_or_make_way(const c10::OperatorHandle& op, const Operator& known, torch::jit::Stack& stack) {
    const Arguments arguments = arguments_of(op, stack);
    Tensor result = put_on_tape(op, known.reader, arguments);
    if (!result.defined()) return make_way(op, known, stack, Log::Left::Reason::NotExact), false;
    torch::jit::drop(stack, arguments.size());
    stack.emplace_back(std::move(result));
    return true;
  }

  static Tensor put_on_tape(const c10::OperatorHandle& op, const Reader& reader, Arguments arguments) {
    const Locked locked;
    Call* const call = Call::here();
    if (!call && !BackwardPass::is_in_fused_node()) return {};
    const bool is_strict = call && call->kind == Call::Kind::Rows;
    Reading reading(reader, arguments, is_strict);
    if (is_strict) call->is_refused = true;
    std::unique_ptr<Step> step = reading.step();
    if (is_strict) call->is_refused = false;
    if (!step) return {};

    step->caller = call;
    Invocation& invocation = step->invocation.emplace(Invocation{op, {}, reader.target});
    invocation.arguments.reserve(arguments.size());
    for (const c10::IValue& argument : arguments) {
      const bool is_operand = argument.isTensor() && !is_number(argument.toTensor());
      invocation.arguments.push_back(is_operand                ? c10::IValue()
                                     : argument.isTensorList() ? c10::List<Tensor>()
                                                               : argument);
    }
    return Tape::get().record(reading, std::move(step));
  }

  // torch makes the view. It is then given the kind of its base, so that it can compute itself too.
  static void make_view(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const Locked locked;
    const Tensor self = arguments_of(op, *stack)[0].toTensor();
    const auto making = scoped(is_making_view_, true);
    op.redispatchBoxed(keys.remove(kLowKey), stack);
    const PromisedTensor* const base = PromisedTensor::of(self);
    if (!base) return;
    const auto promised = [&](const Tensor& view) {
      const c10::TensorImpl& made = *view.unsafeGetTensorImpl();
      return Tensor(base->like(made, made.version_counter(), made.allow_tensor_metadata_change()));
    };
    c10::IValue& result = stack->back();
    if (result.isTensor()) return result = promised(result.toTensor()), void();
    const c10::List<Tensor> views = result.toTensorList();
    for (size_t i = 0; i < views.size(); ++i) views.set(i, promised(views[i]));
  }

  // ---- A promise whose memory is asked for

  static void keep(const PromisedTensor& tensor) {
    if (is_making_view_) return;
    const Locked locked;
    if (!is_asked_by_engine(tensor)) Tape::get().keep(tensor);
  }

  // Before the engine adds two gradients, it looks whether their storage is shared. Between the
  // operators of one of torch's own nodes, with no hook, nothing else can be asking.
  static bool is_asked_by_engine(const PromisedTensor& tensor) {
    if (is_in_operator_ || !is_watching() || !tensor.is_waiting()) return false;
    const auto node = torch::autograd::get_current_node();
    return node && !tensor.promise()->node->step->caller && !tensor.pyobj_slot()->load_pyobj() &&
           c10::isFloatingType(tensor.dtype().toScalarType()) &&
           dynamic_cast<torch::autograd::TraceableFunction*>(node.get()) && node->pre_hooks().empty() &&
           node->post_hooks().empty() && node->tensor_pre_hooks().empty();
  }

  torch::Library everything_{torch::Library::IMPL, "_", kRecorderKey, __FILE__, __LINE__};
  torch::Library recorded_{torch::Library::IMPL, "aten", kLowKey, __FILE__, __LINE__};
};

}  // namespace add2::fuse
