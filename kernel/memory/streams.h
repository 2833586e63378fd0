// Deferred work is launched later than the program believes. These classes keep it in order with
// the program's other CUDA streams.
#pragma once

#include <c10/core/Event.h>

#include <thread>
#include <unordered_map>
#include <unordered_set>

#include "../verify/mode.h"

namespace add2::fuse {

inline c10::Stream current_stream(at::Device device) {
#ifdef ADD2_WITH_CUDA
  if (device.is_cuda()) return c10::cuda::getCurrentCUDAStream(device.index());
#endif
  return c10::Stream(c10::Stream::DEFAULT, device);
}

inline bool is_being_captured([[maybe_unused]] c10::Stream stream) {
#ifdef ADD2_WITH_CUDA
  if (stream.device().is_cuda()) {
    const c10::cuda::CUDAStreamGuard guard(stream);
    return is_capturing(stream.device());
  }
#endif
  return false;
}

// Keeps the allocator from reusing memory while that stream may still be reading it.
inline void record_stream([[maybe_unused]] const c10::Storage& storage,
                          [[maybe_unused]] c10::Stream stream) {
#ifdef ADD2_WITH_CUDA
  if (stream.device().is_cuda())
    c10::cuda::CUDACachingAllocator::recordStream(storage.data_ptr(),
                                                  c10::cuda::CUDAStream(stream));
#endif
}

// Makes the stream of some steps current while they are launched. Another stream may have waited
// for that one already, too early. So the host waits for the steps if the program has moved on to
// another stream, or if they are launched for code whose streams are unknown.
class OnStream {
 public:
  static inline thread_local bool is_for_unknown_code = false;

  explicit OnStream([[maybe_unused]] c10::Stream stream) {
#ifdef ADD2_WITH_CUDA
    if (!stream.device().is_cuda()) return;
    const bool has_left = stream != current_stream(stream.device());
    if ((has_left || is_for_unknown_code) && !is_capturing(stream.device())) awaited_ = stream;
    if (has_left || c10::cuda::device_count() > 1) guard_.reset_stream(stream);
#endif
  }

#ifdef ADD2_WITH_CUDA
  ~OnStream() {
    if (!awaited_ || is_capturing(awaited_->device())) return;
    // Another thread's capture would otherwise forbid the wait.
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    cudaStreamSynchronize(c10::cuda::CUDAStream(*awaited_));
  }

 private:
  std::optional<c10::Stream> awaited_;
  c10::cuda::OptionalCUDAStreamGuard guard_;
#endif
};

// A backward pass that recomputes a saved tensor reads inputs that eager's would not. The program
// may overwrite those on a stream that has waited only for the forward pass. So a stream that
// becomes current first waits for such reads. Each function needs a Locked.
class LateReads {
 public:
  static void add(c10::Stream stream) {
    if (stream.device().is_cuda()) all()[stream].waiting.clear();
  }

  // Another thread's stream may have become current long before. So where other threads set
  // streams, nothing is recomputed from memory that the program still holds.
  static bool can_be_ordered() {
    const auto is_other = [](const auto& entry) {
      return entry.first != std::this_thread::get_id() && !entry.second.expired();
    };
    return std::none_of(setting_threads().begin(), setting_threads().end(), is_other);
  }

  // Returns whether this is the first time that this thread has set a stream.
  static bool note_setting_thread() {
    static thread_local const auto while_alive = std::make_shared<char>();
    return std::exchange(setting_threads()[std::this_thread::get_id()], while_alive).expired();
  }

  static void order_before_current_streams() {
    for (auto& [stream, reads] : all()) {
      const c10::Stream current = current_stream(stream.device());
      if (current == stream || reads.waiting.count(current) || is_being_captured(current) ||
          is_being_captured(stream))
        continue;
      if (reads.waiting.empty()) reads.done.record(stream);
      reads.done.block(current);
      reads.waiting.insert(current);
    }
  }

 private:
  struct Reads {
    c10::Event done{c10::kCUDA};
    std::unordered_set<c10::Stream> waiting;
  };

  static std::unordered_map<std::thread::id, std::weak_ptr<char>>& setting_threads() {
    static auto& only = *new std::unordered_map<std::thread::id, std::weak_ptr<char>>;
    return only;
  }

  static std::unordered_map<c10::Stream, Reads>& all() {
    static auto& only = *new std::unordered_map<c10::Stream, Reads>;
    return only;
  }
};

}  // namespace add2::fuse
