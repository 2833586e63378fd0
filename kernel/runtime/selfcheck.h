// What enable() and fuse need to compare a kernel with torch's. People run add2 on releases of
// torch, and on GPUs, that we never saw.
#pragma once

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "add2/cuda/router.h"
#include "add2/torch/call.h"

#ifdef ADD2_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#endif

namespace add2 {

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

// Hides a check from the program, which may be capturing on another thread, or have asked to hear
// of every wait.
class Unnoticed : BelowEverything {
#ifdef ADD2_WITH_CUDA
 public:
  explicit Unnoticed(at::Device device) {
    if (device.is_cuda()) relaxed_.emplace(cudaStreamCaptureModeRelaxed);
    c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_DISABLED);
  }
  ~Unnoticed() { c10::cuda::warning_state().set_sync_debug_mode(before_); }

 private:
  std::optional<c10::cuda::CUDAStreamCaptureModeGuard> relaxed_;
  c10::cuda::SyncDebugMode before_ = c10::cuda::warning_state().get_sync_debug_mode();
#else
 public:
  explicit Unnoticed(at::Device) {}
#endif
};

// A fixed stream of random bits, which leaves torch's generators alone.
inline uint64_t scrambled(uint64_t x) {
  for (int round = 0; round < 3; ++round) x = (x + 1) * 0x9E3779B97F4A7C15, x ^= x >> 29;
  return x;
}

// Of either sign, from 2^-6 to 8, with all its bits in use.
inline double ordinary_value(uint64_t bits) {
  return bit_cast<double>(bits << 63 | ((bits >> 1 & 255) % 9 + 1023 - 6) << 52 | bits >> 12);
}

// A contiguous CPU tensor for input `which` of a check. Two neighbouring inputs begin with every
// pair of 48 edge values: zeros, ties between two 16-bit floats, subnormals, extremes and NaN.
// Ordinary values follow.
inline at::Tensor probe_values(at::IntArrayRef sizes, at::ScalarType dtype, int which,
                               bool has_edges = true) {
  constexpr int kEdges = 48;
  constexpr double kNamed[] = {1,       0,        1 + 0x1p-8, 1 + 0x1p-11 + 0x1p-30,
                               0x1p-24, 0x1p-133, 1e-30,      0.5,
                               65504,   3e38,     INFINITY,   NAN};
  const bool are_floats = c10::isFloatingType(dtype);
  at::Tensor values = allocate(sizes, {}, are_floats ? at::kDouble : at::kLong, at::kCPU);
  void* const data = values.data_ptr();
  for (int64_t i = 0, count = values.numel(); i < count; ++i) {
    const uint64_t bits = scrambled(i << 16 | which);
    const int edge = ((which % 2 ? i / kEdges : i) + which / 2 * 7) % kEdges, size = edge / 2;
    if (!are_floats) {
      static_cast<int64_t*>(data)[i] = dtype == at::kBool ? bits & 1 : int64_t(bits) >> (bits & 63);
    } else if (i >= kEdges * kEdges || !has_edges) {
      static_cast<double*>(data)[i] = ordinary_value(bits);
    } else {
      const double magnitude = size < 12 ? kNamed[size] : std::exp(0.9 * size - 16.3);
      static_cast<double*>(data)[i] = edge % 2 ? -magnitude : magnitude;
    }
  }
  return values.to(dtype);
}

// How the operands of a check may lie.
struct Probe {
  at::DimVector sizes, input_strides, output_strides;
};

// Between them they suit every route.
inline const Probe kProbes[] = {
    {{8192}, {1}, {1}},
    {{40, 250}, {250, 1}, {253, 1}},
    {{128, 128}, {1, 128}, {128, 1}},
    {{249, 251}, {1, 249}, {251, 1}},
    // Beside 8-byte elements, only rows this long of a mask go through tiles.
    {{32, 320}, {1, 32}, {320, 1}},
    {{33, 321}, {1, 33}, {321, 1}},
    {{3, 4096}, {1, 3}, {4096, 1}},
    {{3, 3, 3, 3, 3, 3, 12}, {1, 3, 9, 27, 81, 243, 729}, {2916, 972, 324, 108, 36, 12, 1}},
};

inline at::Tensor probe_operand(const Probe& probe, bool is_output, at::ScalarType dtype,
                                at::Device device, int which) {
  return allocate(probe.sizes, is_output ? probe.output_strides : probe.input_strides, dtype,
                  device)
      .copy_(probe_values(probe.sizes, dtype, which));
}

// Finds the routes that a plan would take, and starts nothing.
class DryRun : cuda::Router {
 public:
  DryRun(cuda::Table& table, const Plan& plan, cuda::Limits limits = {}) : Router(table, limits) {
    run(plan);
  }

  cuda::Routes routes = 0;

 private:
  void start_in(cuda::Family&, const cuda::Launch& launch) override {
    routes |= cuda::routes(launch.route);
  }
};

// On the CPU any NaN equals any other: torch's own loops differ in which one they give. Which of
// two float64 NaNs a GPU keeps was up to torch's compiler, so a self-check lets that pass too.
inline bool have_same_bits(const at::Tensor& a, const at::Tensor& b, bool is_self_check) {
  if (a.is_complex())
    return have_same_bits(at::view_as_real(a), at::view_as_real(b), is_self_check);
  const bool are_nans_alike = a.is_cpu() || (is_self_check && a.scalar_type() == at::kDouble);
  // Comparing on a GPU would first load more of torch's kernels.
  const at::Tensor x = is_self_check ? a.cpu() : a, y = is_self_check ? b.cpu() : b;
  const auto bits = torch_dtype(engine_dtype(a.scalar_type(), Elements::Bits));
  if (at::equal(x.view(bits), y.view(bits))) return true;
  return are_nans_alike && a.is_floating_point() &&
         (x.view(bits).eq(y.view(bits)) | (x.isnan() & y.isnan())).all().item<bool>();
}

}  // namespace add2
