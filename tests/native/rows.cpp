// The kernels that reduce along rows, against torch's threads played one by one. It prints how many
// rows it compared, and of those how many a plain left-to-right sum gets wrong.
// clang-format off
#include "threads.h"
// clang-format on

#include <cassert>
#include <cstdio>
#include <random>
#include <utility>

#include "add2/cuda/rowwise.h"
#include "add2/device/reductions.h"

int compared = 0, order_mattered = 0;

void require(bool holds, const char* what, int length) {
  if (!holds) printf("%s is wrong in rows of %d\n", what, length), exit(1);
}

std::vector<float> random_values(size_t count) {
  static std::mt19937 bits;
  std::vector<float> values(count);
  for (float& x : values) x = std::normal_distribution<float>(1, 3)(bits);
  return values;
}

// Slot i absorbs slot i + n/2, then i + n/4, and so on.
template <class State>
State halved(std::vector<State> slots) {
  for (size_t half = slots.size() / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) slots[i].absorb(slots[i + half]);
  }
  return slots[0];
}

// `of_thread(t)` is what torch's thread t has added up.
template <class OfThread>
auto over_threads(int width, int height, const OfThread& of_thread) {
  std::vector<decltype(of_thread(0))> along_height, along_width;
  for (int t = 0; t < width * height; ++t) {
    along_width.push_back(of_thread(t));
    if (t % width == width - 1) along_height.push_back(halved(std::exchange(along_width, {})));
  }
  return halved(along_height);
}

template <class Kind, int Width, int Height, int Vector, int Accumulators>
uint64_t by_torch(Order<Kind, Width, Height, Vector, Accumulators>, const float* row, int length,
                  float scale = 1.5f) {
  const auto of_thread = [&](int t) {
    Kind accumulator[Accumulators];
    int pushed = 0;
    for (int first = t * Vector; first < length; first += Width * Height * Vector) {
      for (int e = 0; e < Vector; ++e, ++pushed)
        accumulator[pushed % Accumulators].push(row[first + e], {1.f / (pushed + 1), scale});
    }
    for (int a = 1; a < Accumulators; ++a) accumulator[0].absorb(accumulator[a]);
    return accumulator[0];
  };
  return over_threads(Width, Height, of_thread).bits();
}

// It gives each row's result, and (x - the row's largest) * weight. With no reductions, x * weight.
template <class Ordered, int Reductions>
struct Program : Functor<2, 2> {
  static constexpr int kReductions = Reductions;
  using Orders = Types<Order<Peak, 32>, Ordered>;
  using Slots = Types<Slot<int64_t, int(Extent::PerRow)>, Slot<float, int(Extent::Whole)>,
                      Slot<float, int(Extent::Whole)>, Slot<float, int(Extent::Shared)>>;

  void prepare() {}

  auto operator()(const Array<uint64_t, Reductions + 1>& reduced, float x, float weight) const {
    const float result = (x - bit_cast<float>(uint32_t(reduced[0]))) * weight;
    const int64_t ordered = reduced[Reductions / 2];
    return Tuple<int64_t, float, float, float, float, float, uint32_t>{ordered, result, x, 0,
                                                                       x,       1.5f,   0};
  }
};

template <class Ordered, int Length, int Width = 4, int Reductions = 2>
void check_rows() {
  constexpr RowShape kShape = row_shape(Length, Width, /*streams=*/1, Reductions > 0);
  const int rows = kShape.block_rows() + 1;
  std::vector<float> x = random_values(rows * Length), weights = random_values(Length), y(x.size());
  std::vector<uint64_t> results(rows);
  Plan plan(DType::Float64);
  plan.add_output(results.data(), DType::Int64), plan.add_output(y.data(), DType::Float32);
  plan.add_input(x.data(), DType::Float32), plan.add_input(weights.data(), DType::Float32);
  plan.add_dim(Length, [](int k) { return k > 0; });
  plan.add_dim(rows, [](int k) { return k == 0 ? 1 : k < 3 ? Length : 0; });
  plan.numel = x.size();
  const RowwiseLaunch launch(plan, kShape, nullptr);
  auto arguments = read<RowwiseArguments<4>>(&launch.arguments);
  arguments.backwards = Length % 3 == 0;
  run_grid(launch.blocks, kShape.block_threads(), [&] {
    rowwise<Program<Ordered, Reductions>, Width, kShape.threads, kShape.packs, kShape.sure>(
        arguments, {});
  });

  for (int r = 0; r < rows; ++r) {
    const float* const row = &x[r * Length];
    const float peak = Reductions ? *std::max_element(row, row + Length) : 0;
    for (int i = 0; i < Length; ++i)
      require(y[r * Length + i] == (row[i] - peak) * weights[i], "an element", Length);
    if (!Reductions) continue;
    require(results[r] == by_torch(Ordered(), row, Length), "a reduction", Length);
    ++compared;
    order_mattered += results[r] != by_torch(Order<typename Ordered::State, 1>(), row, Length);
  }
}

