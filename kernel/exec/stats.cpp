#include "stats.h"

#include <torch/csrc/utils/pybind.h>

#include <set>

namespace add2::fuse {
namespace {

// Each of a short run's calls, and then ever fewer.
bool is_sample(int64_t count) { return count <= 8 || (count & (count - 1)) == 0; }

}  // namespace

void Totals::count_recorded(const Step& step) {
  if (mode != Mode::None) return;
  // An operator that becomes primitives is counted once, by its lowering.
  operators += step.output == 0 && !step.invocation->is_primitive();
  eager_bytes += step.eager_bytes();
}

void LeftCalls::count(Arguments arguments) {
  int64_t size = 0;
  for (const c10::IValue& argument : arguments)
    for_each_tensor(argument, [&](const Tensor& x) { size += x.numel() * x.element_size(); });
  bytes.fetch_add(size, std::memory_order_relaxed);
  const int64_t count = calls.fetch_add(1, std::memory_order_relaxed) + 1;
  if (size <= 2 * bytes_at_line && (*line.load() || !is_sample(count))) return;
  bytes_at_line = size;
  if (const char* const here = users_line(); *here) line = here;
}

HostBoundProbe::HostBoundProbe() {
  constexpr int64_t kFirstCalls = 4;  // These compile kernels and fill the allocator's cache.
  const int64_t count = (Locked(), ++totals.model_calls) - kFirstCalls;
  if (count > 0 && is_sample(count)) start_ = std::chrono::steady_clock::now();
}

void HostBoundProbe::finish() const {
#ifdef ADD2_WITH_CUDA
  using std::chrono::steady_clock;
  if (!start_ || !c10::cuda::device_count() || !c10::cuda::getDeviceIndexWithPrimaryContext())
    return;
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  if (is_capturing(stream.device())) return;
  // Another thread's capture would otherwise forbid the query.
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  const auto now = steady_clock::now();
  const auto end =
      now + std::min<steady_clock::duration>((now - *start_) / 16, std::chrono::milliseconds(1));
  bool is_idle;
  while (!(is_idle = stream.query()) && steady_clock::now() < end) continue;
  const Locked locked;
  ++totals.sampled_calls, totals.host_bound_calls += is_idle;
#endif
}

const char* users_line() {
  static auto& lines = *new std::set<std::string>;
  const py::gil_scoped_acquire with_python;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
    const auto path = frame.attr("f_code")
                          .attr("co_filename")
                          .attr("encode")("utf-8", "replace")
                          .cast<std::string>();
    const auto holds_it = [&](const std::string& folder) { return path.rfind(folder, 0) == 0; };
    if (std::any_of(library_folders.begin(), library_folders.end(), holds_it)) continue;
    const int number = PyFrame_GetLineNumber(reinterpret_cast<PyFrameObject*>(frame.ptr()));
    return lines.insert(c10::str(path.substr(path.find_last_of("/\\") + 1), ":", number))
        .first->c_str();
  }
  return "";
}

}  // namespace add2::fuse
