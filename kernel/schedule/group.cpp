#include "group.h"

#include "add2/cuda/rowwise.h"
#include "add2/device/pack.h"

namespace add2::fuse {
namespace {

// A new result, and an iota, count as aligned to everything.
uintptr_t address_of(const Access& access) {
  const bool is_memory = access.node && !access.node->step;
  return (is_memory ? uintptr_t(access.node->storage.data()) : 0) +
         access.offset * c10::elementSize(access.dtype);
}

// Whether every row starts at a multiple of so many elements.
bool has_aligned_rows(const Access& x, int width) {
  return address_of(x) / c10::elementSize(x.dtype) % width == 0 &&
         std::none_of(x.strides.begin(), x.strides.end() - 1,
                      [&](int64_t step) { return step % width; });
}

bool can_be_paired(const Access& even) {
  const auto size = c10::elementSize(even.dtype);
  return size <= 4 && std::count(even.strides.begin(), even.strides.end(), 2) &&
         std::none_of(even.strides.begin(), even.strides.end(), [](auto x) { return x % 2; }) &&
         address_of(even) % (2 * size) == 0;
}

}  // namespace

FusionGroup::FusionGroup(const Domain& domain, Style style) : sizes(domain.sizes) {
  is_widened = std::any_of(domain.stores.begin(), domain.stores.end(),
                           [&](auto& x) { return repeated_dims(x.to); });
  code.reserve(32), origins.reserve(32);
  inline_steps(*this, domain, style);
  if (obstacle || style != Style::Best) return;
  if (reduces() || has_iota) {
    if (!reduces() && !is_widened) sort_dims(), lengthen_rows();
    has_rows() ? lay_out_rows() : void(obstacle = {Obstacle::Cure::Store, rowless});
  } else if (gains_from_rows(domain)) {
    lay_out_rows();
  } else {
    pair_up(inputs, Instruction::Kind::Load), pair_up(outputs, Instruction::Kind::Store);
  }
}

int FusionGroup::emit(const Instruction& instruction, const Step* origin) {
  code.push_back(instruction), origins.push_back(origin);
  return code.size() - 1;
}

bool FusionGroup::is_too_large() const {
  constexpr int kMaxReductions = 4;
  return inputs.size() + outputs.size() > kMaxOperands || numbers.size() > kMaxNumbers ||
         code.size() > kMaxInstructions || reductions > kMaxReductions;
}

int64_t FusionGroup::bytes() const {
  int64_t all = 0;
  for (const auto* side : {&inputs, &outputs}) {
    for (const Access& access : *side) all += access.node ? access.over(sizes).bytes() : 0;
  }
  for (const Instruction& it : code)
    all += it.kind == Instruction::Kind::Gather ? numel() * size_of(it.dtype) : 0;
  return all;
}

Numbers FusionGroup::number_bits() const {
  Numbers all;
  for (const Binding& number : numbers) all.push_back(number.bits);
  return all;
}

int FusionGroup::repeated_dims(const Access& access) const {
  int count = 0;
  for (size_t d = 0; d < sizes.size(); ++d) count += sizes[d] > 1 && access.strides[d] == 0;
  return count;
}

bool FusionGroup::is_per_column(const Access& input) const {
  return sizes.size() > 1 &&
         std::all_of(input.strides.begin(), input.strides.end() - 1, std::logical_not<>());
}

int FusionGroup::place_of(const Invocation& invocation, int argument, int result) const {
  std::vector<bool> is_behind(result + 1);
  for (int place = result; place >= 0; --place) {
    if (place < result && !is_behind[place]) continue;
    const std::tuple wanted(&invocation, argument, place);
    if (std::count(rowwise_arguments.begin(), rowwise_arguments.end(), wanted)) return place;
    for (const int source : code[place].sources()) is_behind[source] = true;
  }
  return -1;
}

template <class Predicate>
bool FusionGroup::all_slots(const Predicate& holds) const {
  return std::all_of(inputs.begin(), inputs.end(), holds) &&
         std::all_of(outputs.begin(), outputs.end(), holds);
}

// ---- Going row by row

// Every operand must have one element for a row, or else the row's elements side by side.
bool FusionGroup::has_rows() const {
  return sizes.size() <= cuda::kUsualRank + 1 && numel() / sizes.back() < INT32_MAX / 2 &&
         sizes.back() <= INT32_MAX / 4 && all_slots([&](const Access& access) {
           const Layout layout = access.over(sizes);
           return (access.strides.back() <= 1 || !access.node) &&
                  layout.end() - layout.begin() < INT32_MAX * layout.itemsize();
         });
}

// The pointwise routes would fetch a row's statistics for each pack, and a float among them would
// halve the packs of 16-bit operands. Where rows are no whole packs, as in a vocabulary of odd
// size, those routes would even fetch them for each element.
bool FusionGroup::gains_from_rows(const Domain& domain) {
  constexpr int64_t kShortest = 64, kShortestRagged = 1024;
  const auto is_statistic = [&](const Access& x) {
    return x.dtype == at::kFloat && x.strides.back() == 0 && sizes.size() > 1 && !is_per_column(x);
  };
  if (numel() <= cuda::tuning::kCompiledAbove || is_widened ||
      !domain.stores[0].of.node->step->stream.device().is_cuda() ||
      std::none_of(inputs.begin(), inputs.end(), is_statistic))
    return false;
  lengthen_rows();
  return has_rows() && sizes.back() >= (row_width() > 1 ? kShortest : kShortestRagged);
}

// Puts the dimensions in the order of the first output's memory, and drops those of size 1.
void FusionGroup::sort_dims() {
  at::DimVector order;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1) order.push_back(d);
  }
  std::sort(order.begin(), order.end(),
            [&](int64_t a, int64_t b) { return outputs[0].strides[a] > outputs[0].strides[b]; });
  const auto reorder = [&](at::DimVector& values, int64_t if_none) {
    const at::DimVector before = std::exchange(values, {});
    for (const int64_t d : order) values.push_back(before[d]);
    if (order.empty()) values.push_back(if_none);
  };
  reorder(sizes, 1);
  for (auto* side : {&inputs, &outputs}) {
    for (Access& x : *side) reorder(x.strides, 0);
  }
}

