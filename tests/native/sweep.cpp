// Runs random plans through the CPU back end and, thread by thread, through every GPU route, and
// compares each with an element-by-element reference. Meant to be built with sanitizers: every
// operand has an allocation of its own that ends with its last element.
//
// Usage: sweep SEED CASES. Prints how often each route was taken.
#include <cstdio>
#include <map>
#include <string>

#include "add2/cpu/launch.h"
#include "add2/cuda/batched.h"
#include "add2/functors/add.h"
#include "random_plan.h"

using namespace add2;

// Stands for the operators with more than two inputs or more than one output.
struct Fanout : Functor<3, 2> {
  template <class T>
  static constexpr bool kSupports = std::is_same_v<Compute<T>, float> && !std::is_same_v<T, Half>;

  template <class T>
  ADD2_FN Array<T, 2> operator()(T a, T b, T c) const {
    return {a - b, c - a};
  }
};

// Routes depend on the size of an element alone, so one typed signature of each size is enough.
struct SweptAdd : Add {
  template <class T>
  static constexpr bool kSupports = std::is_same_v<T, int8_t> || std::is_same_v<T, BFloat16> ||
                                    std::is_same_v<T, float> || std::is_same_v<T, Complex<double>>;
};

template <>
struct cuda::MixedSignatures<SweptAdd> {
  using type = std::tuple<Signature<float, float, BFloat16, float>>;
};

std::map<std::string, int> taken;

template <class Route>
void emulate(const Route& route) {
  for (uint32_t block = 0; block < route.blocks; ++block) {
    if constexpr (Route::kUsesSharedMemory) {
      std::vector<char> shared(route.shared_bytes);
      std::vector<typename Route::State> state(Route::kThreads);
      for (int t = 0; t < Route::kThreads; ++t) route.load(block, t, shared.data(), state[t]);
      for (int t = 0; t < Route::kThreads; ++t) route.store(shared.data(), state[t]);
    } else {
      for (int t = 0; t < Route::kThreads; ++t) route.run(block, t);
    }
  }
}

struct Emulator {
  template <class Op, class Sig>
  void operator()(const cuda::Narrow<Op, Sig>& route) const {
    ++taken[route.operand[0].interleaved ? "narrow_interleaved" : "narrow_planar"], emulate(route);
  }
  template <class Op, class Sig>
  void operator()(const cuda::Batched<Op, Sig>& route) const {
    ++taken["batched"], emulate(route);
  }
  template <class Op, class Sig>
  void operator()(const cuda::Flat<Op, Sig>& route) const {
    ++taken["flat"], emulate(route);
  }
  template <class Op, class Sig>
  void operator()(const cuda::Offset<Op, Sig>& route) const {
    ++taken["offset"], emulate(route);
  }
  template <class Op, class Sig>
  void operator()(const cuda::Strided<Op, Sig>& route) const {
    const char* names[] = {"aligned", "shifted", "splat", "gather", "constant"};
    ++taken[std::string("strided_") + names[int(route.operand[Op::kOutputs].access)]];
    emulate(route);
  }
  template <class Op, class Sig, int Width>
  void operator()(const cuda::Tiled<Op, Sig, Width>& route) const {
    ++taken[Width > 1 ? "tiled_packs" : "tiled_elements"], emulate(route);
  }
  template <class Op, class Sig>
  void operator()(const cuda::Scattered<Op, Sig>& route) const {
    ++taken[route.kTyped ? "scattered" : "scattered_any_dtypes"], emulate(route);
  }
};

template <class Op, class Common>
void reference_element(const Plan& plan, const Op& op, const int64_t* offset) {
  Array<Compute<Common>, Op::kInputs> arguments;
  for (int k = Op::kOutputs; k < Op::kOperands; ++k) {
    const Operand& input = plan.operand[k];
    auto& argument = arguments[k - Op::kOutputs];
    visit(input.dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      if (input.is_constant()) {
        argument = input.constant.as<Compute<Common>>();
      } else if constexpr (can_cast<T, Common>) {
        argument = cast<Compute<Common>>(cast<Common>(reinterpret_cast<T*>(input.data)[offset[k]]));
      }
    });
  }
  const auto results = evaluate(op, arguments);
  for (int k = 0; k < Op::kOutputs; ++k) {
    visit(plan.operand[k].dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      if constexpr (can_cast<Common, T>) {
        reinterpret_cast<T*>(plan.operand[k].data)[offset[k]] = cast<T>(cast<Common>(results[k]));
      }
    });
  }
}

