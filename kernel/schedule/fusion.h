// The scheduler. It turns the results that are wanted into fusion groups, one for each kernel, by
// inlining the steps that make those results. It launches nothing. It runs at every
// call, on the sizes at hand, and so nothing that depends on a size is kept.
#pragma once

#include "add2/cuda/rowwise.h"
#include "add2/device/pack.h"
#include "code.h"
#include "indexing.h"

namespace add2::fuse {

// An iteration domain: results over one index space. Each goes `to` a memory, and is `of` a step.
struct Domain {
  struct Store {
    Access to, of;
  };

  at::DimVector sizes;
  c10::SmallVector<Store, 2> stores;

  template <class Change>
  Domain with(at::DimVector changed_sizes, const Change& change) const {
    Domain changed{std::move(changed_sizes), stores};
    for (Store& store : changed.stores) change(store.to), change(store.of);
    return changed;
  }

  bool overwrites() const {
    return std::any_of(stores.begin(), stores.end(), [](auto& x) { return !x.to.node->step; });
  }

  // A large kernel writes well in one layout only.
  bool can_join(const Domain& other) const {
    return sizes == other.sizes && (c10::multiply_integers(sizes) <= cuda::tuning::kTiledAbove ||
                                    !stores[0].to.is_transpose_of(other.stores[0].to));
  }

  Domain unflattened(int64_t dim, int64_t inner) const {
    at::DimVector split = sizes;
    split[dim] /= inner;
    split.insert(split.begin() + dim + 1, inner);
    return with(split, [&](Access& access) {
      access.strides.insert(access.strides.begin() + dim, access.strides[dim] * inner);
    });
  }

  Domain widened(int64_t length) const {
    const bool has_room = !sizes.empty() && sizes.back() == 1;
    at::DimVector wide = sizes;
    has_room ? void(wide.back() = length) : wide.push_back(length);
    return with(wide, [&](Access& access) { access.strides.resize(wide.size(), 0); });
  }

  Domain sliced(int64_t dim, int64_t start, int64_t stop) const {
    at::DimVector slice = sizes;
    slice[dim] = stop - start;
    return with(slice, [&](Access& access) {
      access.offset += start * access.strides[dim];
      access.strides[dim] *= slice[dim] > 1;
    });
  }
};

// One kernel's code, with the operands and numbers of one launch.
class FusionGroup {
 public:
  explicit FusionGroup(const Domain& domain) : sizes(domain.sizes) {
    is_widened_ = std::any_of(domain.stores.begin(), domain.stores.end(),
                              [&](auto& x) { return repeated_dims(x.to); });
    code.reserve(32), origins.reserve(32);
    c10::SmallVector<int, 4> values;
    for (const Domain::Store& store : domain.stores) {
      values.push_back(value(store.of));
      if (obstacle) return;
    }
    for (size_t i = 0; i < values.size(); ++i) {
      outputs.push_back(domain.stores[i].to);
      emit(plain(Kind::Store, *engine_dtype(outputs[i].dtype), i, values[i]));
    }
    if (inputs.empty())
      load(outputs[0]);  // A functor needs at least one input. This one is never read.
    if (reduces()) {
      stage_ragged_inputs();
      has_rows() ? lay_out_rows() : void(obstacle = cure_for_rows());
    } else if (gains_from_rows(domain) && has_rows() && row_width() > 1) {
      lay_out_rows();
    } else {
      pair_up(inputs, Kind::Load), pair_up(outputs, Kind::Store);
    }
  }

  bool reduces() const { return reductions_ > 0; }
  bool is_rowwise() const { return code.back().kind == Kind::Rowwise; }

  // The value of an argument of an operator that reduces; -1 if `result` does not depend on it. The
  // operator may have been inlined several times, for slices of its result.
  int place_of(const Invocation& invocation, int argument, int result) const {
    std::vector<bool> is_behind(result + 1);
    for (int place = result; place >= 0; --place) {
      if (place < result && !is_behind[place]) continue;
      const std::tuple wanted(&invocation, argument, place);
      if (std::count(arguments_.begin(), arguments_.end(), wanted)) return place;
      for (const int source : code[place].sources()) is_behind[source] = true;
    }
    return -1;
  }

  int64_t numel() const { return c10::multiply_integers(sizes); }

  static bool is_per_column(const Access& x) {
    return std::all_of(x.strides.begin(), x.strides.end() - 1, std::logical_not<>());
  }

