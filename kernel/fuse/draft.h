// Turns results that are wanted into kernels, by inlining whatever makes them. It runs at every
// call, on the sizes at hand, and so nothing that depends on a size is kept.
#pragma once

#include "code.h"
#include "walk.h"

namespace add2::fuse {

// Some results, over one index space. Each goes `to` a memory, and is `of` a step.
struct Piece {
  struct Store {
    Access to, of;
  };

  at::DimVector sizes;
  c10::SmallVector<Store, 2> stores;

  template <class Change>
  Piece with(at::DimVector changed_sizes, const Change& change) const {
    Piece changed{std::move(changed_sizes), stores};
    for (Store& store : changed.stores) change(store.to), change(store.of);
    return changed;
  }

  Piece unflattened(int64_t dim, int64_t inner) const {
    at::DimVector split = sizes;
    split[dim] /= inner;
    split.insert(split.begin() + dim + 1, inner);
    return with(split, [&](Access& access) {
      access.strides.insert(access.strides.begin() + dim, access.strides[dim] * inner);
    });
  }

  Piece sliced(int64_t dim, int64_t start, int64_t stop) const {
    at::DimVector slice = sizes;
    slice[dim] = stop - start;
    return with(slice, [&](Access& access) {
      access.offset += start * access.strides[dim];
      access.strides[dim] *= slice[dim] > 1;
    });
  }
};

// One kernel's code, with the operands and numbers of one launch.
class Draft {
 public:
  explicit Draft(const Piece& piece) : sizes(piece.sizes) {
    code.reserve(32), origins.reserve(32);
    c10::SmallVector<int, 4> values;
    for (const Piece::Store& store : piece.stores) {
      values.push_back(value(store.of));
      if (obstacle) return;
    }
    for (size_t i = 0; i < values.size(); ++i) {
      outputs.push_back(piece.stores[i].to);
      emit(plain(Kind::Store, *engine_dtype(outputs[i].dtype), i, values[i]));
    }
    if (inputs.empty()) load(outputs[0]);  // A functor has at least one. It is never read.
    pair_up(inputs, Kind::Load), pair_up(outputs, Kind::Store);
  }

  bool is_too_large() const {
    return inputs.size() + outputs.size() > kMaxOperands || numbers.size() > kMaxNumbers ||
           code.size() > kMaxInstructions;
  }

  int64_t bytes() const {
    int64_t all = 0;
    for (const auto* side : {&inputs, &outputs}) {
      for (const Access& access : *side) all += access.over(sizes).bytes();
    }
    return all;
  }

  at::DimVector sizes;
  std::optional<Obstacle> obstacle;  // If there is one, the rest is unfinished.
  Code code;
  std::vector<const Step*> origins;  // Of each instruction, if it is a step's own.
  c10::SmallVector<Access, 6> inputs, outputs;
  c10::SmallVector<uint64_t, 16> numbers;

 private:
  using Kind = Instruction::Kind;

  static constexpr size_t kMaxInstructions = 400;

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
    const int place = access.node->step ? inlined(access, *access.node->step) : load(access);
    values_.emplace_back(access, place);
    return place;
  }

  int inlined(const Access& access, const Step& step) {
    // Views can multiply the work without bound.
    if (code.size() > kMaxInstructions) return stop_at({Obstacle::Cure::Store, access.node});
    const auto* join = std::get_if<Join>(&step.formula);
    Walk walk(access, sizes, join ? join->whole : step.result);
    const Join::Part* part = join && !walk.obstacle ? walk.enter(*join) : nullptr;
    if (walk.obstacle) return stop_at(*walk.obstacle);
    if (part && part->operand < 0) return number({0, access.dtype});
    if (part) {
      const Operand& operand = step.operands[part->operand];
      Layout layout = part->layout;
      layout.offset = operand.layout.offset;
      return cast(value(walk.through(operand.node.get(), layout)), access.dtype, &step);
    }

    const Pointwise& formula = std::get<Pointwise>(step.formula);
    if (formula.is_costly && repeats(access)) return stop_at({Obstacle::Cure::Store, access.node});
    Instruction applied{formula.functor, Kind::Apply, *engine_dtype(formula.gives),
                        *engine_dtype(formula.common)};
    for (const Input& input : formula.inputs) {
      const int* const index = std::get_if<int>(&input.source);
      const Operand* const operand = index ? &step.operands[*index] : nullptr;
      const int place = operand ? value(walk.through(operand->node.get(), operand->layout))
                                : number(std::get<Number>(input.source));
      if (obstacle) return -1;
      applied.uncast |= input.is_uncast << applied.inputs;
      applied.input[applied.inputs++] = place;
    }
    if (!formula.functor) return cast(applied.input[0], access.dtype, &step);
    for (const Number& member : formula.members)
      applied.input[applied.inputs + applied.members++] = number(member);
    return cast(emit(applied, &step), access.dtype);
  }

  bool repeats(const Access& access) const {
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (sizes[d] > 1 && access.strides[d] == 0) return true;
    }
    return false;
  }

  static bool can_be_paired(const Access& even) {
    const auto size = c10::elementSize(even.dtype);
    const auto address = even.node->step ? 0 : uintptr_t(even.node->storage.data());
    return size <= 4 && (address + even.offset * size) % (2 * size) == 0 &&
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
};

// The kernels of some results, or else a node that must be computed before them.
struct Drafts {
  std::vector<Draft> all;
  Node* needed = nullptr;

  // A `cat` is cut at its joints, and equal pieces share a kernel.
  explicit Drafts(std::vector<Piece> pending) {
    constexpr size_t kMaxKernels = 32;
    const auto add = [&](Piece piece) {
      for (Piece& other : pending) {
        if (other.sizes == piece.sizes) return other.stores.append(piece.stores);
      }
      pending.push_back(std::move(piece));
    };
    all.reserve(2);
    for (Piece& piece : std::exchange(pending, {})) add(std::move(piece));
    while (!pending.empty() && !needed) {
      const Piece piece = std::move(pending.front());
      pending.erase(pending.begin());
      const Draft& draft = all.emplace_back(piece);
      if (!draft.obstacle && !draft.is_too_large()) continue;
      const std::optional<Obstacle> obstacle = draft.obstacle;
      all.pop_back();

      if (!obstacle && piece.stores.size() > 1) {
        const auto middle = piece.stores.begin() + piece.stores.size() / 2;
        pending.push_back({piece.sizes, {piece.stores.begin(), middle}});
        pending.push_back({piece.sizes, {middle, piece.stores.end()}});
      } else if (!obstacle) {
        const Nodes steps = steps_behind(piece.stores[0].of.node->shared_from_this());
        needed = steps[(steps.size() - 1) / 2].get();
      } else if (obstacle->cure == Obstacle::Cure::Store || all.size() + pending.size() > kMaxKernels) {
        needed = obstacle->node;
      } else if (obstacle->cure == Obstacle::Cure::Unflatten) {
        add(piece.unflattened(obstacle->dim, obstacle->size));
      } else {
        add(piece.sliced(obstacle->dim, 0, obstacle->size));
        add(piece.sliced(obstacle->dim, obstacle->size, piece.sizes[obstacle->dim]));
      }
    }
  }
};

}  // namespace add2::fuse