// An image's plane becomes one row.
void FusionGroup::lengthen_rows() {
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

int FusionGroup::row_width() const {
  const auto has_packs = [](const Access& x) { return x.node && x.strides.back(); };
  size_t largest = 2;
  all_slots([&](const Access& x) {
    return largest = std::max(largest, has_packs(x) * c10::elementSize(x.dtype));
  });
  const int width = cuda::kPackBytes / largest;
  const auto suits = [&](const Access& x) { return !has_packs(x) || has_aligned_rows(x, width); };
  return sizes.back() % width == 0 && all_slots(suits) ? width : 1;
}

void FusionGroup::lay_out_rows() {
  using Kind = Instruction::Kind;
  using cuda::Extent;
  const int width = row_width();
  std::vector<bool> is_needed_early(code.size());
  int streams = 0;
  for (size_t place = code.size(); place-- > 0;) {
    Instruction& it = code[place];
    if (is_needed_early[place] || it.kind == Kind::Reduce || it.kind == Kind::Bound) {
      for (const int source : it.sources()) is_needed_early[source] = true;
    }
    if (it.kind != Kind::Load && it.kind != Kind::Store) continue;
    const bool is_input = it.kind == Kind::Load;
    const Access& access = (is_input ? inputs : outputs)[it.slot];
    if (!access.node) {
      const bool is_consecutive = access.strides.back() == 1 && has_aligned_rows(access, width);
      it.extent = is_consecutive ? Extent::Iota : Extent::StridedIota;
      continue;
    }
    const bool is_shared = is_input && !is_needed_early[place] && is_per_column(access);
    it.extent = access.strides.back() == 0 ? Extent::PerRow
                : is_shared                ? Extent::Shared
                                           : Extent::Whole;
    streams += is_input && !repeated_dims(access);
  }
  const cuda::RowShape shape = cuda::row_shape(sizes.back(), width, streams, reduces());
  memcpy(code[emit({nullptr, Kind::Rowwise, {}})].input.data(), &shape, sizeof shape);
}

// ---- The terms of a grid reduction

bool FusionGroup::lay_out_terms(const GridKernel& kernel, at::IntArrayRef owners) {
  for (size_t d = owners.size(); d-- > 1;) {
    if (owners[d] != owners[d - 1]) continue;
    const auto continues = [&](const Access& x) {
      return x.strides[d - 1] == x.strides[d] * sizes[d];
    };
    if (!all_slots(continues)) return false;
    for (auto* side : {&inputs, &outputs}) {
      for (Access& x : *side) x.strides.erase(x.strides.begin() + d - 1);
    }
    sizes[d] *= sizes[d - 1], sizes.erase(sizes.begin() + d - 1);
  }
  for (Instruction& it : code) {
    if (it.kind != Instruction::Kind::Load) continue;
    const Access &input = inputs[it.slot], &term = outputs[0];
    const Layout layout = input.over(sizes);
    if (input.strides[2] > 1 || layout.end() - layout.begin() >= INT32_MAX * layout.itemsize())
      return false;
    // The kernel loads packs where its terms are aligned.
    bool is_in_phase = address_of(input) / layout.itemsize() % kernel.width == 0;
    for (int d = 0; d < 2; ++d)
      is_in_phase &= (input.strides[d] - term.strides[d]) % kernel.width == 0;
    it.extent = input.strides[2] == 0 && sizes[2] > 1 ? cuda::Extent::PerRow
                : is_in_phase                         ? cuda::Extent::Whole
                                                      : cuda::Extent::Strided;
  }
  outputs.clear();
  emit({kernel.name, Instruction::Kind::Grid, {}});
  return true;
}

// ---- The pointwise routes

// Makes a memory's even and odd elements one operand of twice the size, with no gaps.
void FusionGroup::pair_up(c10::SmallVector<Access, 6>& slots, Instruction::Kind kind) {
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

}  // namespace add2::fuse
