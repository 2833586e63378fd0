#include "group.h"

namespace add2::fuse {
namespace {

// Each of its functions returns the place of a value in the code, or -1 after an obstacle.
class Inliner {
  using Kind = Instruction::Kind;

 public:
  Inliner(FusionGroup& group, FusionGroup::Style style) : group_(group), style_(style) {}

  void run(const Domain& domain) {
    c10::SmallVector<int, 4> results;
    for (const Domain::Store& store : domain.stores) {
      results.push_back(value(store.of));
      if (group_.obstacle) return;
    }
    const Kind kind = style_ == FusionGroup::Style::Terms ? Kind::Term : Kind::Store;
    for (size_t i = 0; i < results.size(); ++i) {
      group_.outputs.push_back(domain.stores[i].to);
      group_.emit(plain(kind, *engine_dtype(group_.outputs[i].dtype), i, results[i]));
    }
    // A functor needs at least one input. This one is never read.
    if (group_.inputs.empty() && kind == Kind::Store) load(group_.outputs[0]);
    if (!group_.rowless) group_.rowless = last_needing_rows_;
  }

 private:
  static Instruction plain(Kind kind, DType dtype, size_t slot, int input = 0) {
    Instruction instruction{nullptr, kind, dtype};
    instruction.slot = slot, instruction.input[0] = input;
    return instruction;
  }

  int apply(Kind kind, DType dtype, std::initializer_list<int> inputs) {
    Instruction instruction{nullptr, kind, dtype};
    for (const int input : inputs) instruction.input[instruction.inputs++] = input;
    return group_.emit(instruction);
  }

  int stop_at(const Obstacle& found) { return group_.obstacle = found, -1; }
  int store_first(const Access& access) { return stop_at({Obstacle::Cure::Store, access.node}); }

  int number(DType dtype, const Binding& binding) {
    group_.numbers.push_back(binding);
    return group_.emit(plain(Kind::Number, dtype, group_.numbers.size() - 1));
  }

  int number(const Number& given) { return number(given.dtype, {given.bits, &given}); }
  int constant(int64_t value) { return number(DType::Int64, {uint64_t(value)}); }

  int cast(int value, at::ScalarType type, const Step* origin = nullptr) {
    const DType dtype = *engine_dtype(type);
    if (group_.obstacle || (group_.code[value].dtype == dtype && !origin)) return value;
    return group_.emit(plain(Kind::Cast, dtype, 0, value), origin);
  }

  int load(const Access& access) {
    group_.inputs.push_back(access);
    group_.has_iota |= !access.node;
    const bool has_gaps = access.node && !access.strides.empty() && access.strides.back() > 1;
    if (has_gaps && inside_ && !group_.rowless) {
      Node* const argument = broadcast_ ? broadcast_ : inside_->step->pending_argument();
      group_.rowless = argument ? argument : inside_;
    }
    return group_.emit(plain(Kind::Load, *engine_dtype(access.dtype), group_.inputs.size() - 1));
  }

  int load_indirectly(const Access& access) {
    const int64_t size = c10::elementSize(access.dtype);
    if (access.node->storage.nbytes() / size >= INT32_MAX)
      return stop_at({Obstacle::Cure::Store, gather_});
    return apply(Kind::Gather, *engine_dtype(access.dtype),
                 {value({nullptr, at::kInt, 0, access.strides}), access.indirect.index,
                  number(DType::Int64, {uint64_t(access.offset * size), nullptr, access.node}),
                  constant(access.indirect.stride)});
  }

  int value(const Access& access) {
    for (const auto& [known, place] : values_) {
      if (known == access) return place;
    }
    const Step* const step = access.node ? access.node->step.get() : nullptr;
    const int place = step                   ? result(access, *step)
                      : access.is_indirect() ? load_indirectly(access)
                                             : load(access);
    values_.emplace_back(access, place);
    return place;
  }

