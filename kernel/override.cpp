// add2.enable(): our kernels in the place of aten::add's, underneath autograd and all else.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/add_cpu_dispatch.h>
#include <torch/library.h>

#ifdef ADD2_WITH_CUDA
#include <ATen/ops/add_cuda_dispatch.h>
#endif

#include "add.h"
#include "add_call.h"

namespace add2 {
namespace {

using at::Tensor;

// torch's own kernels, which stay callable while they are out of the dispatcher's table.
struct TorchCpu {
  static constexpr auto add = at::cpu::add;
  static constexpr auto add_ = at::cpu::add_;
  static constexpr auto add_out = at::cpu::add_outf;

  // With alpha, or a number and a 16-bit tensor, torch's CPU kernel rounds differently from ours.
  static bool gives_our_bits(const Tensor& input, const Tensor& other, const at::Scalar& alpha) {
    const auto is_number = [](const Tensor& t) {
      return t.unsafeGetTensorImpl()->is_wrapped_number();
    };
    return !alpha.isBoolean() && alpha.equal(1) && !is_number(input) && !is_number(other);
  }
};

#ifdef ADD2_WITH_CUDA
struct TorchCuda {
  static constexpr auto add = at::cuda::add;
  static constexpr auto add_ = at::cuda::add_;
  static constexpr auto add_out = at::cuda::add_outf;

  // Which of two complex128 NaNs survives was up to the compiler of this very torch.
  static bool gives_our_bits(const Tensor& input, const Tensor& other, const at::Scalar&) {
    return !(input.is_complex() || other.is_complex()) ||
           common_dtype({{"input", input}, {"other", other}}) != at::kComplexDouble;
  }
};
#endif

// Then the result may depend on the order in which a kernel visits the elements.
bool may_race(const Tensor& out, const Tensor& input) {
  return out.is_alias_of(input) &&
         at::get_overlap_status(out, input) == at::MemOverlapStatus::TooHard;
}

template <class Torch>
struct Override {
  // Leaves `call` empty if the call is torch's: also if it is wrong, so that the error is torch's.
  static void prepare(std::optional<AddCall>& call, const Tensor& input, const Tensor& other,
                      const at::Scalar& alpha, const Argument* out = nullptr) {
    if (!is_plain(input) || !is_plain(other) || !AddCall::has_kernel(input, other)) return;
    if (!Torch::gives_our_bits(input, other, alpha)) return;
    if (out) {
      const Tensor& target = out->tensor;
      if (!is_plain(target) || may_race(target, input) || may_race(target, other)) return;
    }
    try {
      call.emplace("add", input, other, alpha, out);
    } catch (const c10::Error&) {
    }
  }

  static Tensor add(const Tensor& input, const Tensor& other, const at::Scalar& alpha) {
    std::optional<AddCall> call;
    prepare(call, input, other, alpha);
    return call ? call->run() : Torch::add(input, other, alpha);
  }

  static bool try_write(const Tensor& input, const Tensor& other, const at::Scalar& alpha,
                        const Tensor& out) {
    const at::AutoDispatchBelowADInplaceOrView the_dispatcher_bumps_the_version;
    const Argument target{"out", out};
    std::optional<AddCall> call;
    prepare(call, input, other, alpha, &target);
    if (call) call->write();
    return call.has_value();
  }

  static Tensor& add_(Tensor& input, const Tensor& other, const at::Scalar& alpha) {
    return try_write(input, other, alpha, input) ? input : Torch::add_(input, other, alpha);
  }

  static Tensor& add_out(const Tensor& input, const Tensor& other, const at::Scalar& alpha,
                         Tensor& out) {
    return try_write(input, other, alpha, out) ? out : Torch::add_out(input, other, alpha, out);
  }

  static bool set(c10::DispatchKey key, bool on) {
    // Never destroyed: at exit the dispatcher may be gone first.
    static auto& library = *new std::optional<torch::Library>;
    if (on == library.has_value()) return on;
    if (!on) return library.reset(), true;
    // Replacing a kernel is the whole point, so the dispatcher's warning about it is dropped.
    struct : c10::WarningHandler {
      void process(const c10::Warning&) override {}
    } silence;
    const c10::WarningUtils::WarningHandlerGuard guard(&silence);
    library.emplace(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    library->impl("add.Tensor", TORCH_FN(add));
    library->impl("add_.Tensor", TORCH_FN(add_));
    library->impl("add.out", TORCH_FN(add_out));
    return false;
  }
};

}  // namespace

bool set_override(c10::DeviceType device, bool on) {
  if (device == c10::kCPU) return Override<TorchCpu>::set(c10::DispatchKey::CPU, on);
#ifdef ADD2_WITH_CUDA
  return Override<TorchCuda>::set(c10::DispatchKey::CUDA, on);
#else
  if (on && at::detail::getCUDAHooks().hasCUDA()) warn_without_kernels();
  return false;
#endif
}

}  // namespace add2
