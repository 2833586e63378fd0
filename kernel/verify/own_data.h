// `enable(verify=True)`: a kernel's results on the program's own data are compared with torch's.
#pragma once

#include "../ir/graph.h"
#include "verdict.h"

namespace add2::fuse {

inline bool is_verifying(at::Device device) {
  return settings.verifies[device.is_cuda()] && mode == Mode::None && !is_capturing(device);
}

// Runs `ours`, undoes what it wrote to `written`, and runs `torchs`. Each returns its results,
// which may be among those tensors. A difference is an error that names the steps.
void compare_runs(c10::ArrayRef<Tensor> written, c10::function_ref<std::vector<Tensor>()> ours,
                  c10::function_ref<std::vector<Tensor>()> torchs, const Nodes& steps);

}  // namespace add2::fuse
