#include "lazy_tensor.h"

namespace add2::fuse {

LazyTensor::LazyTensor(const std::shared_ptr<LazyStorage>& lazy_storage, c10::Storage storage,
                       c10::DispatchKeySet keys, caffe2::TypeMeta dtype)
    : TensorImpl(std::move(storage), keys, dtype), lazy_storage_(lazy_storage) {
  const std::lock_guard lock(lazy_storage_->mutex);
  place_ = lazy_storage_->tensors.size();
  lazy_storage_->tensors.push_back(this);
}

Tensor LazyTensor::make(const std::shared_ptr<LazyStorage>& lazy_storage, c10::Storage storage,
                        const Layout& layout) {
  const auto key = storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  Tensor made = at::detail::make_tensor<LazyTensor>(lazy_storage, std::move(storage),
                                                    c10::DispatchKeySet(key),
                                                    c10::scalarTypeToTypeMeta(layout.dtype));
  made.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(layout.sizes),
                                                    at::IntArrayRef(layout.strides));
  return made;
}

void LazyTensor::adopt(Tensor& result, State state) {
  const TensorImpl& made = *result.unsafeGetTensorImpl();
  if (typeid(made) != typeid(TensorImpl) || result.use_count() != 1 || made.autograd_meta() ||
      made.pyobj_slot()->load_pyobj() || (made.key_set() | kPlainKeys) != kPlainKeys ||
      made.is_wrapped_number() || made.unsafe_storage().use_count() != 1)
    return;
  result = Tensor(copy_of(made, std::make_shared<LazyStorage>(state), made.version_counter(),
                          made.allow_tensor_metadata_change()));
}

bool LazyTensor::has_no_other_alias() const {
  constexpr size_t kMostChecked = 64;  // Or filling a tensor's rows would take quadratic time.
  const std::lock_guard lock(lazy_storage_->mutex);
  const auto& all = lazy_storage_->tensors;
  return all.size() <= kMostChecked && storage_.use_count() == all.size() &&
         std::all_of(all.begin(), all.end(),
                     [&](auto* tensor) { return tensor->storage_.is_alias_of(storage_); });
}

c10::intrusive_ptr<c10::TensorImpl> LazyTensor::copy_of(
    const TensorImpl& model, const std::shared_ptr<LazyStorage>& lazy_storage,
    const c10::VariableVersion& version, bool may_change) {
  auto copy = c10::make_intrusive<LazyTensor>(lazy_storage, model.unsafe_storage(), model.key_set(),
                                              model.dtype());
  copy_tensor_metadata(&model, copy.get(), version, may_change);
  // That skips an inference tensor's counter, whose absence is what makes a write to it an error.
  if (!version.enabled()) copy->version_counter_ = version;
  return copy;
}

bool LazyTensor::has_storage() const {
  if (state() != State::Exposed) before_access(*this);
  return TensorImpl::has_storage();
}

const c10::Storage& LazyTensor::storage() const {
  if (state() != State::Exposed) before_access(*this);
  return TensorImpl::storage();
}

c10::intrusive_ptr<c10::TensorImpl> LazyTensor::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool may_change) const {
  if (state() <= State::Stale) return Locked(), copy_of(*this, lazy_storage_, version, may_change);
  if (lazy_storage_) lazy_storage_->state = State::Exposed;
  return TensorImpl::shallow_copy_and_detach(version, may_change);
}

void LazyTensor::shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& source) {
  source->has_storage();
  leave();
  TensorImpl::shallow_copy_from(source);
}

void LazyTensor::release_resources() {
  leave();
  TensorImpl::release_resources();
}

void LazyTensor::leave() {
  if (const auto lazy_storage = std::exchange(lazy_storage_, nullptr)) {
    const std::lock_guard lock(lazy_storage->mutex);
    auto& all = lazy_storage->tensors;
    all[place_] = all.back(), all[place_]->place_ = place_;
    all.pop_back();
  }
}

bool is_held_by_python(LazyStorage& lazy_storage) {
  const std::lock_guard lock(lazy_storage.mutex);
  return std::any_of(lazy_storage.tensors.begin(), lazy_storage.tensors.end(), [](auto* tensor) {
    PyObject* const object = tensor->pyobj_slot()->load_pyobj();
    // While C++ holds a tensor too, the tensor keeps its Python object alive.
    return object && Py_REFCNT(object) > (c10::raw::intrusive_ptr::use_count(tensor) > 1);
  });
}

}  // namespace add2::fuse
