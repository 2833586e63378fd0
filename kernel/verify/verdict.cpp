#include "verdict.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <c10/util/ScopeExit.h>

#include "add2/torch/plain.h"

namespace add2 {
namespace {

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

}  // namespace

bool have_same_bits(const at::Tensor& a, const at::Tensor& b, bool is_probe) {
  if (a.is_complex()) return have_same_bits(at::view_as_real(a), at::view_as_real(b), is_probe);
  const bool are_nans_alike = a.is_cpu() || (is_probe && a.scalar_type() == at::kDouble);
  // Comparing on a GPU would first load more of torch's kernels.
  const bool goes_to_cpu = is_probe && a.numel() <= 1 << 20;
  const at::Tensor x = goes_to_cpu ? a.cpu() : a, y = goes_to_cpu ? b.cpu() : b;
  const auto bits = torch_dtype(engine_dtype(a.scalar_type(), Elements::Bits));
  if (at::equal(x.view(bits), y.view(bits))) return true;
  return are_nans_alike && a.is_floating_point() &&
         (x.view(bits).eq(y.view(bits)) | (x.isnan() & y.isnan())).all().item<bool>();
}

std::string describe(const at::Tensor& tensor) {
  return c10::str(tensor.scalar_type(), " of shape ", tensor.sizes(), " and strides ",
                  tensor.strides(), " on ", tensor.device());
}

std::string difference(const at::Tensor& ours, const at::Tensor& torchs, bool is_probe) {
  if (!ours.defined() || !torchs.defined())
    return ours.defined() == torchs.defined() ? "" : "gave other results than torch";
  if (describe(ours) != describe(torchs))
    return "gave " + describe(ours) + " where torch gives " + describe(torchs);
  return have_same_bits(ours, torchs, is_probe) ? "" : "gave other bits than torch";
}

bool Verdict::examine(at::Device device, c10::function_ref<std::string()> check, bool is_expected) {
  if (State unchecked = State::Unchecked;
      is_capturing(device) || !state_.compare_exchange_strong(unchecked, State::Checking))
    return agrees();
  State found = State::Unchecked;
  const auto record = c10::make_scope_exit([&] { set(found); });
  std::string complaint;
  try {
    const Unnoticed unnoticed(device);
    const InMode by_torchs_own_kernels(Mode::Comparing);
    complaint = check();
  } catch (Postponed) {
    return false;
  } catch (const NoKernel& missing) {
    complaint =
        c10::str("add2: torch runs the steps of a kernel that did not compile: ", missing.what());
  } catch (const c10::OutOfMemoryError&) {
    complaint = "add2: a kernel found no memory for its check, and steps aside";
  } catch (const c10::Error& error) {
    complaint = c10::str("add2: a kernel could not be checked, and steps aside: ",
                         error.what_without_backtrace());
  }
  found = complaint.empty() ? State::Agrees : State::Differs;
  if (!complaint.empty() && !is_expected) TORCH_WARN(complaint);
  return complaint.empty();
}

}  // namespace add2
