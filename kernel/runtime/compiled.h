// One GPU kernel outside the router's routes, compiled when it is first started.
#pragma once

#include "generated.h"

#ifdef ADD2_WITH_CUDA
#include "add2/cuda/driver.h"
#endif

namespace add2 {

class CompiledKernel {
 public:
  CompiledKernel(std::string source, std::string name)
      : spelling_(std::move(source), std::move(name)) {}

  const std::pair<std::string, std::string>& spelling() const { return spelling_; }

  Recipe recipe([[maybe_unused]] at::Device device) const {
    Recipe recipe{spelling_.first, spelling_.second};
#ifdef ADD2_WITH_CUDA
    recipe.architecture = cuda::architecture_of(device.index());
#endif
    return recipe;
  }

  struct Grid {
    int64_t blocks;
    int threads;
  };

  // On the device's current stream. The arguments have the kernel's very types. Throws NoKernel.
  template <class... Arguments>
  void start([[maybe_unused]] at::Device device, [[maybe_unused]] Grid grid,
             [[maybe_unused]] const Arguments&... arguments) {
#ifdef ADD2_WITH_CUDA
    static const std::vector<int> kNoneBuilt;
    const CurrentStream current(device);
    const cuda::Gpu gpu(current, kNoneBuilt);
    const void* addresses[] = {&arguments...};
    gpu.start(gpu.find(kernel_, mutex_, [&] { return spelling_; }), grid.blocks, grid.threads,
              /*shared_bytes=*/0, addresses);
#endif
  }

 private:
  std::pair<std::string, std::string> spelling_;
  cuda::Kernel kernel_;
  std::mutex mutex_;
};

}  // namespace add2
