// A random plan, with the memory that it points into.
#pragma once

#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "add2/plan.h"

struct Random : std::mt19937_64 {
  using std::mt19937_64::mt19937_64;

  int64_t below(int64_t n) { return (*this)() % n; }
  bool chance(int one_in) { return below(one_in) == 0; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
};

class RandomPlan {
 public:
  add2::Plan plan;

  // `masks` has a bit for each operand that is a bool, whatever the common dtype.
  RandomPlan(add2::DType common, int outputs, int operands, uint32_t masks, Random& random)
      : plan(common), random_(random), tidy_(random.chance(2)) {
    choose_sizes();
    const bool mixed = random.chance(4);
    std::vector<std::vector<int64_t>> strides(operands);
    for (int k = 0; k < operands; ++k) {
      const bool is_output = k < outputs;
      if (k == outputs && random.chance(6)) {  // In place.
        strides[k] = strides[0];
        plan.add_input(plan.operand[0].data, plan.operand[0].dtype);
        if (casts(plan.operand[0].dtype, common)) continue;
        --plan.operands;
      }
      const bool is_mask = masks >> k & 1;
      if (!is_output && !is_mask && random.chance(12)) {
        plan.add_constant(add2::Scalar(1.001 * random.below(100)));
        continue;
      }
      const add2::DType dtype = is_mask ? add2::DType::Bool
                                : mixed ? choose_dtype(common, is_output)
                                        : common;
      strides[k] = choose_strides(is_output);
      char* data = allocate(dtype, strides[k]);
      is_output ? plan.add_output(data, dtype) : plan.add_input(data, dtype);
    }
    for (size_t d = 0; d < sizes_.size(); ++d) {
      plan.add_dim(sizes_[d], [&](int k) { return strides[k][d]; });
    }
  }

  // All of memory after `run`, gaps and inputs included. The memory is then put back.
  template <class Run>
  std::vector<std::vector<char>> outcome(Run&& run) {
    const auto before = memory_;
    run();
    const auto after = memory_;
    for (size_t i = 0; i < before.size(); ++i) {
      std::copy(before[i].begin(), before[i].end(), memory_[i].begin());
    }
    return after;
  }

  void print() const {
    for (int k = 0; k < plan.operands; ++k) {
      printf("operand %d, dtype %d, at %p:", k, int(plan.operand[k].dtype), plan.operand[k].data);
      for (int d = 0; d < plan.rank; ++d) {
        printf(" %ld x %ld,", plan.dim[d].size, plan.dim[d].stride[k]);
      }
      printf("\n");
    }
  }

 private:
  static bool casts(add2::DType from, add2::DType to) { return kind(from) <= kind(to); }

  add2::DType choose_dtype(add2::DType common, bool is_output) {
    for (;;) {
      const auto any = add2::DType(random_.below(int(add2::DType::Complex128) + 1));
      const auto dtype = random_.pick({common, common, add2::DType::BFloat16, any});
      if (is_output ? casts(common, dtype) : casts(dtype, common)) return dtype;
    }
  }

  void choose_sizes() {
    const int rank = random_.pick({0, 1, 1, 2, 2, 2, 3, 3, 4, 9});
    int64_t budget = random_.pick({300, 20'000, 120'000});
    for (int d = 0; d < rank; ++d) {
      const int64_t most = random_.pick<int64_t>({4, 9, 70, 300, budget});
      int64_t size = 1 + random_.below(rank > 4 ? 3 : std::min(most, budget));
      if (tidy_ && size > 8 && !random_.chance(4)) size = add2::ceil_div(size, 16) * 16;
      sizes_.push_back(size);
      budget = std::max<int64_t>(budget / size, 1);
    }
  }

  std::vector<int64_t> choose_strides(bool is_output) {
    std::vector<int64_t> order(sizes_.size()), strides(sizes_.size());
    std::iota(order.begin(), order.end(), 0);
    if (random_.chance(2)) std::shuffle(order.begin(), order.end(), random_);
    const bool broadcast = !is_output && random_.chance(3), sliced = random_.chance(4);
    int64_t step = sliced && random_.chance(4) ? 2 : 1;
    for (const int64_t d : order) {
      if (broadcast && random_.chance(2)) continue;
      strides[d] = sliced && random_.chance(8) ? -step : step;
      step *= sizes_[d];
      if (sliced && random_.chance(2)) step += tidy_ ? 16 : random_.below(5);
    }
    return strides;
  }

  char* allocate(add2::DType dtype, const std::vector<int64_t>& strides) {
    int64_t first = !tidy_ && random_.chance(2) ? random_.below(17) : 0, span = 1;
    for (size_t d = 0; d < sizes_.size(); ++d) {
      (strides[d] < 0 ? first : span) += (sizes_[d] - 1) * std::abs(strides[d]);
    }
    char* data = memory_.emplace_back((first + span) * add2::size_of(dtype)).data();
    add2::visit(dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      const float unit = add2::can_cast<T, int64_t> ? 1 : 0.37f;
      for (int64_t i = 0; i < first + span; ++i) {
        const int value = int(random_.below(600)) - 300;
        reinterpret_cast<T*>(data)[i] =
            unit == 1 ? add2::cast<T>(value) : add2::cast<T>(unit * value);
      }
    });
    return data + first * add2::size_of(dtype);
  }

  Random& random_;
  bool tidy_;  // Extents, strides and pointers that allow packs.
  std::vector<int64_t> sizes_;
  std::vector<std::vector<char>> memory_;
};
