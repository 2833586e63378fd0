// Lowers an operator that reduces along the last dimension, whose rows are short enough to stay on
// the chip: to row reductions in torch's own order, and the pointwise steps between them.
//
// torch's order depends on the number of rows, their length and their alignment. A call that it
// would add up in any other way than its lowering's is declined.
#pragma once

#include "lowering.h"

namespace add2::fuse {

class ShortRows {
 public:
  enum class Shape { Whole, PerRow, WithoutRow };
  static constexpr int kHidden = -1;

  // Argument `rows` stands for the call's shape and dtype.
  ShortRows(Lowering& lowering, int rows) : l_(lowering), x_(lowering.tensor(rows)) {}

  // ---- Questions about the arguments

  bool are_short() const;
  int64_t length() const { return x_.size(-1); }
  at::ScalarType dtype() const { return x_.scalar_type(); }
  bool is_like_rows(int i) const;
  bool is_statistic(int i) const;

  // Whether each row starts at a multiple of so many elements, as torch's kernel would get it.
  bool is_aligned(int i, int64_t elements, bool even_if_copied = false) const;

  // ---- Making the steps

  // See add2/device/orders.h.
  static const char* order(const char* kind, int width, int height = 1, int vector = 1,
                           int accumulators = 1);

  // `tensors` become operands. Argument `changed` is given a value that suits any rank.
  bool begin(std::initializer_list<int> tensors, int changed = -1, c10::IValue value = {});

  // Operands without a node are left out. `output` says which of the operator's results it is.
  Operand add(decltype(Step::formula) formula, c10::ArrayRef<Operand> operands, Shape shape,
              at::ScalarType gives, int output = kHidden);
  Operand apply(const char* functor, c10::ArrayRef<Operand> operands, Shape shape,
                at::ScalarType gives, int output = kHidden,
                std::initializer_list<double> members = {});

  // A pair of floats travels as an int64.
  Operand reduce(const char* order, c10::ArrayRef<Operand> operands,
                 at::ScalarType gives = at::kFloat);

  std::shared_ptr<Invocation> invocation;
  std::array<Operand, 6> given = {};  // By the number of the argument.

 private:
  Lowering& l_;
  const Tensor& x_;
};

}  // namespace add2::fuse
