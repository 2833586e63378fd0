// The operators that move elements: copies, casts, fills and concatenations.
#include <ATen/Functions.h>

#include "add2/torch/scalars.h"
#include "concat_shape.h"
#include "lowerings.h"

namespace add2::fuse::lower {
namespace {

constexpr size_t kMaxParts = 8;

// A float that does not fit an integer gives whatever the compiler made of it.
bool converts(at::ScalarType from, at::ScalarType to) {
  return engine_dtype(to) && !c10::isComplexType(to) &&
         !(c10::isFloatingType(from) && c10::isIntegralType(to, /*includeBool=*/false));
}

bool is_ordinary(const c10::IValue& layout, const c10::IValue& pins) {
  return layout.toOptional<at::Layout>().value_or(at::kStrided) == at::kStrided &&
         !pins.toOptional<bool>().value_or(false);
}

Pointwise constant(const at::Scalar& value, at::ScalarType dtype) {
  return {nullptr, dtype, dtype, {{Number(value, dtype)}}};
}

std::optional<at::DimVector> strides_in(at::MemoryFormat format, at::IntArrayRef sizes) {
  if (format == at::MemoryFormat::Contiguous) return at::DimVector();
  if (format == at::MemoryFormat::ChannelsLast && sizes.size() == 4)
    return at::DimVector(c10::get_channels_last_strides_2d(sizes));
  if (format == at::MemoryFormat::ChannelsLast3d && sizes.size() == 5)
    return at::DimVector(c10::get_channels_last_strides_3d(sizes));
  return std::nullopt;
}

bool copy_of(Lowering& l, const Tensor& self, at::ScalarType dtype, const c10::IValue& wanted) {
  if (!l.add_operand(0, self) || !converts(self.scalar_type(), dtype)) return false;
  const auto format = wanted.toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve);
  const auto strides = format == at::MemoryFormat::Preserve ? preserved_strides(self)
                                                            : strides_in(format, self.sizes());
  return strides && l.make(Pointwise{nullptr, dtype, dtype, {{0}}},
                           Layout::dense(dtype, self.sizes(), *strides));
}

bool concatenate(Lowering& l, bool stacks) {
  c10::SmallVector<const Tensor*, kMaxParts> parts;
  for (const c10::IValue& part : l.arguments[0].toListRef()) {
    if (parts.size() == kMaxParts || !l.add_operand(0, part.toTensor())) return false;
    parts.push_back(&part.toTensor());
  }
  const auto shape = ConcatShape::of(parts, l.arguments[1].toInt(), stacks);
  if (!shape) return false;
  at::ScalarType dtype = parts[0]->scalar_type();
  for (const Tensor* part : parts) dtype = c10::promoteTypes(dtype, part->scalar_type());
  const Layout whole = Layout::dense(dtype, shape->shape, *strides_in(shape->format, shape->shape));
  Concat concat{whole, shape->dim};
  for (const Tensor* part : parts) {
    const Layout layout = stacks ? Layout::of(*part).unsqueezed(concat.dim) : Layout::of(*part);
    concat.parts.push_back({layout.sizes[concat.dim], int(concat.parts.size()), layout});
  }
  return l.make(std::move(concat), whole);
}

std::optional<Layout> gradients_home(Lowering& l) {
  const Tensor& grad = l.arguments[0].toTensor();
  const at::DimVector sizes = l.arguments[1].toDimVector();
  if (!l.add_operand(0, grad) || sizes.empty() || int64_t(sizes.size()) < grad.dim() ||
      c10::multiply_integers(sizes) <= 0) {
    return std::nullopt;
  }
  return Layout::dense(grad.scalar_type(), sizes);
}

bool among_zeros(Lowering& l, Concat&& concat, int64_t start, const Layout& part,
                 const Layout& result) {
  at::DimVector expected = concat.whole.sizes;
  if (part.sizes.size() != expected.size()) return false;
  const int64_t length = part.sizes[concat.dim];
  const int64_t rest = std::exchange(expected[concat.dim], length) - start - length;
  if (start > 0) concat.parts.push_back({start, -1, part});
  concat.parts.push_back({length, 0, part});
  if (rest > 0) concat.parts.push_back({rest, -1, part});
  return part.sizes == expected && l.make(std::move(concat), result);
}

}  // namespace

// _to_copy(self, dtype, layout, device, pin_memory, non_blocking, memory_format)
bool cast(Lowering& l) {
  const Tensor& self = l.arguments[0].toTensor();
  const auto device = l.arguments[3].toOptional<at::Device>();
  if (!is_ordinary(l.arguments[2], l.arguments[4]) || (device && *device != self.device()))
    return false;
  const auto dtype = l.arguments[1].toOptional<at::ScalarType>();
  return copy_of(l, self, dtype.value_or(self.scalar_type()), l.arguments[6]);
}

bool clone(Lowering& l) {
  const Tensor& self = l.arguments[0].toTensor();
  return copy_of(l, self, self.scalar_type(), l.arguments[1]);
}

// constant_pad_nd(self, widths, value), with zeros along at most one dimension
bool pad(Lowering& l) {
  const Tensor& self = l.tensor(0);
  const at::DimVector widths = l.arguments[1].toDimVector();
  if (widths.size() % 2 || int64_t(widths.size()) > 2 * self.dim()) return false;
  const auto first = std::find_if(widths.begin(), widths.end(), [](int64_t n) { return n; });
  if (first == widths.end()) return copy_of(l, self, self.scalar_type(), {});

  const size_t pair = (first - widths.begin()) / 2;
  const int64_t before = widths[2 * pair], after = widths[2 * pair + 1],
                dim = self.dim() - 1 - pair;
  const at::Scalar value = l.arguments[2].toScalar();
  if (before < 0 || after < 0 ||
      std::any_of(
          widths.begin() + 2 * pair + 2, widths.end(), [](int64_t n) { return n; }) ||
      !fits(value, self.scalar_type()) || bit_cast<uint64_t>(value.toDouble()) != 0 ||
      !l.add_operand(0, self))
    return false;
  at::DimVector sizes(self.sizes());
  sizes[dim] += before + after;
  const Layout whole =
      Layout::dense(self.scalar_type(), sizes, *strides_in(self.suggest_memory_format(), sizes));
  return among_zeros(l, {whole, dim}, before, Layout::of(self), whole);
}

