// One call as plain data: pointers, dtypes, and dimensions that are sorted and merged.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "add2/scalar.h"

namespace add2 {

constexpr int kMaxOperands = 24;
constexpr int kMaxRank = 64;  // Dimensions of size 1 are dropped, so no int64 count needs more.

struct Operand {
  char* data;  // Null for a constant.
  DType dtype;
  Scalar constant;  // Used at the precision of the arithmetic, not rounded to the common dtype.

  bool is_constant() const { return data == nullptr; }
};

struct Dim {
  int64_t size;
  int64_t stride[kMaxOperands];  // In elements; 0 where the operand is broadcast.
};

// Many calls on dense operands that differ in their addresses and lengths alone. None of them may
// write what another uses.
struct Batch {
  std::vector<char*> data;  // Every operand of the first call, then of the second, and so on.
  std::vector<int64_t> numel;
};

// To make one: add the outputs, then the inputs, then the dimensions, and call simplify().
// Inputs are cast to the common `dtype`; results are rounded to it, then cast to their output's.
struct Plan {
  DType dtype;
  int outputs = 0, operands = 0, rank = 0;
  int64_t numel = 1;
  const Batch* batch = nullptr;  // On a GPU: stands in for the addresses and the dimensions.
  Operand operand[kMaxOperands];
  Dim dim[kMaxRank];  // The first output's fastest dimension first.

  explicit Plan(DType common) : dtype(common) {}

  // `n` consecutive elements of each operand, all of one dtype.
  template <class... Inputs>
  static Plan dense(DType dtype, int64_t n, void* output, const Inputs*... inputs) {
    Plan plan(dtype);
    plan.add_output(output, dtype);
    (plan.add_input(inputs, dtype), ...);
    plan.make_dense(n);
    return plan;
  }

  // Cheaper than assignment, which would copy every unused operand and dimension too.
  Plan copy() const {
    Plan plan(dtype);
    plan.outputs = outputs, plan.operands = operands, plan.rank = rank, plan.numel = numel;
    std::copy_n(operand, operands, plan.operand);
    std::copy_n(dim, rank, plan.dim);
    return plan;
  }

  void add_output(void* data, DType stored) {
    add_input(data, stored);
    ++outputs;
  }

  void add_input(const void* data, DType stored) {
    operand[operands].data = static_cast<char*>(const_cast<void*>(data));
    operand[operands++].dtype = stored;
  }

  void add_constant(Scalar value) { operand[operands++] = {nullptr, dtype, value}; }

  // `stride_of(k)` is the stride of operand k. Sizes are at least 1: empty calls need no plan.
  template <class StrideOf>
  void add_dim(int64_t size, StrideOf&& stride_of) {
    if (size > 1) push_dim(size, stride_of);
  }

  // In place of add_dim() and simplify().
  void make_dense(int64_t n) {
    push_dim(numel = n, [](int) { return 1; });
  }

  void simplify() {
    sort_dims();
    merge_dims();
    numel = 1;
    for (int d = 0; d < rank; ++d) numel *= dim[d].size;
    if (rank == 0) push_dim(1, [](int) { return 1; });
  }

  // Drops all but `size` steps of dimension d, from `start` on.
  void slice(int d, int64_t start, int64_t size) {
    for (int k = 0; k < operands; ++k) {
      operand[k].data += start * dim[d].stride[k] * size_of(operand[k].dtype);
    }
    dim[d].size = size;
    if (size == 1) rank = int(std::copy(dim + d + 1, dim + rank, dim + d) - dim);
    simplify();
  }

  // Of operand k, and of all operands, were they dense.
  int64_t bytes(int k) const { return numel * size_of(operand[k].dtype); }
  int64_t bytes() const {
    int64_t all = 0;
    for (int k = 0; k < operands; ++k) all += bytes(k);
    return all;
  }

  bool has_constant() const {
    return std::any_of(operand, operand + operands, [](auto& one) { return one.is_constant(); });
  }

  // The dimension along which operand k has its smallest step; 0 if it never moves.
  int fastest_dim(int k) const {
    int fastest = 0;
    for (int d = 1; d < rank; ++d) {
      const int64_t step = std::abs(dim[d].stride[k]), best = std::abs(dim[fastest].stride[k]);
      if (step != 0 && (best == 0 || step < best)) fastest = d;
    }
    return fastest;
  }

  // The first input that would rather be walked along another dimension than the output; 0 if none.
  int transposed_input() const {
    for (int k = outputs; k < operands; ++k) {
      if (dim[0].stride[k] != 0 && fastest_dim(k) != 0) return k;
    }
    return 0;
  }

 private:
  template <class StrideOf>
  void push_dim(int64_t size, StrideOf&& stride_of) {
    Dim& added = dim[rank++];
    added.size = size;
    for (int k = 0; k < operands; ++k)
      added.stride[k] = operand[k].is_constant() ? 0 : stride_of(k);
  }

  // An insertion sort: there are few dimensions, and they mostly arrive in order.
  void sort_dims() {
    for (int end = 1; end < rank; ++end) {
      for (int d = end; d > 0 && std::abs(dim[d].stride[0]) < std::abs(dim[d - 1].stride[0]); --d) {
        std::swap(dim[d], dim[d - 1]);
      }
    }
  }

  bool continues(const Dim& inner, const Dim& outer) const {
    for (int k = 0; k < operands; ++k) {
      if (outer.stride[k] != inner.size * inner.stride[k]) return false;
    }
    return true;
  }

  void merge_dims() {
    int kept = std::min(rank, 1);
    for (int d = 1; d < rank; ++d) {
      if (continues(dim[kept - 1], dim[d])) {
        dim[kept - 1].size *= dim[d].size;
      } else {
        dim[kept++] = dim[d];
      }
    }
    rank = kept;
  }
};

}  // namespace add2
