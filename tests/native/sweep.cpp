// Runs random plans through the CPU back end and, thread by thread, through every GPU route, and
// compares each with an element-by-element reference. Meant to be built with sanitizers: every
// operand has an allocation of its own that ends with its last element.
//
// Usage: sweep SEED CASES. Prints how often each route was taken.
#include <cstdio>

#include "add2/cpu/launch.h"
#include "add2/functors/add.h"
#include "emulator.h"
#include "random_plan.h"

using namespace add2;

// Stands for the operators with many operands, of which some have types of their own.
struct Fanout : Functor<3, 2> {
  template <class T>
  static constexpr bool kSupports = kind_of<T> == Kind::Floating && !std::is_same_v<T, Half>;
  static constexpr bool kIsHeavy = true;

  template <class T>
  ADD2_FN Tuple<T, bool> operator()(T a, T b, bool c) const {
    return {c ? a - b : b, a < b};
  }
};

// Routes depend on the size of an element alone, so one typed signature of each size is enough.
struct SweptAdd : Add {
  template <class T>
  static constexpr bool kSupports = std::is_same_v<T, int8_t> || std::is_same_v<T, BFloat16> ||
                                    std::is_same_v<T, float> || std::is_same_v<T, Complex<double>>;
};

namespace add2::cuda {

template <>
struct BuiltFor<SweptAdd>
    : Ahead<Uniform<kLayoutRoutes | routes(Route::Gapped, Route::Batched), int8_t, BFloat16,
                    Complex<double>>,
            Uniform<with_numbers(kTypedRoutes), float>, Untyped<int8_t, float, Complex<double>>,
            Mixed<kLayoutRoutes | routes(Route::Batched), float, float, BFloat16, float>,
            Mixed<routes(Route::Batched), float, BFloat16, BFloat16, float>> {};

template <>
struct BuiltFor<Fanout> : Ahead<Uniform<kLayoutRoutes, BFloat16>,
                                Uniform<routes(Route::Offset), double>, Untyped<float, double>> {};

}  // namespace add2::cuda

template <class Op, class Common>
void reference_element(const Plan& plan, const Op& op, const int64_t* offset) {
  using Sig = Typed<Op, Common>;
  const auto results = Sig::evaluate(op, [&](auto k) {
    const Operand& input = plan.operand[k];
    using Value = typename Sig::template Value<k.value>;
    if (input.is_constant()) return input.constant.as<Value>();
    Value value{};
    visit(input.dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      value = Sig::template from_stored<k.value>(reinterpret_cast<T*>(input.data)[offset[k]]);
    });
    return value;
  });
  static_for<0, Op::kOutputs>([&](auto k) {
    visit(plan.operand[k].dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      reinterpret_cast<T*>(plan.operand[k].data)[offset[k]] =
          Sig::template to_stored<k.value, T>(output<k.value>(results));
    });
  });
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

void in_two_halves(int64_t count, int64_t, cpu::Context::Task task, void* state) {
  task(count / 2, count, state);
  task(0, count / 2, state);
}

template <class Op>
bool agrees(const Op& op, DType common, Random& random) {
  uint32_t masks = 0;
  static_for<0, Op::kOperands>([&](auto k) {
    masks |= std::is_same_v<typename Typed<Op, float>::template Own<k.value>, Bool> << k;
  });
  RandomPlan sample(common, Op::kOutputs, Op::kOperands, masks, random);
  const auto expected = sample.outcome([&] { reference(sample.plan, op); });
  Plan plan = sample.plan;
  plan.simplify();

  const bool has_avx2 = __builtin_cpu_supports("avx2");
  const auto isa = cpu::Isa(random.below(1 + has_avx2 + !!__builtin_cpu_supports("avx512vl")));
  const int64_t cached_bytes = random.chance(2) ? 0 : cpu::tuning::kCachedBytes;
  const cuda::Limits limits{random.chance(8) ? 1 + plan.numel / 3 : cuda::Limits().max_index,
                            /*magnification=*/1 << 23, /*skewed_fill=*/0.02};
  const bool on_cpu = expected == sample.outcome([&] {
    cpu::launch(plan, op, {isa, in_two_halves, cached_bytes});
  });
  const bool on_gpu = expected == sample.outcome([&] { emulate(plan, op, limits); });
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
  const DType common = std::max(dtype_of<Target>, dtype_of<Other>);
  const auto plan_of = [&](void* target, void* other, int64_t numel) {
    Plan plan(common);
    plan.add_output(target, dtype_of<Target>);
    plan.add_input(target, dtype_of<Target>);
    plan.add_input(other, dtype_of<Other>);
    plan.make_dense(numel);
    return plan;
  };
  Batch batch;
  std::vector<std::vector<Target>> actual, expected;
  std::vector<std::vector<Other>> others;
  for (int left = random.pick({3, 3, 3, 200}); left > 0; --left) {
    const int64_t numel = 1 + random.below(left > 3 ? 40 : 20'000);
    const int64_t skip = random.below(9), other_skip = random.pick({skip, random.below(9)});
    actual.push_back(numbers(Tag<Target>{}, skip + numel));
    expected.push_back(actual.back());
    others.push_back(numbers(Tag<Other>{}, other_skip + numel));
    char* other = reinterpret_cast<char*>(&others.back()[other_skip]);
    char* target = reinterpret_cast<char*>(&actual.back()[skip]);
    batch.data.insert(batch.data.end(), {target, target, other});
    batch.numel.push_back(numel);
    reference(plan_of(&expected.back()[skip], other, numel), add);
  }
  Plan all = plan_of(batch.data[0], batch.data[2], 1);
  all.batch = &batch;
  emulate(all, add, {/*max_index=*/32768});
  bool same = true;
  for (size_t i = 0; i < actual.size(); ++i) {
    same &= !memcmp(actual[i].data(), expected[i].data(), actual[i].size() * sizeof(Target));
  }
  if (!same) printf("mismatch in the batched route\n");
  return same;
}

// An untyped kernel cannot store a float as an integer, and must say so.
bool refuses_what_it_cannot_store() {
  float in = 1;
  int32_t out = 0;
  Plan plan = Plan::dense(DType::Float32, 1, &out, &in, &in);
  plan.operand[0].dtype = DType::Int32;
  try {
    emulate(plan, SweptAdd{{{}, Scalar(1)}}, {});
  } catch (const NoKernel&) {
    return true;
  }
  return false;
}

int main(int, char** argv) {
  if (!refuses_what_it_cannot_store()) return 1;
  Random random(atoi(argv[1]));
  for (int left = atoi(argv[2]); left > 0; --left) {
    const DType common = random.pick(
        {DType::Int8, DType::BFloat16, DType::BFloat16, DType::Float32, DType::Complex128});
    const SweptAdd add{{{}, Scalar(random.pick({1, -3}))}};
    const bool fans_out = common == DType::BFloat16 && random.chance(2);
    if (!(fans_out ? agrees(Fanout{}, random.pick({common, DType::Float64}), random)
                   : agrees(add, common, random)))
      return 1;
    if (left % 20 == 0 &&
        !(batch_agrees<int8_t, int8_t>(add, random) && batch_agrees<float, BFloat16>(add, random) &&
          batch_agrees<BFloat16, float>(add, random)))
      return 1;
  }
  for (const auto& [route, count] : taken) printf("%s %d\n", route.c_str(), count);
}
