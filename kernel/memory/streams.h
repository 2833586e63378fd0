// Deferred work is launched later than the program believes. These classes keep it in order with
// the program's other CUDA streams.
#pragma once

#include <c10/core/Event.h>

#include <thread>
#include <unordered_map>
#include <unordered_set>

#include "../mode.h"

namespace add2::fuse {

c10::Stream current_stream(at::Device device);

bool is_being_captured(c10::Stream stream);

// Keeps the allocator from reusing memory while that stream may still be reading it.
void record_stream(const c10::Storage& storage, c10::Stream stream);

// Makes the stream of some steps current while they are launched. Another stream may have waited
// for that one already, too early. So the host waits for the steps if the program has moved on to
// another stream, or if they are launched for code whose streams are unknown.
class OnStream {
 public:
  static inline thread_local bool is_for_unknown_code = false;

  explicit OnStream(c10::Stream stream);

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
  static bool can_be_ordered();

  // Returns whether this is the first time that this thread has set a stream.
  static bool note_setting_thread();

  static void order_before_current_streams();

 private:
  struct Reads {
    c10::Event done{c10::kCUDA};
    std::unordered_set<c10::Stream> waiting;
  };

  static std::unordered_map<std::thread::id, std::weak_ptr<char>>& setting_threads();

  static std::unordered_map<c10::Stream, Reads>& all();
};

}  // namespace add2::fuse
