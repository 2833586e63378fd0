// A tensor whose every access add2 hears of. Each way to a tensor's memory leads through two
// virtual functions, on any thread and at any time, and those functions first run what is pending.
//
// The result of a recorded call is such a tensor, whose storage has no memory yet. So is a new
// tensor that torch has computed during a fused call, which lets a write to it wait.
#pragma once

#include "node.h"

namespace add2::fuse {

class PromisedTensor;

// What the tensors of one storage share.
struct Promise {
  enum class State : uint8_t {
    Waiting,  // The storage has no memory yet.
    Stale,    // A write to the memory may be pending.
    Private,  // The memory is up to date, and only torch's kernels have had its address.
    Exposed,  // Other code has had the address. From here on the tensor is an ordinary one.
  };

  explicit Promise(State state) : state(state) {}

  bool is_waiting() const { return state.load(std::memory_order_acquire) == State::Waiting; }

  std::atomic<State> state;
  NodePointer node;  // These two, while it is waiting.
  c10::Storage storage;
  bool is_saved = false;  // It has outlived its call, for autograd or by a failure.

  Site* const site = current_site;

  std::mutex mutex;  // Guards the next. A tensor may die on any thread.
  c10::SmallVector<const PromisedTensor*, 2> tensors;
};

class PromisedTensor final : public c10::TensorImpl {
  using State = Promise::State;

 public:
  // Called before the storage of a tensor that is not exposed is handed out.
  static inline void (*before_access)(const PromisedTensor&) = nullptr;

  PromisedTensor(const std::shared_ptr<Promise>& promise, c10::Storage storage,
                 c10::DispatchKeySet keys, caffe2::TypeMeta dtype)
      : TensorImpl(std::move(storage), keys, dtype), promise_(promise) {
    const std::lock_guard lock(promise_->mutex);
    promise_->tensors.push_back(this);
  }

  ~PromisedTensor() override { leave(); }

  static Tensor make(const std::shared_ptr<Promise>& promise, const Layout& layout) {
    const auto key = promise->storage.device().is_cuda() ? c10::DispatchKey::CUDA  //
                                                         : c10::DispatchKey::CPU;
    Tensor made =
        at::detail::make_tensor<PromisedTensor>(promise, promise->storage, c10::DispatchKeySet(key),
                                                c10::scalarTypeToTypeMeta(layout.dtype));
    made.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(layout.sizes),
                                                      at::IntArrayRef(layout.strides));
    return made;
  }

  // Replaces an operator's result by a tensor of this kind, if nothing else refers to it yet.
  static void adopt(Tensor& result) {
    const TensorImpl& made = *result.unsafeGetTensorImpl();
    if (typeid(made) != typeid(TensorImpl) || result.use_count() != 1 || made.autograd_meta() ||
        made.pyobj_slot()->load_pyobj() || (made.key_set() | kPlainKeys) != kPlainKeys ||
        made.is_wrapped_number() || made.unsafe_storage().use_count() != 1)
      return;
    result = Tensor(copy_of(made, std::make_shared<Promise>(State::Private), made.version_counter(),
                            made.allow_tensor_metadata_change()));
  }

  // Null unless the tensor has this kind, and a state no later than `latest`.
  static const PromisedTensor* of(const Tensor& tensor, State latest = State::Waiting) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (typeid(impl) != typeid(PromisedTensor)) return nullptr;
    const auto& promised = static_cast<const PromisedTensor&>(impl);
    return promised.state() <= latest ? &promised : nullptr;
  }

  const std::shared_ptr<Promise>& promise() const { return promise_; }
  bool is_waiting() const { return state() == State::Waiting; }

  State state() const {
    return promise_ ? promise_->state.load(std::memory_order_acquire) : State::Exposed;
  }

  // Whether every reference to its storage is a tensor of its promise, so that none can miss a
  // write.
  bool has_no_other_alias() const {
    const std::lock_guard lock(promise_->mutex);
    const auto& all = promise_->tensors;
    return storage_.use_count() == all.size() &&
           std::all_of(all.begin(), all.end(),
                       [&](auto* tensor) { return tensor->storage_.is_alias_of(storage_); });
  }

  // A tensor of that promise with the storage and the layout of `model`.
  static c10::intrusive_ptr<TensorImpl> copy_of(const TensorImpl& model,
                                                const std::shared_ptr<Promise>& promise,
                                                const c10::VariableVersion& version,
                                                bool may_change) {
    auto copy = c10::make_intrusive<PromisedTensor>(promise, model.unsafe_storage(),
                                                    model.key_set(), model.dtype());
    copy_tensor_metadata(&model, copy.get(), version, may_change);
    return copy;
  }

  bool has_storage() const override {
    if (state() != State::Exposed) before_access(*this);
    return TensorImpl::has_storage();
  }

  const c10::Storage& storage() const override {
    if (state() != State::Exposed) before_access(*this);
    return TensorImpl::storage();
  }

  // For `detach`, and for what autograd saves.
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override {
    if (state() <= State::Stale) return Locked(), copy_of(*this, promise_, version, may_change);
    if (promise_) promise_->state = State::Exposed;
    return TensorImpl::shallow_copy_and_detach(version, may_change);
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    return shallow_copy_and_detach(version, may_change);
  }

  // For `x.data = y`.
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& source) override {
    source->has_storage();
    leave();
    TensorImpl::shallow_copy_from(source);
  }

  void release_resources() override {
    leave();
    TensorImpl::release_resources();
  }

 private:
  void leave() {
    if (const auto promise = std::exchange(promise_, nullptr)) {
      const std::lock_guard lock(promise->mutex);
      promise->tensors.erase(std::find(promise->tensors.begin(), promise->tensors.end(), this));
    }
  }

  std::shared_ptr<Promise> promise_;
};

// Whether Python code holds one of its tensors, and not autograd alone. Needs the GIL.
inline bool is_held_by_python(Promise& promise) {
  const std::lock_guard lock(promise.mutex);
  return std::any_of(promise.tensors.begin(), promise.tensors.end(), [](auto* tensor) {
    PyObject* const object = tensor->pyobj_slot()->load_pyobj();
    // While C++ holds a tensor too, the tensor keeps its Python object alive.
    return object &&
           Py_REFCNT(object) >
               (c10::raw::intrusive_ptr::use_count(const_cast<PromisedTensor*>(tensor)) > 1);
  });
}

}  // namespace add2::fuse