void check_softmax_statistics(int length) {
  constexpr int kRows = 2, kVector = 4;
  const std::vector<float> x = random_values(kRows * length);
  float statistics[2][kRows];
  run_grid(kRows, 1024, [&] {
    softmax_statistics<float, kVector>(
        {statistics[0], reinterpret_cast<const char*>(x.data()), length, false});
  });
  for (int r = 0; r < kRows; ++r) {
    const float *row = &x[r * length], peak = *std::max_element(row, row + length);
    const int skew = r * length % kVector, head = skew ? 1024 - skew : 0;
    const int end = length - (length - head) % (1024 * kVector);
    const auto of_thread = [&](int t) {
      Sum sum;
      if (skew && t >= skew) sum.value += std::exp(row[t - skew] - peak);
      for (int i = head + t * kVector; i < end; i += 1024 * kVector) {
        for (int e = 0; e < kVector; ++e) sum.value += std::exp(row[i + e] - peak);
      }
      for (int i = end + t; i < length; i += 1024) sum.value += std::exp(row[i] - peak);
      return sum;
    };
    require(statistics[0][r] == peak && statistics[1][r] == over_threads(32, 32, of_thread).value,
            "softmax", length);
  }
}

void check_group_moments(int length) {
  std::vector<float> x = random_values(length);
  x[7] = 1e-30f;  // Its quotient is not an easy one.
  std::vector<GroupMoments> parts(kGroupWarps);
  run_grid(kGroupWarps, 32, [&] {
    group_moments<float, 1>({parts.data(), reinterpret_cast<const char*>(x.data()), length});
  });
  const GroupMoments ours = halved(parts),
                     torchs = over_threads(32, kGroupWarps, [&](int t) {
                       GroupMoments moments;
                       for (int i = t; i < length; i += 32 * kGroupWarps)
                         moments.push(x[i], (x[i] - moments.mean) / ++moments.count);
                       return moments;
                     });
  require(ours.mean == torchs.mean && ours.squares == torchs.squares, "group_norm", length);
}

template <int Length>
void check_norm_gradients(uint32_t rows, Chains chains) {
  constexpr RowShape kShape = row_shape(Length, 4, /*streams=*/1, /*reduces=*/true);
  std::vector<float> grad = random_values(rows * Length), x = random_values(rows * Length),
                     means = random_values(rows), inverses = random_values(rows),
                     weights = random_values(Length), result(x.size()),
                     sums(2 * chains.count * Length);
  const auto bytes = [](std::vector<float>& x) { return reinterpret_cast<char*>(x.data()); };
  const Crew crew = Crew::of(chains, Length, sizeof(float), kShape.block_threads(), 16);
  const NormGradientWords words{
      {bytes(result), bytes(grad), bytes(x), bytes(means), bytes(inverses), bytes(weights)},
      bytes(sums),
      rows,
      /*rounds=*/false,
      chains.count,
      chains.tile_bits,
      chains.tiles,
      crew.blocks,
      crew.columns};
  run_grid(chains.count * crew.blocks, kShape.block_threads(), [&] {
    norm_gradients<float, true, Length, 4, kShape.threads, kShape.packs, kShape.sure>(words);
  });

  std::vector<float> expected(sums.size());
  for (uint32_t r = 0; r < rows; ++r) {
    float weighted[Length], products[Length];
    float* const own = &expected[(r >> chains.tile_bits) % chains.count * Length];
    for (int i = 0; i < Length; ++i) {
      const float g = grad[r * Length + i], centred = x[r * Length + i] - means[r];
      weighted[i] = g * weights[i], products[i] = weighted[i] * centred;
      own[i] = std::fma(g * centred, inverses[r], own[i]), own[chains.count * Length + i] += g;
    }
    const auto sum = [&](auto order, const float* terms) {
      return bit_cast<float>(uint32_t(by_torch(order, terms, Length, inverses[r])));
    };
    const float last = NormBackward{{}, Scalar(Length)}(
        grad[(r + 1) * Length - 1], x[(r + 1) * Length - 1] - means[r], inverses[r], weights.back(),
        sum(Order<ScaledSum, 32, 4, 4>(), products), sum(Order<Sum, 32, 4, 4>(), weighted));
    require(result[(r + 1) * Length - 1] == last, "an input's gradient", Length);
  }
  require(sums == expected, "a chain", Length);
  if (chains.count != Chains::kFew) return;

  float totals[2][Length];
  run_grid(ceil_div(2 * Length, 64), 64,
           [&] { pair_off_chains<float>({totals[0], totals[1], sums.data(), Length}); });
  for (int i = 0; i < 2 * Length; ++i) {
    const auto of_chain = [&](int c) {
      return Sum{sums[(i / Length * Chains::kFew + c) * Length + i % Length]};
    };
    require(totals[i / Length][i % Length] == over_threads(Chains::kFew, 1, of_chain).value,
            "a weight's gradient", Length);
  }
}

