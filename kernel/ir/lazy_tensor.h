// A tensor whose every access add2 hears of. Each way to a tensor's memory leads through two
// virtual functions, on any thread and at any time, and those functions first run what is pending.
//
// The result of a recorded call is such a tensor, whose storage has no memory yet. So is a new
// tensor that torch has computed during a fused call, which lets a write to it wait.
#pragma once

#include "graph.h"

namespace add2::fuse {

class LazyTensor;

// What the tensors of one storage share.
struct LazyStorage {
  enum class State : uint8_t {
    Waiting,  // The storage has no memory yet.
    Stale,    // A write to the memory may be pending.
    Private,  // The memory is up to date, and only torch's kernels have had its address.
    Exposed,  // Other code has had the address. From here on the tensor is an ordinary one.
  };

  explicit LazyStorage(State state) : state(state) {}

  bool is_waiting() const { return state.load(std::memory_order_acquire) == State::Waiting; }

  std::atomic<State> state;
  NodePointer node;  // The node and the storage are set only while the state is Waiting.
  // Weak, since autograd adds two gradients in place only if their storage has one user. The other
  // way can give other strides, and so another order to a later sum.
  std::optional<WeakStorage> storage;
  bool is_saved = false;  // It has outlived its call, for autograd or by a failure.

  Site* const site = current_site;

  std::mutex mutex;  // Guards the list, since a tensor may be destroyed on any thread.
  c10::SmallVector<LazyTensor*, 2> tensors;
};

class LazyTensor final : public c10::TensorImpl {
  using State = LazyStorage::State;

 public:
  // Called before the storage of a tensor that is not exposed is handed out.
  static inline void (*before_access)(const LazyTensor&) = nullptr;

  LazyTensor(const std::shared_ptr<LazyStorage>& lazy_storage, c10::Storage storage,
             c10::DispatchKeySet keys, caffe2::TypeMeta dtype);

  ~LazyTensor() override { leave(); }

  static Tensor make(const std::shared_ptr<LazyStorage>& lazy_storage, c10::Storage storage,
                     const Layout& layout);

  // Replaces an operator's result by a tensor of this kind, if nothing else refers to it yet.
  static void adopt(Tensor& result, State state);

  // Null unless the tensor has this kind, and a state no later than `latest`.
  static const LazyTensor* of(const Tensor& tensor, State latest = State::Waiting) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (typeid(impl) != typeid(LazyTensor)) return nullptr;
    const auto& lazy = static_cast<const LazyTensor&>(impl);
    return lazy.state() <= latest ? &lazy : nullptr;
  }

  const std::shared_ptr<LazyStorage>& lazy_storage() const { return lazy_storage_; }
  bool is_waiting() const { return state() == State::Waiting; }

  State state() const {
    return lazy_storage_ ? lazy_storage_->state.load(std::memory_order_acquire) : State::Exposed;
  }

  // True only if every reference to the storage is a tensor of this LazyStorage, so that no reader
  // can miss a write.
  bool has_no_other_alias() const;

  // A tensor of that LazyStorage, with the storage and the layout of `model`.
  static c10::intrusive_ptr<TensorImpl> copy_of(const TensorImpl& model,
                                                const std::shared_ptr<LazyStorage>& lazy_storage,
                                                const c10::VariableVersion& version,
                                                bool may_change);

  bool has_storage() const override;

  const c10::Storage& storage() const override;

  // For `detach`, and for what autograd saves.
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override;

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    return shallow_copy_and_detach(version, may_change);
  }

  // For `x.data = y`.
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& source) override;

  void release_resources() override;

 private:
  void leave();

  std::shared_ptr<LazyStorage> lazy_storage_;
  size_t place_;  // Among the LazyStorage's tensors.
};

// Unlike `tensor.storage()`, this runs no pending work, and does not count as an access.
inline const c10::Storage& storage_of(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage();
}

// Whether Python code holds one of its tensors, and not autograd alone. Needs the GIL.
bool is_held_by_python(LazyStorage& lazy_storage);

}  // namespace add2::fuse
