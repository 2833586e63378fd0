// Protects the memory that a deferred step has yet to read.
//
// Code that writes a tensor first asks its storage for a mutable pointer. That holds on every
// thread, and for operators, C++ extensions, Triton and NumPy alike. A WriteGuard uses the check
// that torch makes there for copy-on-write storages, and so hears of a write before it happens.
//
// `storage.resize_(0)` frees memory without asking. So the guard also takes over the ownership of
// the memory, and gives it back when it is released. The address never changes.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>

#include <deque>
#include <thread>
#include <unordered_map>

#include "add2/torch/device.h"
#include "lock.h"

namespace add2::fuse {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

c10::Allocator* allocator_of(at::Device device);

c10::Storage storage_around(at::DataPtr data, size_t bytes);

// For memory from torch's own allocators, whose deleters take the address itself.
inline at::DataPtr owner_of(const at::DataPtr& data) {
  return {data.get(), data.get(), allocator_of(data.device())->raw_deleter(), data.device()};
}

// Drops the entries of a map whose weak values have expired, at a constant cost for each insertion.
template <class Map>
void prune(Map& map, size_t& next_size) {
  if (map.size() < next_size) return;
  for (auto entry = map.begin(); entry != map.end();)
    entry = entry->second.expired() ? map.erase(entry) : std::next(entry);
  next_size = 2 * map.size() + 64;
}

// The storages that another library has been given the address of, and writes without asking, and
// those that several threads write. Each function needs a Locked.
class Unguardable {
 public:
  static void add(c10::StorageImpl& storage);

  static bool contains(const c10::Storage& storage) {
    return all().count(storage.unsafeGetStorageImpl());
  }

 private:
  static std::unordered_map<const c10::StorageImpl*, WeakStorage>& all();
};

// Called, with the lock held, before a guarded storage is written. It must release the guard.
inline void (*before_write)(c10::StorageImpl&) = nullptr;

#if __has_include(<c10/core/StorageMaterializer.h>)

// Makes a storage call before_write().
class WriteHook {
 public:
  static bool may_fail_in_kernels(bool /*is_on_cpu*/) { return false; }
  static bool is_taken(const c10::StorageImpl& storage) { return storage.has_materializer(); }

  void install(c10::StorageImpl& storage) {
    storage.set_materializer([](c10::StorageImpl* written) { Locked(), before_write(*written); });
  }

  // The storage is null if it has been destroyed.
  void remove(c10::StorageImpl* storage) {
    if (storage) storage->clear_materializer();
  }
};

#else

// Before torch 2.13 the check has no hook, and knows a copy-on-write storage by its deleter. If the
// memory seems to be shared, torch asks the storage's own allocator for a copy. So the storage gets
// that deleter and an allocator of ours, whose "copy" is the original.
class WriteHook {
 public:
  // torch refuses to copy inside at::parallel_for, where a few of its own kernels ask for pointers.
  static bool may_fail_in_kernels(bool is_on_cpu) { return is_on_cpu; }
  static bool is_taken(const c10::StorageImpl&) { return false; }

  void install(c10::StorageImpl& storage) {
    // Other threads may still hold an allocator's address, so allocators are reused late and never
    // destroyed.
    if (spare().size() < 64) spare().push_front(new Allocator);
    allocator_ = spare().front();
    spare().pop_front();
    allocator_->storage = &storage, allocator_->real = storage.allocator();
    storage.set_allocator(allocator_);
    shared_context().increment_refcount();
    storage.set_data_ptr_noswap({const_cast<void*>(storage.data()), &shared_context(),
                                 c10::impl::cow::cow_deleter, storage.device()});
  }

  void remove(c10::StorageImpl* storage) {
    if (storage && storage->allocator() == allocator_) storage->set_allocator(allocator_->real);
    allocator_->storage = nullptr;
    if (!allocator_->has_escaped) spare().push_back(allocator_);
  }

 private:
  struct Allocator final : c10::Allocator {
    c10::StorageImpl* storage = nullptr;
    c10::Allocator* real = nullptr;
    bool has_escaped = false;

    at::DataPtr allocate(size_t bytes) override {
      c10::StorageImpl* const written = storage;  // Another thread may release the guard meanwhile.
      const Locked locked;
      if (!written) return real->allocate(bytes);
      has_escaped |= bytes == 0;  // `storage.new()` gives a new, empty storage the same allocator.
      before_write(*written);
      if (bytes == 0 || bytes != written->nbytes()) return real->allocate(bytes);
      at::DataPtr& data = written->_mutable_data_ptr_no_checks();
      data.release_context();
      return owner_of(data);
    }

    void copy_data(void* to, const void* from, size_t bytes) const override {
      if (to != from) real->copy_data(to, from, bytes);
    }
  };

  static std::deque<Allocator*>& spare() {
    static auto& all = *new std::deque<Allocator*>;
    return all;
  }

  // It owns nothing. Its count must stay above zero, though threads that ask at once each lower it.
  static c10::impl::cow::COWDeleterContext& shared_context() {
    static auto* const only = [] {
      auto* const made =
          new c10::impl::cow::COWDeleterContext({nullptr, c10::detail::deleteNothing});
      for (int i = 0; i < 1024; ++i) made->increment_refcount();
      return made;
    }();
    return *only;
  }

  Allocator* allocator_ = nullptr;
};

#endif

// Each function but the destructor needs a Locked.
class WriteGuard {
 public:
  // Not memory that is borrowed, exported, pinned, shared between processes or copy-on-write.
  // `Tensor.numpy()` marks a storage by making it not resizable.
  static bool can_guard(const c10::Storage& storage);

  explicit WriteGuard(const c10::Storage& storage);
  WriteGuard(const WriteGuard&) = delete;
  ~WriteGuard() { Locked(), release(); }

  // Another storage of the same memory. Using it does not call the hook.
  const c10::Storage& memory() const { return memory_; }

  bool is_this_threads() const { return thread_ == std::this_thread::get_id(); }

  // Whether the program has dropped the storage, so that nothing else can see the memory.
  bool is_sole_owner() const { return guarded_.expired(); }

  // False once the storage has been resized, and so has other memory.
  bool still_backs(c10::StorageImpl& storage) const {
    return storage._mutable_data_ptr_no_checks().get() == memory_.data();
  }

  void release();

 private:
  WeakStorage guarded_;  // Weak, since torch decides some things by a storage's count of users.
  c10::Storage memory_;
  WriteHook hook_;
  std::thread::id thread_ = std::this_thread::get_id();
  bool is_released_ = false;
};

}  // namespace add2::fuse