  bool is_too_large() const {
    return inputs.size() + outputs.size() > kMaxOperands || numbers.size() > kMaxNumbers ||
           code.size() > kMaxInstructions || reductions_ > kMaxReductions;
  }

  int64_t bytes() const {
    int64_t all = 0;
    for (const auto* side : {&inputs, &outputs}) {
      for (const Access& access : *side) all += access.over(sizes).bytes();
    }
    return all;
  }

  at::DimVector sizes;
  std::optional<Obstacle> obstacle;  // If there is an obstacle, the other members are unfinished.
  Code code;
  std::vector<const Step*> origins;  // The step that each instruction computes, if any.
  c10::SmallVector<Access, 6> inputs, outputs;
  Numbers numbers;
  std::vector<std::pair<View, View>>
      copies;  // Destinations and sources, to be copied before the launch.

 private:
  using Kind = Instruction::Kind;

  static constexpr size_t kMaxInstructions = 400;
  static constexpr int kMaxReductions = 4;

  static Instruction plain(Kind kind, DType dtype, size_t slot, int input = 0) {
    Instruction instruction{nullptr, kind, dtype};
    instruction.slot = slot, instruction.input[0] = input;
    return instruction;
  }

  int emit(const Instruction& instruction, const Step* origin = nullptr) {
    code.push_back(instruction), origins.push_back(origin);
    return code.size() - 1;
  }

  int load(const Access& access) {
    inputs.push_back(access);
    const bool is_ragged = !sizes.empty() && access.strides.back() > 1;
    if (is_ragged && !ragged_under_) ragged_under_ = inside_;
    return emit(plain(Kind::Load, *engine_dtype(access.dtype), inputs.size() - 1));
  }

  int number(const Number& number) {
    numbers.push_back(number.bits);
    return emit(plain(Kind::Number, number.dtype, numbers.size() - 1));
  }

  int cast(int value, at::ScalarType type, const Step* origin = nullptr) {
    const DType dtype = *engine_dtype(type);
    if (obstacle || (code[value].dtype == dtype && !origin)) return value;
    return emit(plain(Kind::Cast, dtype, 0, value), origin);
  }

  int stop_at(const Obstacle& found) { return obstacle = found, -1; }

  int value(const Access& access) {
    for (const auto& [known, place] : values_) {
      if (known == access) return place;
    }
    const Step* const step = access.node->step.get();
    const bool is_rowwise = step && step->invocation->is_rowwise && !step->is_hidden();
    const int place = is_rowwise ? result_of_rowwise(access, *step)
                      : step     ? inlined(access, *step)
                                 : load(access);
    values_.emplace_back(access, place);
    return place;
  }

  int value(const Access& access, const Step& step, const Operand& operand) {
    const int place = value(access);
    if (step.invocation->is_rowwise && operand.argument >= 0)
      arguments_.emplace_back(step.invocation.get(), operand.argument, place);
    return place;
  }

  // If anything inside an operator must be stored, its outermost result is.
  int result_of_rowwise(const Access& access, const Step& step) {
    Node* const outer = std::exchange(inside_, access.node);
    const int before = reductions_, place = inlined(access, step);
    inside_ = outer;
    if (reductions_ > before) last_rowwise_ = access.node;
    if (obstacle && obstacle->node->step->invocation == step.invocation)
      obstacle->node = access.node;
    return place;
  }

  int reduced(const Access& access, const Step& step, const Indexing& indexing) {
    const int64_t length = step.operands[0].layout.sizes.back();
    const int repeated = repeated_dims(access);
    if (repeated == 0 && !reduces() && !is_widened_)
      return stop_at({Obstacle::Cure::Widen, access.node, 0, length});
    if (repeated != 1 || sizes.back() != length || access.strides.back() != 0)
      return stop_at({Obstacle::Cure::Store, access.node});
    Instruction reduction{std::get<Reduction>(step.formula).order, Kind::Reduce,
                          *engine_dtype(access.dtype)};
    for (const Operand& operand : step.operands) {
      Access along = indexing.through(operand.node.get(), operand.layout);
      along.strides.back() = operand.layout.sizes.back() > 1 ? operand.layout.strides.back() : 0;
      const int place = value(along, step, operand);
      if (obstacle) return -1;
      reduction.input[reduction.inputs++] = place;
    }
    return ++reductions_, emit(reduction, &step);
  }

