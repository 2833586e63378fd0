// The functors of functors.h on the GPU.
#include "add2/cuda/launch.cuh"
#include "functors.h"

namespace add2::cuda {

// Diffusion transformers keep the residual, the gate or both in float.
template <>
struct MixedSignatures<GatedAdd> {
  using type = std::tuple<Signature<float, float, float, BFloat16, BFloat16>,
                          Signature<float, float, float, float, BFloat16>,
                          Signature<float, float, BFloat16, float, BFloat16>>;
};

#define ADD2_INSTANTIATE(Op) template void launch(const Plan&, const Op&, Stream);
ADD2_FOR_EACH_FUNCTOR(ADD2_INSTANTIATE)

}  // namespace add2::cuda
