#include "own_data.h"

namespace add2::fuse {

void compare_runs(c10::ArrayRef<Tensor> written, c10::function_ref<std::vector<Tensor>()> ours,
                  c10::function_ref<std::vector<Tensor>()> torchs, const Nodes& steps) {
  std::vector<std::string> names;
  for (const NodePointer& node : steps) {
    const std::string name = name_of(node->step->invocation->op);
    if (!std::count(names.begin(), names.end(), name)) names.push_back(name);
  }
  const std::string line = steps.back()->step->line;
  const auto copies = [](std::vector<Tensor> tensors) {
    const InMode comparing(Mode::Comparing);
    for (Tensor& x : tensors) x = x.clone();
    return tensors;
  };
  const std::vector<Tensor> before = copies(written.vec()), actual = copies(ours());
  const InMode comparing(Mode::Comparing);
  for (size_t i = 0; i < written.size(); ++i) written[i].copy_(before[i]);
  const std::vector<Tensor> expected = torchs();
  for (size_t i = 0; i < actual.size(); ++i) {
    TORCH_CHECK(
        have_same_bits(actual[i], expected[i], /*is_probe=*/actual[i].dtype() == at::kDouble),
        "add2's kernel for ", c10::Join(", ", names), " gave other bits than torch, in ",
        describe(expected[i]), ", ", line.empty() ? "in a backward pass" : "at " + line);
  }
  ++passed_comparisons;
}

}  // namespace add2::fuse
