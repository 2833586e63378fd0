#include "access.h"

#include <ATen/ops/_has_compatible_shallow_copy_type_native.h>
#include <ATen/ops/_local_scalar_dense_ops.h>
#include <torch/library.h>

namespace add2::fuse {
namespace {

using Key = c10::DispatchKey;

// Whether the autograd node is torch's own or a Python Function's, and not an extension's.
bool is_torchs(const torch::autograd::Node& node) {
  const char* const name = typeid(node).name();
  return std::strstr(name, "autograd") && !std::strstr(name, "CppNode");
}

// ---- Any code

// Neither one of torch's operators nor its autograd engine.
bool is_unknown_code() {
  return running == Running::Unknown && (!is_watching() || is_called_by_extension());
}

// Before the engine adds two gradients, it looks whether their storage is shared. Between the
// operators of one of torch's own nodes, with no hook, nothing else can be asking.
bool is_asked_by_engine(const LazyTensor& tensor) {
  if (!is_watching()) return false;
  const auto node = torch::autograd::get_current_node();
  return node && !tensor.pyobj_slot()->load_pyobj() &&
         c10::isFloatingType(tensor.dtype().toScalarType()) &&
         std::strstr(typeid(*node).name(), "generated") && node->pre_hooks().empty() &&
         node->post_hooks().empty() && node->tensor_pre_hooks().empty();
}

void on_access(const LazyTensor& tensor) {
  using State = LazyStorage::State;
  const State state = tensor.state();
  if (running == Running::View || (running == Running::Recorder && state != State::Waiting)) return;
  const bool is_engine = running == Running::Unknown && is_asked_by_engine(tensor);
  if (state != State::Private) {
    const Locked locked;
    if (is_engine && tensor.is_waiting() && !tensor.lazy_storage()->node->step->caller) return;
    const auto unknown = scoped(OnStream::is_for_unknown_code, is_unknown_code());
    Tape::get().update(tensor);
  }
  if (running <= Running::Operator && !is_engine) tensor.lazy_storage()->state = State::Exposed;
}

// `is_early`: the writer has yet to start, and so cannot have ordered a stream of its own.
void on_write(c10::StorageImpl& storage, bool is_early) {
  const NodePointer memory = Tape::get().executor.storages.find(storage);
  if (!memory) return;
  // torch changes a storage without a lock as it calls the hook. That would race with the next
  // guard, if another thread goes on writing. The engine's thread takes turns with its caller.
  if (memory->guard && !memory->guard->is_this_threads() && !torch::autograd::get_current_node())
    Unguardable::add(storage);
  const auto unknown = scoped(OnStream::is_for_unknown_code, !is_early && is_unknown_code());
  Tape::get().flush_for_write(*memory, storage);
}

// ---- The operators that go round a storage's hook or a tensor's virtual functions
//
// Every thread passes through BackendSelect, also in inference mode and outside a fused call.

bool is_lazy_clone(const c10::OperatorHandle& op) {
  return op.schema().name() == "aten::_lazy_clone";
}

// Some of torch's GPU kernels write through const pointers: those for lists (`_foreach_*`, the
// fused optimizers), and the `out=` forms that call a library, such as geqrf's. The two named
// operators depend on who owns the memory.
bool bypasses_guards(const c10::OperatorHandle& op) {
  const auto may_not_ask = [&](const c10::Argument& x) {
    return x.alias_info() && x.alias_info()->isWrite() &&
           (x.type()->cast<c10::ListType>() || (x.is_out() && !op.hasTag(at::Tag::pointwise)));
  };
  const auto& arguments = op.schema().arguments();
  if (op.hasKernelForDispatchKey(Key::BackendSelect) ||
      op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd))
    return false;
  return std::any_of(arguments.begin(), arguments.end(), may_not_ask) ||
         op.schema().name() == "aten::record_stream" || is_lazy_clone(op);
}

void before_writing(const Tensor& tensor) {
  if (tensor.has_storage()) on_write(*tensor.storage().unsafeGetStorageImpl(), /*is_early=*/true);
}

void before_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  // The recorder's own operators write only its temporaries, and must not re-enter the tape.
  if (!Tape::is_idle() && !Tape::is_running && running != Running::Recorder) {
    const uint64_t writes = is_lazy_clone(op) ? 1 : writes_of(op.schema());
    const Arguments arguments = arguments_of(op, *stack);
    const Locked locked;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (writes >> i & 1) for_each_tensor(arguments[i], before_writing);
    }
  }
  op.redispatchBoxed(keys.remove(Key::BackendSelect), stack);
}

// `x.data = y` calls this operator, and then copies y's storage without a virtual call.
bool before_assigning_data(const Tensor& self, const Tensor& from) {
  from.has_storage();
  if (!Tape::is_idle()) Locked(), Tape::get().run_lists();
  return at::native::_has_compatible_shallow_copy_type(self, from);
}

// `torch.tensor([x])` and `y[[x]]` exclude the recorder's key while they read the value of x.
c10::Scalar before_reading_scalar(c10::DispatchKeySet keys, const Tensor& self) {
  if (running == Running::Unknown && !Tape::is_running && is_watching())
    flush_for_arguments(c10::IValue(self), /*writes=*/0);
  return at::_ops::_local_scalar_dense::redispatch(keys.remove(Key::BackendSelect), self);
}

}  // namespace

bool is_called_by_extension() {
  if (Locked::holds_gil()) return true;
  const auto node = torch::autograd::get_current_node();
  return node && !is_torchs(*node);
}

void flush_for_arguments(Arguments arguments, uint64_t writes) {
  if (Tape::is_idle()) return;
  TensorRefs read, written;
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_each_tensor(arguments[i], [&](const Tensor& tensor) {
      read.push_back(&tensor);
      if (writes >> std::min<size_t>(i, 63) & 1 || WriteHook::may_fail_in_kernels(tensor.is_cpu()))
        written.push_back(&tensor);
    });
  }
  const Locked locked;
  Tape::get().flush_for(read, written);
}

void install_access_hooks() {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  const auto add = [](const std::string& name, Key key, torch::CppFunction kernel) {
    library.impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
  };
  LazyTensor::before_access = on_access;
  before_write = [](c10::StorageImpl& storage) { on_write(storage, /*is_early=*/false); };
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.rfind("aten::", 0) ? std::nullopt : dispatcher.findSchema(name);
    if (op && bypasses_guards(*op))
      add(c10::toString(name), Key::BackendSelect,
          torch::CppFunction::makeFromBoxedFunction<before_operator>());
  }
  for (const Key key : {Key::AutogradCPU, Key::AutogradCUDA, Key::BackendSelect})
    add("_has_compatible_shallow_copy_type", key, torch::CppFunction(before_assigning_data));
  add("_local_scalar_dense", Key::BackendSelect, torch::CppFunction(before_reading_scalar));
}

}  // namespace add2::fuse