  // ---- Going row by row

  template <class Predicate>
  bool all_slots(const Predicate& holds) const {
    return std::all_of(inputs.begin(), inputs.end(), holds) &&
           std::all_of(outputs.begin(), outputs.end(), holds);
  }

  // Every operand must have one element for a row, or else the row's elements side by side.
  bool has_rows() const {
    return sizes.size() <= cuda::kUsualRank + 1 && numel() / sizes.back() < INT32_MAX / 2 &&
           all_slots([&](const Access& access) {
             const Layout layout = access.over(sizes);
             return access.strides.back() <= 1 &&
                    layout.end() - layout.begin() < INT32_MAX * layout.itemsize();
           });
  }

  // The pointwise routes would fetch a row's statistics for each pack, and a float among them would
  // halve the packs of 16-bit operands.
  bool gains_from_rows(const Domain& domain) {
    constexpr int64_t kShortest = 64;
    const auto is_statistic = [&](const Access& x) {
      return x.dtype == at::kFloat && x.strides.back() == 0 && !is_per_column(x);
    };
    if (numel() <= cuda::tuning::kCompiledAbove || is_widened_ ||
        !domain.stores[0].of.node->step->stream.device().is_cuda() ||
        std::none_of(inputs.begin(), inputs.end(), is_statistic))
      return false;
    lengthen_rows();
    return sizes.back() >= kShortest;
  }

  // An image's plane becomes one row.
  void lengthen_rows() {
    const auto continues = [&](const Access& x) {
      return x.strides.end()[-2] == x.strides.back() * sizes.back();
    };
    while (sizes.size() > 1 && all_slots(continues)) {
      const int64_t inner = sizes.pop_back_val();
      sizes.back() *= inner;
      for (auto* side : {&inputs, &outputs}) {
        for (Access& x : *side) x.strides.erase(x.strides.end() - 2);
      }
    }
  }

  // Copies a small input whose rows are strided, such as a permuted bias that a batch shares.
  void stage_ragged_inputs() {
    for (Access& input : inputs) {
      Layout from = input.over(sizes);
      if (input.strides.back() <= 1 || 4 * from.bytes() > numel() * from.itemsize()) continue;
      for (size_t d = 0; d < sizes.size(); ++d) from.sizes[d] = from.strides[d] ? sizes[d] : 1;
      const Layout to{from.dtype, from.sizes, at::DimVector(c10::contiguous_strides(from.sizes))};
      const NodePointer copy = std::make_shared<Node>();
      copy->storage = allocate(to.sizes, {}, to.dtype, input.node->storage.device()).storage();
      copies.push_back({{copy, to}, {input.node->shared_from_this(), from}});
      input = Access::of(copy.get(), to);
    }
  }

  Obstacle cure_for_rows() const {
    if (!ragged_under_) return {Obstacle::Cure::Store, last_rowwise_};
    Node* const argument = ragged_under_->step->pending_argument();
    return {Obstacle::Cure::Store, argument ? argument : ragged_under_};
  }

  int row_width() const {
    size_t largest = 2;
    all_slots([&](const Access& x) {
      return largest = std::max(largest, x.strides.back() * c10::elementSize(x.dtype));
    });
    const int width = cuda::kPackBytes / largest;
    const auto is_aligned = [&](const Access& x) {
      return !x.strides.back() || (address_of(x) / c10::elementSize(x.dtype) % width == 0 &&
                                   std::none_of(x.strides.begin(), x.strides.end() - 1,
                                                [&](int64_t step) { return step % width; }));
    };
    return sizes.back() % width == 0 && all_slots(is_aligned) ? width : 1;
  }

  void lay_out_rows() {
    std::vector<bool> is_reduced(code.size());
    int streams = 0;
    for (size_t place = code.size(); place-- > 0;) {
      Instruction& it = code[place];
      if (is_reduced[place] || it.kind == Kind::Reduce) {
        for (const int source : it.sources()) is_reduced[source] = true;
      }
      if (it.kind != Kind::Load && it.kind != Kind::Store) continue;
      const Access& access = (it.kind == Kind::Load ? inputs : outputs)[it.slot];
      const bool is_shared = it.kind == Kind::Load && !is_reduced[place] && is_per_column(access);
      it.extent = access.strides.back() == 0 ? cuda::Extent::PerRow
                  : is_shared                ? cuda::Extent::Shared
                                             : cuda::Extent::Whole;
      streams += it.kind == Kind::Load && !repeated_dims(access);
    }
    const cuda::RowShape shape = cuda::row_shape(sizes.back(), row_width(), streams, reduces());
    memcpy(code[emit(plain(Kind::Rowwise, {}, 0))].input.data(), &shape, sizeof shape);
  }