  int value(const Access& access, const Step& step, const Operand& operand) {
    const int place = value(access);
    if (step.invocation->is_rowwise() && operand.argument >= 0)
      group_.rowwise_arguments.emplace_back(step.invocation.get(), operand.argument, place);
    return place;
  }

  // Whether a kernel's rows would each use one element of a rowwise operator's rows, as for
  // `softmax(x)[:, 0]`. The self-check could not get such a value from torch.
  bool repeats_a_column(const Access& access, const Step& step) const {
    const auto is_reduced = [&](const Operand& x) {
      return x.layout.numel() > step.result.numel();
    };
    return !group_.sizes.empty() && group_.sizes.back() > 1 && access.strides.back() == 0 &&
           std::none_of(step.operands.begin(), step.operands.end(), is_reduced);
  }

  int result(const Access& access, const Step& step) {
    if (step.is_hidden()) return inlined(access, step);
    if (!step.invocation->is_rowwise()) {
      const bool is_first = inside_ && !broadcast_ && group_.repeated_dims(access);
      const auto noted = scoped(broadcast_, is_first ? access.node : broadcast_);
      return inlined(access, step);
    }
    if (access.is_indirect() || style_ == FusionGroup::Style::Terms ||
        repeats_a_column(access, step))
      return store_first(access);
    const auto noted = scoped(inside_, access.node);
    const int before = group_.reductions, place = inlined(access, step);
    if (group_.reductions > before) last_needing_rows_ = access.node;
    // If anything inside an operator must be stored, its outermost result is.
    if (group_.obstacle && group_.obstacle->node->step->invocation == step.invocation)
      group_.obstacle->node = access.node;
    return place;
  }

  int inlined(const Access& access, const Step& step) {
    const auto* const pointwise = std::get_if<Pointwise>(&step.formula);
    if (group_.code.size() > FusionGroup::kMaxInstructions) {
      // Views can multiply a step's work without bound, and storing that step ends it.
      const bool is_repeated = std::any_of(values_.begin(), values_.end(),
                                           [&](auto& x) { return x.first.node == access.node; });
      return is_repeated ? store_first(access) : stop_at({Obstacle::Cure::Shorten, access.node});
    }
    if (step.grid() || (access.is_indirect() && !pointwise)) return store_first(access);
    const auto* const concat = std::get_if<Concat>(&step.formula);
    Indexing indexing(access, group_.sizes, concat ? concat->whole : step.result);
    const Concat::Part* part = concat && !indexing.obstacle ? indexing.enter(*concat) : nullptr;
    if (indexing.obstacle) return stop_at(*indexing.obstacle);
    if (pointwise) return mapped(access, step, *pointwise, indexing);
    if (std::holds_alternative<Gather>(step.formula)) return gathered(access, step, indexing);
    if (!concat) return reduced(access, step, indexing);
    if (part->operand < 0) return number(*engine_dtype(access.dtype), {0});
    const Operand& operand = step.operands[part->operand];
    return cast(value(through(indexing, operand, part->layout)), access.dtype, &step);
  }

  // An operand that a formula has given another shape. Its offset is still the operand's.
  static Access through(const Indexing& indexing, const Operand& operand, Layout layout) {
    layout.offset = operand.layout.offset;
    return indexing.through(operand.node.get(), layout);
  }

