#include "assembly.h"

#include <ATen/ScalarOps.h>
#include <ATen/WrapDimUtilsMulti.h>

#include "../aten/concat_shape.h"
#include "add2/functors/moves.h"
#include "add2/torch/scalars.h"
#include "gains.h"

namespace add2::enable {
namespace {

// On the host, and narrowed as torch narrows it. Nothing if torch may object to it.
Taken one_element(const at::Scalar& value, at::ScalarType dtype) {
  return fits(value, dtype) ? Taken(at::detail::scalar_tensor_static(value, dtype, at::kCPU))
                            : std::nullopt;
}

// A block of a tensor, without the cost of making a view.
struct Block {
  char* data;
  at::DimVector strides;

  explicit Block(const Tensor& input)
      : data(static_cast<char*>(const_cast<void*>(input.const_data_ptr()))),
        strides(input.strides()) {}

  Block moved(int64_t dim, int64_t steps, DType dtype) const {
    Block block = *this;
    block.data += steps * strides[dim] * size_of(dtype);
    return block;
  }
};

class Assembly {
 public:
  Assembly(const CallContext& context, const Tensor& model)
      : context_(context),
        type_(model.scalar_type()),
        dtype_(engine_dtype(type_, Elements::Bits)) {}

  DType dtype() const { return dtype_; }

  // Null unless the call is worth taking. The launches share rows of `row` elements among them.
  const Tensor* start(at::IntArrayRef shape, at::MemoryFormat format, int64_t launches,
                      int64_t row) {
    const int64_t numel = c10::multiply_integers(shape), size = size_of(dtype_);
    if (numel == 0) return nullptr;
    if (minds_speed() && (shape.size() > cuda::kUsualRank ||
                          !gains_by_blocks(context_.device, numel, size, launches, row * size)))
      return nullptr;
    const bool is_large = numel > cuda::tuning::kCompiledAbove;
    if (!context_.has_kernel<CopyPair>({dtype_, {dtype_, dtype_, dtype_, dtype_}}, is_large) ||
        !context_.is_trusted()) {
      return nullptr;
    }
    result_ = context_.out ? *context_.out : allocate(shape, {}, type_, context_.device);
    if (!context_.out) result_.unsafeGetTensorImpl()->empty_tensor_restride(format);
    result_.mutable_data_ptr();  // Ends any sharing of its memory by copy-on-write.
    return &result_;
  }

  void copy(at::IntArrayRef sizes, const Block& to, const Block& from) const {
    run(Copy{}, sizes, {&to, &from});
  }

  void copy_pair(at::IntArrayRef sizes, const Block& to, const Block& next_to, const Block& from,
                 const Block& next_from) const {
    if (!are_neighbours(sizes, to, next_to))
      return run(CopyPair{}, sizes, {&to, &next_to, &from, &next_from});
    Block both = to;
    for (int64_t& stride : both.strides) stride /= 2;
    run(Interleave{}, sizes, {&both, &from, &next_from}, DType(int(dtype_) + 1));
  }

  void fill(at::IntArrayRef sizes, const Block& to, const Tensor& element) const {
    run(Copy{}, sizes, {&to}, dtype_, &element);
  }

  bool can_interleave() const { return dtype_ >= DType::Int8 && dtype_ <= DType::Int32; }

 private:
  bool are_neighbours(at::IntArrayRef sizes, const Block& first, const Block& second) const {
    const int size = size_of(dtype_);
    bool are = can_interleave() && second.data == first.data + size &&
               reinterpret_cast<uintptr_t>(first.data) % (2 * size) == 0;
    for (size_t d = 0; d < sizes.size(); ++d) are &= sizes[d] == 1 || first.strides[d] % 2 == 0;
    return are;
  }

  template <class Op>
  void run(const Op& op, at::IntArrayRef sizes, c10::ArrayRef<const Block*> blocks,
           std::optional<DType> stored = {}, const Tensor* element = nullptr) const {
    if (c10::multiply_integers(sizes) == 0) return;
    Plan plan(dtype_);
    for (const Block* block : blocks) {
      plan.operands < Op::kOutputs ? plan.add_output(block->data, stored.value_or(dtype_))
                                   : plan.add_input(block->data, dtype_);
    }
    if (element) plan.add_constant(Scalar::at(element->const_data_ptr(), dtype_));
    for (size_t d = sizes.size(); d-- > 0;)
      plan.add_dim(sizes[d], [&](int k) { return blocks[k]->strides[d]; });
    plan.simplify();
    context_.launch(plan, op);
  }