  // ---- Inlining

  int inlined(const Access& access, const Step& step) {
    // Views can multiply the work without bound.
    if (code.size() > kMaxInstructions) return stop_at({Obstacle::Cure::Store, access.node});
    const auto* concat = std::get_if<Concat>(&step.formula);
    Indexing indexing(access, sizes, concat ? concat->whole : step.result);
    const Concat::Part* part = concat && !indexing.obstacle ? indexing.enter(*concat) : nullptr;
    if (indexing.obstacle) return stop_at(*indexing.obstacle);
    if (std::holds_alternative<Reduction>(step.formula)) return reduced(access, step, indexing);
    if (part && part->operand < 0) return number({0, access.dtype});
    if (part) {
      const Operand& operand = step.operands[part->operand];
      Layout layout = part->layout;
      layout.offset = operand.layout.offset;
      return cast(value(indexing.through(operand.node.get(), layout)), access.dtype, &step);
    }

    const Pointwise& formula = std::get<Pointwise>(step.formula);
    if (formula.is_costly && repeated_dims(access))
      return stop_at({Obstacle::Cure::Store, access.node});
    Instruction applied{formula.functor, Kind::Apply, *engine_dtype(formula.gives),
                        *engine_dtype(formula.common)};
    for (const Input& input : formula.inputs) {
      const int* const index = std::get_if<int>(&input.source);
      const Operand* const operand = index ? &step.operands[*index] : nullptr;
      const int place =
          operand ? value(indexing.through(operand->node.get(), operand->layout), step, *operand)
                  : number(std::get<Number>(input.source));
      if (obstacle) return -1;
      applied.uncast |= input.is_uncast << applied.inputs;
      applied.input[applied.inputs++] = place;
    }
    if (!formula.functor) return cast(applied.input[0], access.dtype, &step);
    for (const Number& member : formula.members)
      applied.input[applied.inputs + applied.members++] = number(member);
    const Invocation& call = *step.invocation;
    applied.is_checksummed =
        call.is_rowwise && !step.is_hidden() && (call.is_as_in_float || access.dtype == at::kFloat);
    return cast(emit(applied, &step), access.dtype);
  }

  int repeated_dims(const Access& access) const {
    int count = 0;
    for (size_t d = 0; d < sizes.size(); ++d) count += sizes[d] > 1 && access.strides[d] == 0;
    return count;
  }

  // A new result counts as aligned to everything.
  static uintptr_t address_of(const Access& access) {
    return (access.node->step ? 0 : uintptr_t(access.node->storage.data())) +
           access.offset * c10::elementSize(access.dtype);
  }

  static bool can_be_paired(const Access& even) {
    const auto size = c10::elementSize(even.dtype);
    return size <= 4 && address_of(even) % (2 * size) == 0 &&
           std::count(even.strides.begin(), even.strides.end(), 2) &&
           std::none_of(even.strides.begin(), even.strides.end(), [](auto x) { return x % 2; });
  }

  // Makes a memory's even and odd elements one operand of twice the size, with no gaps.
  void pair_up(c10::SmallVector<Access, 6>& slots, Kind kind) {
    for (size_t even = 0; even < slots.size(); ++even) {
      if (!can_be_paired(slots[even])) continue;
      Access next = slots[even];
      ++next.offset;
      const size_t odd = std::find(slots.begin(), slots.end(), next) - slots.begin();
      const auto is_pair = [&](const Instruction& it) {
        return it.kind == kind && it.half >= 0 && (it.slot == even || it.slot == odd);
      };
      if (odd == slots.size() || std::any_of(code.begin(), code.end(), is_pair)) continue;
      for (Instruction& it : code) {
        if (it.kind != kind) continue;
        if (it.slot == even || it.slot == odd) it.half = it.slot == odd, it.slot = even;
        it.slot -= it.slot > odd;
      }
      Access& both = slots[even];
      both.dtype = torch_dtype(pair_of(*engine_dtype(both.dtype))), both.offset /= 2;
      for (int64_t& stride : both.strides) stride /= 2;
      slots.erase(slots.begin() + odd);
      even -= odd < even;
    }
  }

