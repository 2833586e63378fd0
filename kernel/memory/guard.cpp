#include "guard.h"

namespace add2::fuse {

c10::Allocator* allocator_of([[maybe_unused]] at::Device device) {
#ifdef ADD2_WITH_CUDA
  if (device.is_cuda()) return c10::cuda::CUDACachingAllocator::get();
#endif
  return c10::GetCPUAllocator();
}

c10::Storage storage_around(at::DataPtr data, size_t bytes) {
  c10::Allocator* const allocator = allocator_of(data.device());
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), allocator, /*resizable=*/true};
}

void Unguardable::add(c10::StorageImpl& storage) {
  static size_t next_size = 0;
  prune(all(), next_size);
  all().emplace(&storage, c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
}

std::unordered_map<const c10::StorageImpl*, WeakStorage>& Unguardable::all() {
  static auto& only = *new std::unordered_map<const c10::StorageImpl*, WeakStorage>;
  return only;
}

bool WriteGuard::can_guard(const c10::Storage& storage) {
  const at::DataPtr& data = storage.data_ptr();
  return storage.resizable() && data.get() && data.get_context() == data.get() &&
         data.get_deleter() == allocator_of(data.device())->raw_deleter() &&
         !WriteHook::is_taken(*storage.unsafeGetStorageImpl()) && !Unguardable::contains(storage);
}

WriteGuard::WriteGuard(const c10::Storage& storage)
    : guarded_(storage.getWeakStorageImpl()),
      memory_(storage_around(owner_of(storage.data_ptr()), storage.nbytes())) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().release_context();
  hook_.install(*storage.unsafeGetStorageImpl());
}

void WriteGuard::release() {
  if (std::exchange(is_released_, true)) return;
  const c10::intrusive_ptr<c10::StorageImpl> storage = guarded_.lock();
  hook_.remove(storage.get());
  if (!storage || !still_backs(*storage)) return;
  storage->_mutable_data_ptr_no_checks().release_context();
  storage->set_data_ptr_noswap(owner_of(memory_.data_ptr()));
  memory_.mutable_data_ptr().release_context();
}

}  // namespace add2::fuse
