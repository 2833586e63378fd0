// Maps the program's storages to their nodes, and turns a step's node into memory once it has run.
#pragma once

#include <unordered_map>

#include "../memory/streams.h"
#include "lazy_tensor.h"

namespace add2::fuse {

class Storages {
 public:
  NodePointer find(c10::StorageImpl& storage);

  NodePointer find(const c10::Storage& storage) { return find(*storage.unsafeGetStorageImpl()); }

  // The node has a guard unless the storage cannot have one.
  NodePointer node_of(const c10::Storage& storage);

  // Releases the storage's guard. A later read gets a new node.
  void forget(c10::StorageImpl& storage);

  // The nodes whose memory a storage has borrowed, as `at::from_blob(x.data_ptr())` does.
  Nodes lenders_of(c10::StorageImpl& storage) const;

  // The node's step has been computed into `data`.
  void settle(const NodePointer& node, at::DataPtr data);

 private:
  void remember(const NodePointer& node, const c10::Storage& storage);

  std::unordered_map<const c10::StorageImpl*, std::weak_ptr<Node>> known_;
  size_t next_size_ = 0;
};

}  // namespace add2::fuse
