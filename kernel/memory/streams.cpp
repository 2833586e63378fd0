#include "streams.h"

namespace add2::fuse {

c10::Stream current_stream(at::Device device) {
#ifdef ADD2_WITH_CUDA
  if (device.is_cuda()) return c10::cuda::getCurrentCUDAStream(device.index());
#endif
  return c10::Stream(c10::Stream::DEFAULT, device);
}

bool is_being_captured([[maybe_unused]] c10::Stream stream) {
#ifdef ADD2_WITH_CUDA
  if (stream.device().is_cuda()) {
    const c10::cuda::CUDAStreamGuard guard(stream);
    return is_capturing(stream.device());
  }
#endif
  return false;
}

void record_stream([[maybe_unused]] const c10::Storage& storage,
                   [[maybe_unused]] c10::Stream stream) {
#ifdef ADD2_WITH_CUDA
  if (stream.device().is_cuda())
    c10::cuda::CUDACachingAllocator::recordStream(storage.data_ptr(),
                                                  c10::cuda::CUDAStream(stream));
#endif
}

OnStream::OnStream([[maybe_unused]] c10::Stream stream) {
#ifdef ADD2_WITH_CUDA
  if (!stream.device().is_cuda()) return;
  const bool has_left = stream != current_stream(stream.device());
  if ((has_left || is_for_unknown_code) && !is_capturing(stream.device())) awaited_ = stream;
  if (has_left || c10::cuda::device_count() > 1) guard_.reset_stream(stream);
#endif
}

bool LateReads::can_be_ordered() {
  const auto is_other = [](const auto& entry) {
    return entry.first != std::this_thread::get_id() && !entry.second.expired();
  };
  return std::none_of(setting_threads().begin(), setting_threads().end(), is_other);
}

bool LateReads::note_setting_thread() {
  static thread_local const auto while_alive = std::make_shared<char>();
  return std::exchange(setting_threads()[std::this_thread::get_id()], while_alive).expired();
}

void LateReads::order_before_current_streams() {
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

std::unordered_map<std::thread::id, std::weak_ptr<char>>& LateReads::setting_threads() {
  static auto& only = *new std::unordered_map<std::thread::id, std::weak_ptr<char>>;
  return only;
}

std::unordered_map<c10::Stream, LateReads::Reads>& LateReads::all() {
  static auto& only = *new std::unordered_map<c10::Stream, Reads>;
  return only;
}

}  // namespace add2::fuse
