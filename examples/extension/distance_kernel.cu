#include "add2/cuda/launch.cuh"
#include "distance.h"

template void add2::cuda::launch(const Plan&, const Distance&, Stream);