  c10::SmallVector<std::pair<Access, int>, 24> values_;
  c10::SmallVector<std::tuple<const Invocation*, int, int>, 8> arguments_;
  int reductions_ = 0;
  bool is_widened_;
  // Results of operators that reduce: the one being inlined, the last, and the first to load an
  // input whose rows are not in one piece.
  Node *inside_ = nullptr, *last_rowwise_ = nullptr, *ragged_under_ = nullptr;
};

// Ends a plan whose dimensions have been added, the last first.
inline void finish(Plan& plan, bool is_rowwise) {
  if (!is_rowwise) return plan.simplify();
  std::sort(plan.dim + 1, plan.dim + plan.rank,
            [](const Dim& a, const Dim& b) { return a.stride[0] < b.stride[0]; });
  for (int d = 0; d < plan.rank; ++d) plan.numel *= plan.dim[d].size;
}

// Among the steps of a domain's first result that `counts` accepts; null if there are none.
template <class Predicate>
Node* middle_step(const Domain& domain, const Predicate& counts) {
  Nodes steps = steps_behind(domain.stores[0].of.node->shared_from_this());
  steps.erase(
      std::remove_if(steps.begin(), steps.end(), [&](auto& x) { return !counts(*x->step); }),
      steps.end());
  return steps.empty() ? nullptr : steps[(steps.size() - 1) / 2].get();
}

// The kernels of some results, or else a node that must be computed before them.
struct FusionGroups {
  std::vector<FusionGroup> all;
  Node* needed = nullptr;

  // A `cat` is cut between its parts, and equal domains share a kernel.
  explicit FusionGroups(std::vector<Domain> pending) {
    constexpr size_t kMaxKernels = 32;
    const auto add = [&](Domain domain) {
      for (Domain& other : pending) {
        if (other.can_join(domain)) return other.stores.append(domain.stores);
      }
      pending.push_back(std::move(domain));
    };
    all.reserve(2);
    for (Domain& domain : std::exchange(pending, {})) add(std::move(domain));
    // Results with one element for each row come first, and then join the rows' own domain. Of
    // equals, a write comes after those that read what it replaces.
    const auto turn = [](const Domain& x) {
      return std::pair(c10::multiply_integers(x.sizes), x.overwrites());
    };
    std::stable_sort(pending.begin(), pending.end(),
                     [&](const Domain& a, const Domain& b) { return turn(a) < turn(b); });
    while (!pending.empty() && !needed) {
      const Domain domain = std::move(pending.front());
      pending.erase(pending.begin());
      const FusionGroup& group = all.emplace_back(domain);
      if (!group.obstacle && !group.is_too_large()) continue;
      const std::optional<Obstacle> obstacle = group.obstacle;
      all.pop_back();

      if (!obstacle && domain.stores.size() > 1) {
        const auto middle = domain.stores.begin() + domain.stores.size() / 2;
        pending.push_back({domain.sizes, {domain.stores.begin(), middle}});
        pending.push_back({domain.sizes, {middle, domain.stores.end()}});
      } else if (!obstacle) {
        needed = middle_step(domain, [](const Step& x) { return !x.is_hidden(); });
      } else if (obstacle->cure == Obstacle::Cure::Store) {
        needed = obstacle->node;
      } else if (all.size() + pending.size() > kMaxKernels) {
        // Storing each `cat` that a long sum has would keep them all alive at once.
        const auto is_inner = [](const Step& x) { return !x.is_hidden() && x.pending_argument(); };
        Node* const middle = middle_step(domain, is_inner);
        needed = middle && middle != domain.stores[0].of.node ? middle : obstacle->node;
      } else if (obstacle->cure == Obstacle::Cure::Widen) {
        add(domain.widened(obstacle->size));
      } else if (obstacle->cure == Obstacle::Cure::Unflatten) {
        add(domain.unflattened(obstacle->dim, obstacle->size));
      } else {
        add(domain.sliced(obstacle->dim, 0, obstacle->size));
        add(domain.sliced(obstacle->dim, obstacle->size, domain.sizes[obstacle->dim]));
      }
    }
  }
};

}  // namespace add2::fuse