bool copy(Lowering& l) {
  const Tensor& source = l.arguments[1].toTensor();
  const at::ScalarType dtype = l.target->scalar_type();
  at::DimVector shape(l.target->sizes());
  return l.add_operand(1, source) && converts(source.scalar_type(), dtype) &&
         l.broadcast(shape, source.sizes()) &&
         l.write(Pointwise{nullptr, dtype, dtype, {{0}}}, shape);
}

// fill_(self, value) and zero_(self)
bool fill(Lowering& l) {
  const at::Scalar value = l.arguments.size() > 1 ? l.arguments[1].toScalar() : 0;
  const at::ScalarType dtype = l.target->scalar_type();
  return fits(value, dtype) && l.write(constant(value, dtype), l.target->sizes());
}

// scalar_tensor(value, dtype, layout, device, pin_memory), as `where` makes of a number.
bool scalar_tensor(Lowering& l) {
  const auto dtype = l.arguments[1].toOptional<at::ScalarType>();
  l.device = l.arguments[3].toOptional<at::Device>();
  if (!dtype || !l.device || !is_ordinary(l.arguments[2], l.arguments[4])) return false;
#ifndef ADD2_WITH_CUDA
  if (!l.device->is_cpu()) return false;
#endif
  const at::Scalar value = l.arguments[0].toScalar();
  return l.device->is_cpu() != l.device->has_index() && engine_dtype(*dtype) &&
         fits(value, *dtype) && l.make(constant(value, *dtype), Layout::dense(*dtype, {}));
}

bool cat(Lowering& l) { return concatenate(l, /*stacks=*/false); }
bool stack(Lowering& l) { return concatenate(l, /*stacks=*/true); }

// select_backward(grad, sizes, dim, index)
bool select_backward(Lowering& l) {
  const auto whole = gradients_home(l);
  if (!whole) return false;
  Concat concat{*whole, at::maybe_wrap_dim(l.arguments[2].toInt(), whole->sizes.size())};
  const int64_t length = whole->sizes[concat.dim];
  if (std::abs(2 * l.arguments[3].toInt() + 1) > 2 * length) return false;
  return among_zeros(l, std::move(concat), (l.arguments[3].toInt() + length) % length,
                     Layout::of(l.arguments[0].toTensor()).unsqueezed(concat.dim), *whole);
}

// slice_backward(grad, sizes, dim, start, end, step)
bool slice_backward(Lowering& l) {
  const auto whole = gradients_home(l);
  Layout part = Layout::of(l.arguments[0].toTensor());
  if (!whole || part.sizes.size() != whole->sizes.size()) return false;
  Concat concat{*whole, at::maybe_wrap_dim(l.arguments[2].toInt(), whole->sizes.size())};
  const int64_t length = whole->sizes[concat.dim], step = l.arguments[5].toInt();
  const auto bound = [&](int i) {
    const int64_t index = l.arguments[i].toInt();
    return clamped<int64_t>(index < 0 ? index + length : index, 0, length);
  };
  const int64_t start = bound(3);
  if (step < 1 || part.sizes[concat.dim] != ceil_div(bound(4) - start, step)) return false;
  if (step == 2 && start < 2 && length == 2 * part.sizes[concat.dim]) {
    concat.whole = concat.whole.unsqueezed(concat.dim + 1);
    concat.whole.sizes[concat.dim] /= 2, concat.whole.sizes[concat.dim + 1] = 2;
    concat.whole.strides = at::DimVector(c10::contiguous_strides(concat.whole.sizes));
    part = part.unsqueezed(++concat.dim);
  } else if (step != 1) {
    return false;
  }
  return among_zeros(l, std::move(concat), start, part, *whole);
}

// roll(self, shifts, dims). torch's own kernel serves a tensor with nothing to fuse with.
bool roll(Lowering& l) {
  const Tensor& self = l.tensor(0);
  const at::DimVector shifts = l.arguments[1].toDimVector(), dims = l.arguments[2].toDimVector();
  const auto is_valid = [&](int64_t d) {
    return -self.dim() <= d && d < self.dim() && self.size(d) > 1;
  };
  if (!is_recordable(self) || !self.is_cuda() || (minds_speed() && !LazyTensor::of(self)) ||
      is_small(self) || dims.empty() || dims.size() != shifts.size() ||
      !std::all_of(dims.begin(), dims.end(), is_valid) ||
      self.strides() != at::IntArrayRef(c10::contiguous_strides(self.sizes())))
    return false;
  const Tensor rolled = recorded([&] {
    Tensor so_far = self;
    for (size_t i = 0; i < dims.size(); ++i) {
      const int64_t size = self.size(dims[i]), cut = (size - shifts[i] % size) % size;
      if (cut)
        so_far = at::cat({so_far.slice(dims[i], cut), so_far.slice(dims[i], 0, cut)}, dims[i]);
    }
    return so_far.is_same(self) ? self.clone() : so_far;
  });
  return rolled.strides() == self.strides() && l.finish({rolled});
}

}  // namespace add2::fuse::lower
