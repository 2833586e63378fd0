// An operator that is decomposed into others, most of them pointwise. Those are then recorded and
// fused like any that the program itself calls.
#pragma once

#include "../defer/scope.h"
#include "pointwise.h"

namespace add2::fuse {

using Results = c10::SmallVector<Tensor, 3>;

// A subclass has a function for each operator, which sets `results` unless it returns false.
class Decomposition {
 public:
  Decomposition(const c10::OperatorHandle& op, Arguments arguments)
      : op_(op), arguments_(arguments) {}

  Results results;

 protected:
  const Tensor& tensor(int i) const { return arguments_[i].toTensor(); }
  bool finish(Tensor result) { return results = {result}, result.defined(); }

  static bool is_dense_float(const Tensor& x) {
    const at::ScalarType dtype = x.scalar_type();
    return is_recordable(x) && (x.is_cuda() || cpu_plays_gpu) && x.is_contiguous() &&
           (dtype == at::kFloat || c10::isReducedFloatingType(dtype));
  }

  bool is_weight(int i, const Tensor& of, int dim = 1) const {
    return arguments_[i].isTensor() && is_dense_float(tensor(i)) &&
           tensor(i).scalar_type() == of.scalar_type() && tensor(i).device() == of.device() &&
           of.dim() > 1 && tensor(i).sizes() == at::IntArrayRef(of.size(dim));
  }

  static bool is_aligned(const Tensor& x, int bytes) {
    const int64_t start =
        LazyTensor::of(x) ? x.storage_offset() * x.element_size() : Range(x, 0).begin;
    return start % bytes == 0;
  }

  // The GPU would be done before the host had recorded the steps.
  static bool is_small(const Tensor& x, int64_t millions = 2) {
    return minds_speed() && x.numel() < millions * cuda::tuning::kCompiledAbove;
  }

  // A template in a header of add2/device/, for a dtype and some numbers.
  static CompiledKernel& kernel(const char* header, const char* name, at::ScalarType dtype,
                                std::vector<int> numbers = {}) {
    static auto& all = *new std::map<std::tuple<std::string_view, at::ScalarType, std::vector<int>>,
                                     std::optional<CompiledKernel>>;
    auto& found = all[{name, dtype, numbers}];
    if (found) return *found;
    std::string full = c10::str("add2::cuda::", name, "<add2::Stored");
    for (const int number : numbers) full += c10::str(", ", number);
    return found.emplace(
        c10::str("#include \"add2/device/", header, "\"\nnamespace add2 { using Stored = ",
                 add2::name_of(*engine_dtype(dtype)), "; }\n"),
        full + ">");
  }

  template <class Body>
  static auto recorded(const Body& body) -> decltype(body()) {
    const Watching watching(mode == Mode::None);
    return body();
  }

  static Tensor values_like(const Tensor& x, at::IntArrayRef sizes, int which) {
    return probe_values(sizes, x.scalar_type(), which, /*has_edges=*/which == 0).to(x.device());
  }

  // At the first call of each regime, `run` must agree with torch on the arguments that `probe`
  // makes. A difference is worth a warning unless it `is_expected` of some regimes.
  template <class Run, class MakeProbe>
  bool run_if_trusted(std::vector<int64_t> regime, const Run& run, const MakeProbe& probe,
                      bool is_expected = false) {
    const Tensor& x = tensor(0);
    regime.insert(regime.end(), {int(x.scalar_type()), x.get_device()});
    auto& verdicts = verdicts_[&op_.schema()];
    auto known = verdicts.find(regime);
    if (known == verdicts.end()) {
      if (is_capturing(x.device()) || verdicts.size() >= kMostRegimes) return false;
      const std::string complaint = compare(run, probe);
      known = verdicts.emplace(regime, complaint.empty()).first;
      if (!complaint.empty() && !is_expected)
        TORCH_WARN("add2: a kernel for ", name_of(op_), " ", complaint);
    }
    return known->second && (results = run(arguments_), true);
  }

  const c10::OperatorHandle& op_;
  Arguments arguments_;

 private:
  // For each operator. Images of ever new sizes would never repay their checks.
  static constexpr size_t kMostRegimes = 256;
  static inline auto& verdicts_ = *new std::map<const void*, std::map<std::vector<int64_t>, bool>>;

  // What is wrong, if anything.
  template <class Run, class MakeProbe>
  std::string compare(const Run& run, const MakeProbe& probe) const {
    const Unnoticed unnoticed(tensor(0).device());
    const InMode by_torchs_own_kernels(Mode::Comparing);
    try {
      torch::jit::Stack stack = probe();
      const Results ours = run(stack);
      op_.callBoxed(stack);
      for (size_t i = 0; i < ours.size(); ++i) {
        if (!ours[i].defined()) continue;
        const Tensor& torchs = stack[i].toTensor();
        const bool goes_to_cpu = torchs.numel() <= cuda::tuning::kCompiledAbove;
        if (ours[i].dtype() != torchs.dtype() || ours[i].sizes() != torchs.sizes() ||
            !have_same_bits(ours[i], torchs, /*is_self_check=*/goes_to_cpu))
          return "differs from torch, and steps aside";
      }
    } catch (const NoKernel& missing) {
      return c10::str("did not compile: ", missing.what());
    } catch (const c10::OutOfMemoryError&) {
      return "found no memory for its check";
    }
    return "";
  }
};

}  // namespace add2::fuse
