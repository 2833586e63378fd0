// Maps the program's storages to their nodes, and turns a step's node into memory once it has run.
#pragma once

#include <unordered_map>

#include "../memory/streams.h"
#include "lazy_tensor.h"

namespace add2::fuse {

class Storages {
 public:
  NodePointer find(c10::StorageImpl& storage) {
    const auto found = known_.find(&storage);
    const NodePointer node = found == known_.end() ? nullptr : found->second.lock();
    if (!node || !node->guard || node->guard->still_backs(storage)) return node;
    return forget(storage), nullptr;
  }

  NodePointer find(const c10::Storage& storage) { return find(*storage.unsafeGetStorageImpl()); }

  // The node has a guard unless the storage cannot have one.
  NodePointer node_of(const c10::Storage& storage) {
    NodePointer node = find(storage);
    if (!node) remember(node = std::make_shared<Node>(), storage);
    return node;
  }

  // Releases the storage's guard. A later read gets a new node.
  void forget(c10::StorageImpl& storage) {
    const auto found = known_.find(&storage);
    if (found == known_.end()) return;
    const NodePointer node = found->second.lock();
    known_.erase(found);
    if (node && node->guard) node->guard->release();
  }

  // The nodes whose memory a storage has borrowed, as `at::from_blob(x.data_ptr())` does.
  Nodes lenders_of(c10::StorageImpl& storage) const {
    Nodes found;
    if (storage.resizable()) return found;
    const auto* const begin = static_cast<const char*>(storage._mutable_data_ptr_no_checks().get());
    for (const auto& [key, weak] : known_) {
      const NodePointer node = weak.lock();
      if (!node || !begin) continue;
      const auto* const other = static_cast<const char*>(node->storage.data());
      if (begin < other + node->storage.nbytes() && other < begin + storage.nbytes())
        found.push_back(node);
    }
    return found;
  }

  // The node's step has been computed into `data`.
  void settle(const NodePointer& node, at::DataPtr data) {
    const std::unique_ptr<Step> step = std::move(node->step);
    const auto lazy_storage = node->lazy_storage.lock();
    if (!lazy_storage) {
      node->storage = storage_around(std::move(data), step->result.bytes());
      node->is_temporary = true;
      return;
    }
    node->storage = std::move(lazy_storage->storage);
    node->storage.set_data_ptr_noswap(std::move(data));
    const auto is_waiting = [](const std::weak_ptr<Node>& reader) { return !reader.expired(); };
    if (std::any_of(node->readers.begin(), node->readers.end(), is_waiting))
      remember(node, c10::Storage(node->storage));
    lazy_storage->node = nullptr;
    lazy_storage->state.store(LazyStorage::State::Private, std::memory_order_release);
  }

 private:
  void remember(const NodePointer& node, const c10::Storage& storage) {
    node->storage =
        WriteGuard::can_guard(storage) ? node->guard.emplace(storage).memory() : storage;
    prune(known_, next_size_);
    known_[storage.unsafeGetStorageImpl()] = node;
  }

  std::unordered_map<const c10::StorageImpl*, std::weak_ptr<Node>> known_;
  size_t next_size_ = 0;
};

}  // namespace add2::fuse