// `plan` is not simplified, so this shares no index arithmetic with the engine.
template <class Op>
void reference(const Plan& plan, const Op& op) {
  int64_t numel = 1;
  for (int d = 0; d < plan.rank; ++d) numel *= plan.dim[d].size;
  visit(plan.dtype, [&](auto tag) {
    using Common = typename decltype(tag)::type;
    if constexpr (Op::template kSupports<Common>) {
      for (int64_t i = 0; i < numel; ++i) {
        int64_t offset[Op::kOperands] = {}, rest = i;
        for (int d = 0; d < plan.rank; rest /= plan.dim[d++].size) {
          for (int k = 0; k < Op::kOperands; ++k) {
            offset[k] += rest % plan.dim[d].size * plan.dim[d].stride[k];
          }
        }
        reference_element<Op, Common>(plan, op, offset);
      }
    }
  });
}

void in_two_halves(int64_t count, int64_t, cpu::Context::Task task, const void* state) {
  task(state, count / 2, count);
  task(state, 0, count / 2);
}

template <class Op>
bool agrees(const Op& op, DType common, Random& random) {
  RandomPlan sample(common, Op::kOutputs, Op::kOperands, random);
  const auto expected = sample.outcome([&] { reference(sample.plan, op); });
  Plan plan = sample.plan;
  plan.simplify();

  const bool has_avx2 = __builtin_cpu_supports("avx2");
  const auto isa = cpu::Isa(random.below(1 + has_avx2 + !!__builtin_cpu_supports("avx512vl")));
  const int64_t cached_bytes = random.chance(2) ? 0 : cpu::tuning::kCachedBytes;
  const cuda::Limits limits{random.chance(8) ? 1 + plan.numel / 3 : cuda::kMaxIndex,
                            /*magnification=*/1 << 23};
  if (cuda::suits_patches(plan) && plan.operand[0].dtype != common && common != DType::Float32) {
    ++taken["patches"];
  }
  const bool on_cpu = expected == sample.outcome([&] {
    cpu::launch(plan, op, {isa, in_two_halves, cached_bytes});
  });
  const bool on_gpu =
      expected == sample.outcome([&] { cuda::route(plan, op, Emulator{}, limits); });
  if (!on_cpu || !on_gpu) {
    printf("mismatch in the %s\n", on_cpu ? "GPU routes" : "CPU back end");
    sample.print();
  }
  return on_cpu && on_gpu;
}

// Dense pairs of any length and offset, each cut into pieces, against one plan for each pair.
template <class Target, class Other>
bool batch_agrees(const SweptAdd& add, Random& random) {
  const auto numbers = [&](auto tag, int64_t count) {
    std::vector<typename decltype(tag)::type> values(count);
    for (auto& value : values) value = cast<typename decltype(tag)::type>(random.below(100));
    return values;
  };
  cuda::Batch batch{dtype_of<Target>, dtype_of<Other>, {}};
  std::vector<std::vector<Target>> actual, expected;
  std::vector<std::vector<Other>> others;
  for (int left = random.pick({3, 3, 3, 200}); left > 0; --left) {
    const int64_t numel = 1 + random.below(left > 3 ? 40 : 20'000);
    const int64_t skip = random.below(9), other_skip = random.pick({skip, random.below(9)});
    actual.push_back(numbers(Tag<Target>{}, skip + numel));
    expected.push_back(actual.back());
    others.push_back(numbers(Tag<Other>{}, other_skip + numel));
    char* other = reinterpret_cast<char*>(&others.back()[other_skip]);
    batch.pairs.push_back({reinterpret_cast<char*>(&actual.back()[skip]), other, numel});

    Plan plan(std::max(batch.target, batch.other));
    plan.add_output(&expected.back()[skip], batch.target);
    plan.add_input(&expected.back()[skip], batch.target);
    plan.add_input(other, batch.other);
    plan.add_dim(numel, [](int) { return 1; });
    reference(plan, add);
  }
  bool same = cuda::route_batch(batch, add, Emulator{}, /*max_elements=*/16384);
  for (size_t i = 0; i < actual.size(); ++i) {
    same &= !memcmp(actual[i].data(), expected[i].data(), actual[i].size() * sizeof(Target));
  }
  if (!same) printf("mismatch in the batched route\n");
  return same;
}

int main(int, char** argv) {
  Random random(atoi(argv[1]));
  for (int left = atoi(argv[2]); left > 0; --left) {
    const DType common = random.pick(
        {DType::Int8, DType::BFloat16, DType::BFloat16, DType::Float32, DType::Complex128});
    const SweptAdd add{{{}, Scalar(random.pick({1, -3}))}};
    const bool fans_out = common == DType::BFloat16 && random.chance(2);
    if (!(fans_out ? agrees(Fanout{}, common, random) : agrees(add, common, random))) return 1;
    if (left % 20 == 0 &&
        !(batch_agrees<int8_t, int8_t>(add, random) && batch_agrees<float, BFloat16>(add, random) &&
          batch_agrees<BFloat16, float>(add, random)))
      return 1;
  }
  for (const auto& [route, count] : taken) printf("%s %d\n", route.c_str(), count);
}
