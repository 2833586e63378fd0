// What add2 may do with a call: the user's settings, and whether this thread is running a check.
// enable() and fuse both consult these.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include <utility>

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

}  // namespace add2
