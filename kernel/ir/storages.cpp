#include "storages.h"

namespace add2::fuse {

NodePointer Storages::find(c10::StorageImpl& storage) {
  const auto found = known_.find(&storage);
  const NodePointer node = found == known_.end() ? nullptr : found->second.lock();
  if (!node || !node->guard || node->guard->still_backs(storage)) return node;
  return forget(storage), nullptr;
}

NodePointer Storages::node_of(const c10::Storage& storage) {
  NodePointer node = find(storage);
  if (!node) remember(node = std::make_shared<Node>(), storage);
  return node;
}

void Storages::forget(c10::StorageImpl& storage) {
  const auto found = known_.find(&storage);
  if (found == known_.end()) return;
  const NodePointer node = found->second.lock();
  known_.erase(found);
  if (node && node->guard) node->guard->release();
}

Nodes Storages::lenders_of(c10::StorageImpl& storage) const {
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

void Storages::settle(const NodePointer& node, at::DataPtr data) {
  const std::unique_ptr<Step> step = std::move(node->step);
  const auto lazy_storage = node->lazy_storage.lock();
  if (lazy_storage) node->storage = std::exchange(lazy_storage->storage, {})->lock();
  if (node->storage) {
    node->storage.set_data_ptr_noswap(std::move(data));
    const auto is_waiting = [](const std::weak_ptr<Node>& reader) { return !reader.expired(); };
    if (std::any_of(node->readers.begin(), node->readers.end(), is_waiting))
      remember(node, c10::Storage(node->storage));
  } else {
    node->storage = storage_around(std::move(data), step->result.bytes());
    node->is_temporary = true;
  }
  if (!lazy_storage) return;
  lazy_storage->node = nullptr;
  lazy_storage->state.store(LazyStorage::State::Private, std::memory_order_release);
}

void Storages::remember(const NodePointer& node, const c10::Storage& storage) {
  node->storage = WriteGuard::can_guard(storage) ? node->guard.emplace(storage).memory() : storage;
  prune(known_, next_size_);
  known_[storage.unsafeGetStorageImpl()] = node;
}

}  // namespace add2::fuse
