// The result of a recorded call: an ordinary tensor, but that its storage has no memory yet. Every
// way to a tensor's memory leads through two virtual functions, so whoever asks for it, on any
// thread and at any time, has it computed first.
#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/csrc/python_headers.h>

#include <mutex>

#include "node.h"

namespace add2::fuse {

class PromisedTensor;

// A storage that is yet to be filled.
struct Promise {
  std::atomic<bool> is_kept{false};
  NodePointer node;  // These two, until it is kept.
  c10::Storage storage;
  bool is_saved = false;  // It has outlived its call, for autograd or by a failure.

  std::mutex mutex;  // Guards the next. A tensor may die on any thread.
  c10::SmallVector<const PromisedTensor*, 2> tensors;
};

// Sets a variable for a scope.
template <class T>
auto scoped(T& variable, T value) {
  return c10::make_scope_exit(
      [&variable, before = std::exchange(variable, value)] { variable = before; });
}

class PromisedTensor final : public c10::TensorImpl {
 public:
  static inline void (*keep)(const PromisedTensor&) = nullptr;

  PromisedTensor(const std::shared_ptr<Promise>& promise, c10::DispatchKeySet keys,
                 caffe2::TypeMeta dtype)
      : TensorImpl(c10::Storage(promise->storage), keys, dtype), promise_(promise) {
    const std::lock_guard lock(promise_->mutex);
    promise_->tensors.push_back(this);
  }

  ~PromisedTensor() override { leave(); }

  static Tensor make(const std::shared_ptr<Promise>& promise, const Layout& layout) {
    const auto key = promise->storage.device().is_cuda() ? c10::DispatchKey::CUDA  //
                                                         : c10::DispatchKey::CPU;
    Tensor made = at::detail::make_tensor<PromisedTensor>(promise, c10::DispatchKeySet(key),
                                                          c10::scalarTypeToTypeMeta(layout.dtype));
    made.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(layout.sizes),
                                                      at::IntArrayRef(layout.strides));
    return made;
  }

  // Null unless the tensor has that kind and is still waiting.
  static const PromisedTensor* of(const Tensor& tensor) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (typeid(impl) != typeid(PromisedTensor)) return nullptr;
    const auto& promised = static_cast<const PromisedTensor&>(impl);
    return promised.is_waiting() ? &promised : nullptr;
  }

  const std::shared_ptr<Promise>& promise() const { return promise_; }
  bool is_waiting() const { return promise_ && !promise_->is_kept.load(std::memory_order_acquire); }

  // One like `model`, which shares this one's storage.
  c10::intrusive_ptr<TensorImpl> like(const TensorImpl& model, const c10::VariableVersion& version,
                                      bool may_change) const {
    auto copy = c10::make_intrusive<PromisedTensor>(promise_, model.key_set(), model.dtype());
    copy_tensor_metadata(&model, copy.get(), version, may_change);
    return copy;
  }

  bool has_storage() const override {
    if (is_waiting()) keep(*this);
    return TensorImpl::has_storage();
  }

  const c10::Storage& storage() const override {
    if (is_waiting()) keep(*this);
    return TensorImpl::storage();
  }

  // For `detach`, and for what autograd saves.
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override;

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

// The tape's lock. Whoever waits for it lets go of Python's, which its holder may need.
class Locked {
 public:
  Locked() {
    if (mutex().try_lock()) return;
    PyThreadState* const saved = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    mutex().lock();
    if (saved) PyEval_RestoreThread(saved);
  }
  Locked(const Locked&) = delete;
  ~Locked() { mutex().unlock(); }

  static std::recursive_mutex& mutex() {
    static auto& only = *new std::recursive_mutex;
    return only;
  }
};

inline c10::intrusive_ptr<c10::TensorImpl> PromisedTensor::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool may_change) const {
  if (is_waiting()) {
    const Locked locked;
    if (is_waiting()) return like(*this, version, may_change);
  }
  return TensorImpl::shallow_copy_and_detach(version, may_change);
}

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