  int mapped(const Access& access, const Step& step, const Pointwise& formula,
             const Indexing& indexing) {
    if (formula.is_costly && !access.is_indirect() && group_.repeated_dims(access))
      return store_first(access);
    Instruction applied{formula.functor, Kind::Apply, *engine_dtype(formula.gives),
                        *engine_dtype(formula.common)};
    for (const Input& input : formula.inputs) {
      int place;
      if (const int* const index = std::get_if<int>(&input.source)) {
        const Operand& operand = step.operands[*index];
        place = value(indexing.through(operand.node.get(), operand.layout), step, operand);
      } else if (const auto* const given = std::get_if<Number>(&input.source)) {
        place = number(*given);
      } else {
        if (access.is_indirect() || style_ != FusionGroup::Style::Best) return store_first(access);
        place = value({nullptr, at::kInt, access.offset, access.strides});
        last_needing_rows_ = access.node;
      }
      if (group_.obstacle) return -1;
      applied.uncast |= input.is_uncast << applied.inputs;
      applied.input[applied.inputs++] = place;
    }
    if (!formula.functor) return cast(applied.input[0], access.dtype, &step);
    for (const Number& member : formula.members)
      applied.input[applied.inputs + applied.members++] = number(member);
    const Invocation& call = *step.invocation;
    applied.is_checksummed = call.is_rowwise() && !step.is_hidden() &&
                             (call.is_as_in_float || access.dtype == at::kFloat);
    return cast(group_.emit(applied, &step), access.dtype);
  }

  // The index is pushed through a pending source, so only the picked elements are computed.
  int gathered(const Access& access, const Step& step, const Indexing& indexing) {
    const Gather& gather = std::get<Gather>(step.formula);
    const Operand &source = step.operands[0], &index = step.operands[1];
    // Picking an element costs more than loading it, so a result that is broadcast is picked once.
    if (style_ != FusionGroup::Style::Best || group_.repeated_dims(access))
      return store_first(access);
    if (source.node->step && source.layout.numel() < step.result.numel())
      return stop_at({Obstacle::Cure::Store, source.node.get()});
    const int reductions = group_.reductions, place = value(through(indexing, index, gather.index));
    if (group_.obstacle) return -1;
    // Until a reduction is done, its result is arbitrary, and so would fail the bounds check.
    if (reductions != group_.reductions || (reductions && index.node->step))
      return stop_at({Obstacle::Cure::Store, index.node.get()});
    const int bounded =
        apply(Kind::Bound, DType::Int32, {place, constant(gather.size), constant(-1)});
    Access picked = through(indexing, source, gather.source);
    if (gather.size > 1 && gather.stride) picked.indirect = {bounded, gather.size, gather.stride};
    const auto noted = scoped(gather_, access.node);
    const int element = value(picked);
    last_needing_rows_ = access.node;
    return cast(element, access.dtype, &step);
  }

  int reduced(const Access& access, const Step& step, const Indexing& indexing) {
    const int64_t length = step.operands[0].layout.sizes.back();
    const int repeated = group_.repeated_dims(access);
    if (repeated == 0 && !group_.reduces() && !group_.is_widened)
      return stop_at({Obstacle::Cure::Widen, access.node, 0, length});
    if (repeated != 1 || group_.sizes.back() != length || access.strides.back() != 0)
      return store_first(access);
    Instruction reduction{std::get<RowReduction>(step.formula).order, Kind::Reduce,
                          *engine_dtype(access.dtype)};
    for (const Operand& operand : step.operands) {
      Access along = indexing.through(operand.node.get(), operand.layout);
      along.strides.back() = operand.layout.sizes.back() > 1 ? operand.layout.strides.back() : 0;
      const int place = value(along, step, operand);
      if (group_.obstacle) return -1;
      reduction.input[reduction.inputs++] = place;
    }
    return ++group_.reductions, group_.emit(reduction, &step);
  }

  FusionGroup& group_;
  const FusionGroup::Style style_;
  c10::SmallVector<std::pair<Access, int>, 24> values_;
  // Of the results that are being inlined: the innermost of a rowwise operator, the outermost
  // within that one which is broadcast, and the innermost gather.
  Node *inside_ = nullptr, *broadcast_ = nullptr, *gather_ = nullptr;
  Node* last_needing_rows_ = nullptr;
};

}  // namespace

void inline_steps(FusionGroup& group, const Domain& domain, FusionGroup::Style style) {
  Inliner(group, style).run(domain);
}

}  // namespace add2::fuse
