// What add2 may do with a call: the user's settings, and whether this thread is running a check.
// enable() and fuse both consult these.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include <atomic>
#include <utility>

#include "add2/torch/device.h"

#ifdef ADD2_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#endif

namespace add2 {

// Tests raise it, to reach our kernels with small operands and without a GPU.
enum class Coverage {
  Gains,       // The calls that we run with torch's bits, and no slower.
  Exact,       // Whatever their speed.
  Everything,  // Also those that torch rounds differently on the CPU than on a GPU.
};

struct Settings {
  bool verifies[2] = {};  // On the CPU, and on GPUs.
  bool is_on_gpus = false;
  Coverage coverage = Coverage::Gains;
};

inline Settings settings;

// How often a kernel has agreed with torch on the program's own data, under `verify=True`.
inline std::atomic<int64_t> passed_comparisons{0};

// What this thread is doing on its own account, which is not counted.
enum class Mode { None, Probing, Comparing };

inline thread_local Mode mode = Mode::None;

class InMode {
 public:
  explicit InMode(Mode next) : before_(std::exchange(mode, next)) {}
  ~InMode() { mode = before_; }

 private:
  Mode before_;
  at::AutoDispatchBelowADInplaceOrView leaves_versions_alone_;
};

inline bool minds_speed() { return settings.coverage == Coverage::Gains && mode == Mode::None; }

// While a graph is being captured nothing runs, so nothing can be compared.
inline bool is_capturing([[maybe_unused]] at::Device device) {
#ifdef ADD2_WITH_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }
#endif
  return false;
}

// For a scope, operators go straight to their kernels: no mode, transform or autocast sees them.
class BelowEverything : c10::impl::ForceDispatchKeyGuard {
 public:
  BelowEverything()
      : ForceDispatchKeyGuard(
            c10::default_included_set,
            c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

}  // namespace add2
