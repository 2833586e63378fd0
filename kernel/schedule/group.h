// A fusion group: one kernel's code, with the operands and numbers of one launch. It is made by
// inlining the steps behind a domain's results (inlining.cpp), and is then laid out for the kind of
// kernel that will run it (group.cpp).
#pragma once

#include "code.h"
#include "domain.h"

namespace add2::fuse {

// One of a kernel's numbers, and where it comes from.
struct Binding {
  uint64_t bits;
  const Number* source = nullptr;  // In a step's formula. Null if it follows from the layouts.
  Node* table = nullptr;  // If there is one, the number is the address `bits` bytes into it.
};

struct FusionGroup {
  enum class Style {
    Best,   // For whichever kernel suits it.
    Plain,  // For the pointwise routes, with a slot for each operand as it is.
    Terms,  // The results are not stored, but reduced. lay_out_terms() completes it.
  };

  static constexpr size_t kMaxInstructions = 400;

  explicit FusionGroup(const Domain& domain, Style style = Style::Best);

  // Merges the domain's dimensions back into the three of the terms: dimension d is a part of
  // dimension `owners[d]`. Returns false if an input does not allow that.
  bool lay_out_terms(const GridKernel& kernel, at::IntArrayRef owners);

  int64_t numel() const { return c10::multiply_integers(sizes); }
  bool reduces() const { return reductions > 0; }
  bool is_rowwise() const { return code.back().kind == Instruction::Kind::Rowwise; }
  bool is_too_large() const;
  int64_t bytes() const;
  Numbers number_bits() const;

  // The number of the kernel's dimensions along which an access does not move.
  int repeated_dims(const Access& access) const;

  // Whether an input is the same for all rows.
  bool is_per_column(const Access& input) const;

  // The place of an argument of a rowwise operator; -1 if `result` does not depend on it. The
  // operator may have been inlined several times, for slices of its result.
  int place_of(const Invocation& invocation, int argument, int result) const;

  int emit(const Instruction& instruction, const Step* origin = nullptr);

  at::DimVector sizes;
  std::optional<Obstacle> obstacle;  // If there is an obstacle, the other members are unfinished.
  Code code;
  std::vector<const Step*> origins;  // The step that each instruction computes, if any.
  c10::SmallVector<Access, 6> inputs, outputs;
  c10::SmallVector<Binding, 12> numbers;
  c10::SmallVector<std::tuple<const Invocation*, int, int>, 8> rowwise_arguments;
  int reductions = 0;
  bool is_widened = false;  // Some results have one element for each row.
  bool has_iota = false;    // Only the rowwise kernel can make one.
  Node* rowless = nullptr;  // What to store first, if the operands turn out to have no rows.

 private:
  template <class Predicate>
  bool all_slots(const Predicate& holds) const;

  bool has_rows() const;
  bool gains_from_rows(const Domain& domain);
  void sort_dims();
  void lengthen_rows();
  int row_width() const;
  void lay_out_rows();
  void pair_up(c10::SmallVector<Access, 6>& slots, Instruction::Kind kind);
};

// Fills in the group's code and operands, or else its obstacle.
void inline_steps(FusionGroup& group, const Domain& domain, FusionGroup::Style style);

}  // namespace add2::fuse
