// The nodes of memory that exists, and the moment at which a step becomes one.
#pragma once

#include <unordered_map>

#include "../runtime/selfcheck.h"
#include "promise.h"

namespace add2::fuse {

inline c10::Allocator* allocator_of([[maybe_unused]] at::Device device) {
#ifdef ADD2_WITH_CUDA
  if (device.is_cuda()) return c10::cuda::CUDACachingAllocator::get();
#endif
  return c10::GetCPUAllocator();
}

inline c10::Storage storage_around(at::DataPtr data, size_t bytes) {
  c10::Allocator* const allocator = allocator_of(data.device());
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), allocator, /*resizable=*/true};
}

inline c10::Stream current_stream(at::Device device) {
#ifdef ADD2_WITH_CUDA
  if (device.is_cuda()) return c10::cuda::getCurrentCUDAStream(device.index());
#endif
  return c10::Stream(c10::Stream::DEFAULT, device);
}

// Makes the stream of some steps current. If the program has moved on to another, it has ordered
// the two already, before these steps were launched. So they are waited for.
class OnStream {
 public:
  explicit OnStream([[maybe_unused]] c10::Stream stream) {
#ifdef ADD2_WITH_CUDA
    if (!stream.device().is_cuda()) return;
    const bool has_left = stream != current_stream(stream.device());
    if (has_left && !is_capturing(stream.device())) left_ = stream;
    if (has_left || c10::cuda::device_count() > 1) guard_.reset_stream(stream);
#endif
  }

#ifdef ADD2_WITH_CUDA
  ~OnStream() {
    if (left_ && !is_capturing(left_->device()))
      cudaStreamSynchronize(c10::cuda::CUDAStream(*left_));
  }

 private:
  std::optional<c10::Stream> left_;
  c10::cuda::OptionalCUDAStreamGuard guard_;
#endif
};

class Memories {
 public:
  NodePointer find(const c10::Storage& storage) const {
    const auto found = known_.find(storage.unsafeGetStorageImpl());
    return found == known_.end() ? nullptr : found->second.lock();
  }

  NodePointer node_of(const c10::Storage& storage) {
    NodePointer node = find(storage);
    if (node) return node;
    node = std::make_shared<Node>();
    node->storage = storage;
    if (is_borrowed(storage)) add_weakly(borrowed_, node);
    remember(node);
    return node;
  }

  // The nodes of other storages at the same addresses, as two tensors of one NumPy array have.
  Nodes aliases_of(const c10::Storage& storage) const {
    Nodes found;
    const auto consider = [&](const NodePointer& node) {
      if (!node || node->storage.is_alias_of(storage)) return;
      const auto *a = static_cast<const char*>(storage.data()),
                 *b = static_cast<const char*>(node->storage.data());
      if (a < b + node->storage.nbytes() && b < a + storage.nbytes()) found.push_back(node);
    };
    if (is_borrowed(storage)) {
      for (const auto& [key, node] : known_) consider(node.lock());
    } else {
      for (const auto& node : borrowed_) consider(node.lock());
    }
    return found;
  }

  // The node's step has been computed into `data`.
  void settle(const NodePointer& node, at::DataPtr data) {
    const std::unique_ptr<Step> step = std::move(node->step);
    const auto promise = node->promise.lock();
    if (!promise) {
      node->storage = storage_around(std::move(data), step->result.bytes());
      node->is_temporary = true;
      return;
    }
    node->storage = std::move(promise->storage);
    node->storage.set_data_ptr_noswap(std::move(data));
    remember(node);
    promise->node = nullptr;
    promise->is_kept.store(true, std::memory_order_release);
  }

 private:
  static bool is_borrowed(const c10::Storage& storage) { return !storage.resizable(); }

  void remember(const NodePointer& node) {
    if (known_.size() >= room_) {
      for (auto entry = known_.begin(); entry != known_.end();)
        entry = entry->second.expired() ? known_.erase(entry) : std::next(entry);
      room_ = 2 * known_.size() + 64;
    }
    known_[node->storage.unsafeGetStorageImpl()] = node;
  }

  std::unordered_map<const c10::StorageImpl*, std::weak_ptr<Node>> known_;
  std::vector<std::weak_ptr<Node>> borrowed_;
  size_t room_ = 0;
};

}  // namespace add2::fuse
