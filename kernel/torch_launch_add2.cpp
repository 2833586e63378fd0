// The entry that the tutorials' scripts call: the first n elements of c become a + b.
#include "add.h"
#include "add2/torch/call.h"

namespace add2 {
namespace {

constexpr const char* kOp = "torch_launch_add2";

void check_operand(Argument operand, Argument c, const c10::SymInt& n) {
  const auto& [name, tensor] = operand;
  check_same_device(kOp, c, operand);
  ADD2_CHECK(tensor.scalar_type() == c.tensor.scalar_type(), kOp, "`", name, "` has dtype ",
             tensor.scalar_type(), " but `c` has dtype ", c.tensor.scalar_type());
  ADD2_CHECK(tensor.layout() == at::kStrided && tensor.is_contiguous(), kOp, "`", name,
             "` must be contiguous");
  ADD2_CHECK(n <= tensor.sym_numel(), kOp, "`n` is ", n, " but `", name, "` has only ",
             tensor.sym_numel(), " elements");
}

void check_apart(Argument input, const at::Tensor& c, int64_t n) {
  const int64_t distance = std::abs(reinterpret_cast<intptr_t>(input.tensor.const_data_ptr()) -
                                    reinterpret_cast<intptr_t>(c.const_data_ptr()));
  ADD2_CHECK(distance == 0 || distance >= n * c.element_size(), kOp, "`", input.name,
             "` overlaps `c` without being the same memory");
}

}  // namespace

void torch_launch_add2(const at::Tensor& c, const at::Tensor& a, const at::Tensor& b,
                       c10::SymInt n) {
  const Argument operands[] = {{"c", c}, {"a", a}, {"b", b}};
  ADD2_CHECK(n >= 0, kOp, "`n` must not be negative, but is ", n);
  for (const Argument& operand : operands) check_operand(operand, operands[0], n);
  check_no_grad_needed(kOp, "c", needs_grad(c, a, b));

  if (!may_run_kernel(c, a, b)) {
    const auto head = [&](const at::Tensor& t) { return t.view(-1).narrow_symint(0, 0, n); };
    head(c).copy_(head(a).add(head(b)));
    return;
  }

  const int64_t count = n.expect_int();
  for (const Argument& operand : operands) check_memory(kOp, operand);
  check_writable(kOp, operands[0]);
  check_apart(operands[1], c, count);
  check_apart(operands[2], c, count);
  bump_version(c);
  add_dense(c, a, b, count);
}

}  // namespace add2
