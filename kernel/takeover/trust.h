// Compares our kernels with torch's: at an operator's first use on a device, and with verify=True
// on every call. People run add2 on releases of torch, and on GPUs, that we never saw.
#pragma once

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <c10/util/ScopeExit.h>

#include "row.h"

#ifdef ADD2_WITH_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#endif

namespace add2::takeover {

struct Difference : std::runtime_error {
  using std::runtime_error::runtime_error;
};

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

inline std::string describe(const Tensor& tensor) {
  return c10::str(tensor.scalar_type(), " of shape ", tensor.sizes(), " and strides ",
                  tensor.strides(), " on ", tensor.device());
}

// On the CPU any NaN equals any other: torch's own loops differ in which one they give.
inline bool have_same_bits(const Tensor& a, const Tensor& b) {
  if (a.is_complex()) return have_same_bits(at::view_as_real(a), at::view_as_real(b));
  const auto bits = torch_dtype(engine_dtype(a.scalar_type(), Elements::Bits));
  if (at::equal(a.view(bits), b.view(bits))) return true;
  return a.is_cpu() && a.is_floating_point() &&
         (a.view(bits).eq(b.view(bits)) | (a.isnan() & b.isnan())).all().item<bool>();
}

// Empty if there is none.
inline std::string difference(const Tensor& ours, const Tensor& torchs) {
  if (describe(ours) != describe(torchs))
    return "gave " + describe(ours) + " where torch gives " + describe(torchs);
  return have_same_bits(ours, torchs) ? "" : "gave other bits than torch";
}

template <class... Tensors>
std::string difference(const std::tuple<Tensors...>& ours, const std::tuple<Tensors...>& torchs) {
  std::string first;
  static_for<0, sizeof...(Tensors)>([&](auto k) {
    if (first.empty()) first = difference(std::get<k.value>(ours), std::get<k.value>(torchs));
  });
  return first;
}

// Zeros, ties between two 16-bit floats, subnormals, extremes and NaN, then values with all their
// bits in use. They are made on the host, and from no random number.
inline Tensor edge_values(at::ScalarType dtype, at::Device device) {
  constexpr int kSide = 48;
  std::vector<double> values{1,       0,        1 + 0x1p-8, 1 + 0x1p-11 + 0x1p-30,
                             0x1p-24, 0x1p-133, 1e-30,      0.5,
                             65504,   3e38,     INFINITY,   NAN};
  for (int i = values.size(); i < kSide / 2; ++i) values.push_back(std::exp(0.61 * i - 11.3));
  for (int i = 0; i < kSide / 2; ++i) values.push_back(-values[i]);
  return at::from_blob(values.data(), {kSide}, at::TensorOptions(at::kDouble))
      .to(dtype, false, /*copy=*/true)
      .to(device)
      .expand({kSide, kSide})
      .contiguous();
}

inline Trust examine(const Row& row, at::Device device) {
#ifdef ADD2_WITH_CUDA
  // Another thread may be capturing, or the program may have asked to hear of every wait.
  std::optional<c10::cuda::CUDAStreamCaptureModeGuard> relaxed;
  if (device.is_cuda()) relaxed.emplace(cudaStreamCaptureModeRelaxed);
  auto& state = c10::cuda::warning_state();
  const auto restore = c10::make_scope_exit(
      [&, before = state.get_sync_debug_mode()] { state.set_sync_debug_mode(before); });
  state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_DISABLED);
#endif
  probed = &row;
  try {
    for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf, at::kFloat}) {
      const OnErrand preparing(Errand::Comparing);
      const Tensor values = edge_values(dtype, device);
      const OnErrand probing(Errand::Probing);
      row.probe(values, values.t());
    }
    return Trust::Agrees;
  } catch (const Difference& found) {
    TORCH_WARN(found.what(), ". add2.enable() leaves `", row.name, "` to torch on ", device, ".");
    return Trust::Differs;
  }
}

inline bool is_trusted(Row& row, at::Device device) {
  std::atomic<Trust>& trust = row.trust[device.is_cuda() ? 1 + device.index() : 0];
  if (trust == Trust::Unchecked && settings.appetite != Appetite::Everything &&
      !is_capturing(device)) {
    // Other threads leave their calls to torch meanwhile.
    if (Trust unchecked = Trust::Unchecked;
        !trust.compare_exchange_strong(unchecked, Trust::Differs))
      return false;
    Trust found = Trust::Unchecked;
    const auto record = c10::make_scope_exit([&] { trust = found; });
    found = examine(row, device);
  }
  return trust == Trust::Agrees || settings.appetite == Appetite::Everything;
}

}  // namespace add2::takeover