// The terms of a grid reduction, as they are stored.
struct StoredTerms : Functor<1> {
  using Slots = Types<Slot<float, int(Extent::Whole)>>;

  Tuple<float> operator()(float x) const { return {x}; }
};

// A sum down the columns, by a stack of blocks that are kHeight threads high.
void check_column_sums(uint32_t rows, int stack) {
  constexpr int kHeight = 4, kColumns = 72, kWidth = 4, kLanes = 10;
  const std::vector<float> x = random_values(rows * kColumns);
  const TermArguments<1> inputs{{1, rows, kColumns},
                                {{reinterpret_cast<const char*>(x.data()), {0, kColumns, 1}}}};
  std::vector<Sum> partials(stack * kColumns);
  float totals[kColumns];
  run_grid(stack * 2, 4 * kHeight * kLanes, [&] {
    column_chains<StoredTerms, PlainSum, Partials, kWidth, kHeight, kLanes>(
        {{}, {partials.data()}, stack}, inputs, {});
  });
  run_grid(ceil_div(kColumns, kColumnThreads / kHeight), kColumnThreads, [&] {
    column_stacks<PlainSum, ScaledTotals<float>, kHeight>(
        {reinterpret_cast<PlainSum::State*>(partials.data()), {totals, 1}, stack, kColumns});
  });
  for (int c = 0; c < kColumns; ++c) {
    const auto of_block = [&](int block) {
      return over_threads(1, kHeight, [&](int y) {
        Sum accumulator[4];
        for (uint32_t r = block * kHeight + y, i = 0; r < rows; r += stack * kHeight, ++i)
          accumulator[i % 4].value += x[r * kColumns + c];
        for (int a = 1; a < 4; ++a) accumulator[0].absorb(accumulator[a]);
        return accumulator[0];
      });
    };
    const Sum all = over_threads(1, kHeight, [&](int y) {
      Sum sum;
      for (int block = y; block < stack; block += kHeight) sum.absorb(of_block(block));
      return sum;
    });
    require(totals[c] == all.value, "a column's sum", rows);
  }
}

// Parts of every size, and those that put the quotient next to a tie.
void check_shares(int count) {
  std::mt19937 bits;
  for (int i = 0; i < count; ++i) {
    const float any = std::exp2(std::uniform_real_distribution<float>(0, 13.3f)(bits));
    const float sum = i % 2 ? any : std::rint(any);
    const float part = bit_cast<float>(uint32_t(bits() % 0x3F800001 >> (i % 3 ? 0 : bits() % 30)));
    const double tie = (double(part / sum) + std::nextafter(part / sum, 1.f)) / 2;
    for (const float x : {part, float(tie * sum)})
      require(Share()(x, sum) == x / sum, "a share", int(sum));
  }
}

int main() {
  using LayerNorm = Order<Moments, 32, 4, 4>;
  check_rows<LayerNorm, 8>(), check_rows<LayerNorm, 96>(), check_rows<LayerNorm, 132>();
  check_rows<LayerNorm, 768>(), check_rows<LayerNorm, 1028, 1>(),
      check_rows<LayerNorm, kLongestRow>();
  check_rows<Order<ScaledSum, 32, 4, 4>, 516>();
  check_rows<Order<Sum, 32>, 49, 1>(), check_rows<Order<Sum, 32>, 512>();
  check_rows<Order<Sum, 32, 32>, 2049, 1>();
  check_rows<Order<Sum, 16, 1, 1, 4>, 31, 1>(), check_rows<Order<Sum, 32, 1, 8, 8>, 1000>();
  check_rows<Order<Sum, 256, 1, 4, 4>, 1024>(), check_rows<Order<Sum, 32, 16, 4, 4>, 8192>();
  check_rows<LayerNorm, 64, 4, 0>(), check_rows<LayerNorm, 5000, 4, 0>();
  check_norm_gradients<36>(1301, Chains::of(1301, 36, 16));
  check_norm_gradients<516>(75, {/*count=*/2, /*tile_bits=*/5, /*tiles=*/3});
  check_column_sums(1003, 6);
  check_shares(1'000'000), check_softmax_statistics(20'001), check_group_moments(50'003);
  printf("%d %d\n", compared, order_mattered);
}