  const CallContext& context_;
  at::ScalarType type_;
  DType dtype_;
  Tensor result_;
};

// Equal parts are copied two in a launch, if that moves whole packs, or single neighbours.
struct ConcatLaunches {
  ConcatLaunches(const ConcatShape& concat, c10::ArrayRef<const Tensor*> parts,
                 bool can_interleave) {
    // How many elements of the result one step along `dim` covers without a gap.
    const Tensor& first = *parts[0];
    const int64_t dim = concat.dim;
    int64_t step = 1;
    const bool has_channels_last = concat.format != at::MemoryFormat::Contiguous;
    for (int64_t d = 1; d < int64_t(concat.shape.size()); ++d) {
      if (has_channels_last ? dim != 1 && (d > dim || d == 1) : d > dim) step *= concat.shape[d];
    }
    row = step * concat.shape[dim];
    const bool has_packs = row / parts.size() * first.element_size() % cuda::kPackBytes == 0;
    are_pairs = (has_packs || (can_interleave && parts.size() == 2 && row == 2)) &&
                std::all_of(parts.begin(), parts.end(),
                            [&](auto part) { return part->sizes() == first.sizes(); });
    count = are_pairs ? ceil_div(parts.size(), 2) : parts.size();
  }

  bool are_pairs;
  int64_t count, row;
};

bool can_join(const CallContext& context, const ConcatShape& concat,
              c10::ArrayRef<const Tensor*> parts) {
  for (const Tensor* part : parts) {
    const Tensor& model = context.out ? *context.out : *parts[0];
    if (part->dtype() != model.dtype() || part->device() != model.device()) return false;
    if (context.out && Range(*context.out).meets(Range(*part))) return false;
    check_memory("cat", {"part", *part});
  }
  if (!context.out) return true;
  check_memory("cat", {"out", *context.out});
  return context.out->sizes() == at::IntArrayRef(concat.shape) && !may_overlap_itself(*context.out);
}

Taken join(const CallContext& context, c10::ArrayRef<const Tensor*> parts, int64_t dim,
           bool stacks) {
  constexpr size_t kMaxParts = 32;
  if (parts.size() > kMaxParts && minds_speed()) return std::nullopt;
  const auto concat = ConcatShape::of(parts, dim, stacks);
  if (!concat || !can_join(context, *concat, parts)) return std::nullopt;
  Assembly assembly(context, *parts[0]);
  const ConcatLaunches launches(*concat, parts, assembly.can_interleave());
  if (minds_speed() && !gains_by_joining(parts, launches.count)) return std::nullopt;
  const Tensor* result =
      assembly.start(concat->shape, concat->format, launches.count, launches.row);
  if (!result) return std::nullopt;

  const auto block_of = [&](size_t i) {
    Block block(*parts[i]);
    block.strides = concat->strides_of(*parts[i]);
    return block;
  };
  Block to(*result);
  for (size_t i = 0; i < parts.size(); ++i) {
    const at::DimVector sizes = concat->sizes_of(*parts[i]);
    const auto after = [&](const Block& block) {
      return block.moved(concat->dim, sizes[concat->dim], assembly.dtype());
    };
    if (launches.are_pairs && i + 1 < parts.size()) {
      assembly.copy_pair(sizes, to, after(to), block_of(i), block_of(i + 1));
      to = after(to), ++i;
    } else {
      assembly.copy(sizes, to, block_of(i));
    }
    to = after(to);
  }
  return *result;
}

template <class List>
Taken join_list(const CallContext& context, const List& tensors, int64_t dim) {
  c10::SmallVector<const Tensor*, 8> parts;
  for (const Tensor& part : tensors) parts.push_back(&part);
  return join(context, parts, dim, /*stacks=*/std::is_same_v<List, at::TensorList>);
}

}  // namespace

Taken cat(const CallContext& context, const at::ITensorListRef& tensors, int64_t dim) {
  return join_list(context, tensors, dim);
}

Taken stack(const CallContext& context, at::TensorList tensors, int64_t dim) {
  return join_list(context, tensors, dim);
}

// torch fills the whole result, and then copies the input over it. This fills the margins alone.
Taken pad(const CallContext& context, const Tensor& self, c10::SymIntArrayRef widths,
          const at::Scalar& value) {
  const at::IntArrayRef margins = C10_AS_INTARRAYREF_SLOW(widths);
  const int64_t padded = margins.size() / 2, sides = std::count_if(margins.begin(), margins.end(),
                                                                   [](int64_t n) { return n > 0; });
  if (margins.size() % 2 || padded > self.dim() || sides == 0 || self.numel() == 0 ||
      *std::min_element(margins.begin(), margins.end()) < 0) {
    return std::nullopt;
  }
  check_memory("pad", {"self", self});
  at::DimVector sizes(self.sizes());
  const at::MemoryFormat format = self.suggest_memory_format();
  int64_t row = self.is_contiguous(format) ? self.numel() : 1;
  for (int64_t i = 0; i < padded; ++i) {
    const int64_t d = self.dim() - 1 - i, added = margins[2 * i] + margins[2 * i + 1];
    if (added) row = std::min(row, sizes[d] * self.stride(d));
    sizes[d] += added;
  }
  const Taken filler = one_element(value, self.scalar_type());
  Assembly assembly(context, self);
  const Tensor* result = filler ? assembly.start(sizes, format, 1 + sides, row) : nullptr;
  if (!result) return std::nullopt;

  // From the slowest dimension in, each margin is cut off what is left.
  Block inside(*result);
  for (int64_t i = padded; i-- > 0;) {
    const int64_t d = self.dim() - 1 - i;
    sizes[d] = margins[2 * i];
    assembly.fill(sizes, inside, *filler);
    inside = inside.moved(d, sizes[d], assembly.dtype());
    sizes[d] = margins[2 * i + 1];
    assembly.fill(sizes, inside.moved(d, self.size(d), assembly.dtype()), *filler);
    sizes[d] = self.size(d);
  }
  assembly.copy(sizes, inside, Block(self));
  return *result;
}

// Swaps two blocks along each dimension, in one pass where torch takes one for each.
Taken roll(const CallContext& context, const Tensor& self, c10::SymIntArrayRef steps,
           at::IntArrayRef dims) {
  constexpr size_t kMaxDims = 3;
  const at::IntArrayRef shifts = C10_AS_INTARRAYREF_SLOW(steps);
  // With a dimension of size 1, the result's strides are up to the way that torch takes.
  if (dims.empty() || dims.size() > kMaxDims || dims.size() != shifts.size() || self.numel() == 0 ||
      self.strides() != at::IntArrayRef(c10::contiguous_strides(self.sizes()))) {
    return std::nullopt;
  }
  const auto rolled = at::dim_list_to_bitset(dims, self.dim());  // Throws if one is repeated.
  if (self.dim() == 0) return std::nullopt;
  int64_t row = self.numel();
  for (int64_t d = 0; d < self.dim(); ++d) row = rolled[d] ? self.size(d) * self.stride(d) : row;
  check_memory("roll", {"self", self});
  Assembly assembly(context, self);
  const Tensor* result =
      assembly.start(self.sizes(), at::MemoryFormat::Contiguous, 1 << dims.size(), row);
  if (!result) return std::nullopt;

  for (int corner = 0; corner < 1 << dims.size(); ++corner) {
    at::DimVector sizes(self.sizes());
    Block to(*result), from(self);
    for (size_t i = 0; i < dims.size(); ++i) {
      const int64_t d = at::maybe_wrap_dim(dims[i], self.dim()), size = sizes[d];
      const int64_t shift = (shifts[i] % size + size) % size;
      const bool wraps = corner >> i & 1;
      sizes[d] = wraps ? shift : size - shift;
      (wraps ? from : to) = (wraps ? from : to).moved(d, size - sizes[d], assembly.dtype());
    }
    assembly.copy(sizes, to, from);
  }
  return *result;
}

// By a factor of two, which is the usual one, and leaves no doubt about the nearest pixel.
Taken upsample_nearest(const CallContext& context, const Tensor& self,
                       c10::SymIntArrayRef output_size, std::optional<double> scale_h,
                       std::optional<double> scale_w) {
  if (self.dim() != 4 || !self.is_floating_point() || scale_h.value_or(2) != 2 ||
      scale_w.value_or(2) != 2)
    return std::nullopt;
  const int64_t shape[] = {self.size(0), self.size(1), 2 * self.size(2), 2 * self.size(3)};
  if (C10_AS_INTARRAYREF_SLOW(output_size) != at::IntArrayRef(shape + 2, 2)) return std::nullopt;
  check_memory("upsample_nearest", {"self", self});
  Assembly assembly(context, self);
  const Tensor* result = assembly.start(shape, self.suggest_memory_format(), 1, shape[3]);
  if (!result) return std::nullopt;

  // Each pixel goes to two columns, by a pair of copies, and to two rows, by one more dimension.
  Block left(*result), from(self);
  Block right = left.moved(3, 1, assembly.dtype());
  left.strides = right.strides = {left.strides[0], left.strides[1], 2 * left.strides[2],
                                  2 * left.strides[3], left.strides[2]};
  from.strides.push_back(0);
  assembly.copy_pair({shape[0], shape[1], self.size(2), self.size(3), 2}, left, right, from, from);
  return *result;
}

}  // namespace add2::enable
