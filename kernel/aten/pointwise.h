// Reads a call of an ATen operator into a Step, by torch's rules for dtypes, shapes and strides.
// Whatever is in doubt is declined: torch then runs the call, or raises its own error.
#pragma once

#include <ATen/ScalarOps.h>

#include "../exec/fallback.h"
#include "add2/torch/call.h"
#include "concat_shape.h"
#include "table.h"

namespace add2::fuse {

class PointwiseLowering;

// What is known of one overload.
struct Overload {
  bool (PointwiseLowering::*read)() = nullptr;
  const Rule* rule = nullptr;
  int target = -1;     // The argument that it writes.
  uint32_t masks = 0;  // Bit i: argument i is a bool that does not count in promotion.
};

inline bool is_recordable(const Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0 || tensor.is_complex()) return false;
  if (is_wrapped_number(tensor)) return false;
  return LazyTensor::of(tensor) ||
         (is_plain(tensor) && bytes_needed(tensor) <= bytes_held(tensor) &&
          Range(tensor, 0).begin % tensor.element_size() == 0);
}

class PointwiseLowering {
 public:
  // With `raises`, a call whose shapes or dtypes are plainly wrong is an error at once.
  PointwiseLowering(const Overload& overload, Arguments arguments, bool raises)
      : overload_(overload), arguments_(arguments), raises_(raises) {}

  // Null if the call is declined. Its operands have no nodes yet.
  std::unique_ptr<Step> step() {
    if (overload_.target >= 0) {
      target = &arguments_[overload_.target].toTensor();
      if (!is_recordable(*target) || may_overlap_itself(*target)) return nullptr;
      if (target->is_inference() && !c10::InferenceMode::is_enabled()) return nullptr;
      device_ = target->device();
    }
    return (this->*overload_.read)() ? std::move(step_) : nullptr;
  }

  c10::SmallVector<std::pair<int, const Tensor*>, 4> operands;  // With the number of its argument.
  const Tensor* target = nullptr;

  bool pointwise() {
    const Rule& rule = *overload_.rule;
    c10::SmallVector<Argument, 4> inputs, promoted;
    c10::SmallVector<Tensor, 4> numbers;
    c10::SmallVector<at::Scalar, 3> members;
    for (int i = 0; i < int(arguments_.size()); ++i) {
      const c10::IValue& argument = arguments_[i];
      if (argument.isTensor() && (i == 0 || i != overload_.target)) {
        inputs.push_back({"", argument.toTensor(), false, bool(overload_.masks >> i & 1)});
        if (!is_number(argument.toTensor()) && !add_operand(i, argument.toTensor())) return false;
      } else if (argument.isScalar() && i < rule.operands) {
        if (argument.toScalar().isSymbolic() || argument.toScalar().isComplex()) return false;
        inputs.push_back(
            {"", numbers.emplace_back(at::native::wrapped_scalar_tensor(argument.toScalar()))});
      } else if (argument.isScalar() && !argument.isBool()) {
        members.push_back(argument.toScalar());
      } else if (argument.isBool() && rule.choose != choices::leaky_relu_backward) {
        return false;
      }
    }
    if (operands.empty() || !may_round(rule.traits & kExactOnCpus)) return false;

    // Unless the operator promotes, its numbers have no say in the dtype.
    for (const Argument& input : inputs) {
      if (input.is_mask && input.tensor.scalar_type() != at::kBool) return false;
      if (!input.is_mask && (rule.traits & kPromotes || !is_number(input.tensor)))
        promoted.push_back(input);
    }
    const at::ScalarType common = common_dtype(promoted);
    if (!takes(rule.traits, promoted, common)) return false;

    Pointwise formula{rule.functor, common, rule.traits & kGivesBool ? at::kBool : common};
    formula.is_costly = rule.traits & kCostly;
    int operand = 0;
    for (const Argument& input : inputs) {
      if (!is_number(input.tensor)) {
        formula.inputs.push_back({operand++, input.is_mask});
      } else if (!add_number(formula, number_in(input.tensor))) {
        return false;
      }
    }
    for (const at::Scalar& member : members) {
      if (!fits(member, common)) return false;
      formula.members.emplace_back(member, at::toOpMathType(common));
    }
    Choice choice{arguments_, is_on_cpu(), formula};
    if (rule.choose && !rule.choose(choice)) return false;
    if (is_on_cpu() && rule.traits & kKeepsPrecision && !rounds_as_cuda(inputs, common))
      return false;

    at::DimVector shape;
    for (const Argument& input : inputs) {
      if (!broadcast(shape, input.tensor.sizes())) return false;
    }
    if (target) {
      const bool is_cast = formula.gives != target->scalar_type() || common != formula.gives;
      TORCH_CHECK(!raises_ || c10::canCast(formula.gives, target->scalar_type()), "result type ",
                  formula.gives, " can't be cast to the desired output type ",
                  target->scalar_type());
      // Not every out= overload casts.
      const bool may_cast = overload_.target == 0 && rule.traits & kKeepsPrecision &&
                            c10::isFloatingType(common) && target->is_floating_point();
      return (!is_cast || may_cast) && write(std::move(formula), shape);
    }
    const at::ScalarType gives = formula.gives;
    if (choice.is_contiguous) return make(std::move(formula), gives, shape, {});
    if (rule.traits & kFollowsFirstAlone)
      return make(std::move(formula), gives, shape, preserved_strides(inputs[0].tensor));
    // torch gives a threshold to its kernel, not to its iterator.
    if (!(rule.traits & kPromotes) && is_number(inputs.back().tensor)) inputs.pop_back();
    c10::SmallVector<Argument, 4> reversed;
    if (rule.traits & kFollowsLastFirst) reversed.append(inputs.rbegin(), inputs.rend());
    return make(std::move(formula), gives, shape,
                output_strides(reversed.empty() ? inputs : reversed, shape, common, *device_));
  }

  // _to_copy(self, dtype, layout, device, pin_memory, non_blocking, memory_format)
  bool cast() {
    const Tensor& self = arguments_[0].toTensor();
    const auto device = arguments_[3].toOptional<at::Device>();
    if (!is_ordinary(arguments_[2], arguments_[4]) || (device && *device != self.device()))
      return false;
    const auto dtype = arguments_[1].toOptional<at::ScalarType>();
    return copy_of(self, dtype.value_or(self.scalar_type()), arguments_[6]);
  }

  bool clone() {
    const Tensor& self = arguments_[0].toTensor();
    return copy_of(self, self.scalar_type(), arguments_[1]);
  }

  // constant_pad_nd(self, widths, value), where there turns out to be nothing to add.
  bool pad() {
    const Tensor& self = arguments_[0].toTensor();
    const at::DimVector widths = arguments_[1].toDimVector();
    return widths.size() % 2 == 0 && int64_t(widths.size()) <= 2 * self.dim() &&
           widths == at::DimVector(widths.size(), 0) && copy_of(self, self.scalar_type(), {});
  }

  bool copy() {
    const Tensor& source = arguments_[1].toTensor();
    const at::ScalarType dtype = target->scalar_type();
    at::DimVector shape(target->sizes());
    return add_operand(1, source) && converts(source.scalar_type(), dtype) &&
           broadcast(shape, source.sizes()) &&
           write(Pointwise{nullptr, dtype, dtype, {{0}}}, shape);
  }

  // fill_(self, value) and zero_(self)
  bool fill() {
    const at::Scalar value = arguments_.size() > 1 ? arguments_[1].toScalar() : 0;
    const at::ScalarType dtype = target->scalar_type();
    return fits(value, dtype) && write(constant(value, dtype), target->sizes());
  }

  // scalar_tensor(value, dtype, layout, device, pin_memory), as `where` makes of a number.
  bool scalar_tensor() {
    const auto dtype = arguments_[1].toOptional<at::ScalarType>();
    device_ = arguments_[3].toOptional<at::Device>();
    if (!dtype || !device_ || !is_ordinary(arguments_[2], arguments_[4])) return false;
#ifndef ADD2_WITH_CUDA
    if (!device_->is_cpu()) return false;
#endif
    const at::Scalar value = arguments_[0].toScalar();
    return device_->is_cpu() != device_->has_index() && engine_dtype(*dtype) &&
           fits(value, *dtype) && make(constant(value, *dtype), *dtype, {}, {});
  }

  bool cat() { return concat(/*stacks=*/false); }
  bool stack() { return concat(/*stacks=*/true); }

  // select_backward(grad, sizes, dim, index)
  bool select_backward() {
    const auto whole = gradients_home();
    if (!whole) return false;
    Concat concat{*whole, at::maybe_wrap_dim(arguments_[2].toInt(), whole->sizes.size())};
    const int64_t length = whole->sizes[concat.dim];
    if (std::abs(2 * arguments_[3].toInt() + 1) > 2 * length) return false;
    return among_zeros(std::move(concat), (arguments_[3].toInt() + length) % length,
                       with_dim(Layout::of(arguments_[0].toTensor()), concat.dim), *whole);
  }

  // slice_backward(grad, sizes, dim, start, end, step)
  bool slice_backward() {
    const auto whole = gradients_home();
    Layout part = Layout::of(arguments_[0].toTensor());
    if (!whole || part.sizes.size() != whole->sizes.size()) return false;
    Concat concat{*whole, at::maybe_wrap_dim(arguments_[2].toInt(), whole->sizes.size())};
    const int64_t length = whole->sizes[concat.dim], step = arguments_[5].toInt();
    const auto bound = [&](int i) {
      const int64_t index = arguments_[i].toInt();
      return clamped<int64_t>(index < 0 ? index + length : index, 0, length);
    };
    const int64_t start = bound(3);
    if (step < 1 || part.sizes[concat.dim] != ceil_div(bound(4) - start, step)) return false;
    if (step == 2 && start < 2 && length == 2 * part.sizes[concat.dim]) {
      concat.whole = with_dim(concat.whole, concat.dim + 1);
      concat.whole.sizes[concat.dim] /= 2, concat.whole.sizes[concat.dim + 1] = 2;
      concat.whole.strides = at::DimVector(c10::contiguous_strides(concat.whole.sizes));
      part = with_dim(part, ++concat.dim);
    } else if (step != 1) {
      return false;
    }
    return among_zeros(std::move(concat), start, part, *whole);
  }

 private:
  static constexpr size_t kMaxParts = 8;

  bool is_on_cpu() const { return device_->is_cpu() && !cpu_plays_gpu; }
  bool may_round(bool is_exact_on_cpus) const { return is_exact_on_cpus || !is_on_cpu(); }

  bool add_operand(int argument, const Tensor& tensor) {
    if (!is_recordable(tensor) || tensor.device() != device_.value_or(tensor.device()))
      return false;
    device_ = tensor.device();
    operands.emplace_back(argument, &tensor);
    return true;
  }

  // A result whose dtype is the default one is declined, since that may change before it is due.
  static bool takes(uint32_t traits, c10::ArrayRef<Argument> inputs, at::ScalarType common) {
    bool has_float = false;
    for (const Argument& input : inputs) {
      const at::ScalarType dtype = input.tensor.scalar_type();
      if (dtype == at::kBool && !(traits & kBools)) return false;
      if (dtype != common && !(traits & kPromotes)) return false;
      has_float |= c10::isFloatingType(dtype) && !is_number(input.tensor);
    }
    if (c10::isComplexType(common)) return false;
    return c10::isFloatingType(common) ? has_float && !(traits & kBits) : traits & kIntegers;
  }

  bool add_number(Pointwise& formula, const at::Scalar& value) const {
    const std::string_view name = overload_.rule->name;
    const bool is_wide = overload_.rule->traits & kKeepsPrecision &&
                         c10::isFloatingType(formula.common) &&
                         (!is_on_cpu() || name == "mul" || name == "div");
    if (!is_wide && !fits(value, formula.common)) return false;
    formula.inputs.push_back(
        {Number(value, is_wide ? at::toOpMathType(formula.common) : formula.common), is_wide});
    return true;
  }

  // On the CPU, torch has rules of its own for one element beside a 16-bit tensor.
  static bool rounds_as_cuda(c10::ArrayRef<Argument> inputs, at::ScalarType common) {
    const Tensor& other = inputs[1].tensor;
    const bool is_uncast =
        !is_number(other) && span_of(other) == 1 && other.scalar_type() != common;
    return !c10::isReducedFloatingType(common) || !(is_uncast || is_number(inputs[0].tensor));
  }

  // A float that does not fit an integer gives whatever the compiler made of it.
  static bool converts(at::ScalarType from, at::ScalarType to) {
    return engine_dtype(to) && !c10::isComplexType(to) &&
           !(c10::isFloatingType(from) && c10::isIntegralType(to, /*includeBool=*/false));
  }

  static bool is_ordinary(const c10::IValue& layout, const c10::IValue& pins) {
    return layout.toOptional<at::Layout>().value_or(at::kStrided) == at::kStrided &&
           !pins.toOptional<bool>().value_or(false);
  }

  static Pointwise constant(const at::Scalar& value, at::ScalarType dtype) {
    return {nullptr, dtype, dtype, {{Number(value, dtype)}}};
  }

  bool broadcast(at::DimVector& shape, at::IntArrayRef sizes) const {
    if (at::IntArrayRef(shape) == sizes) return true;
    for (size_t d = 1; !raises_ && d <= std::min(shape.size(), sizes.size()); ++d) {
      const int64_t a = shape.end()[-d], b = sizes.end()[-d];
      if (a != b && a != 1 && b != 1) return false;
    }
    shape = at::infer_size_dimvector(shape, sizes);
    return true;
  }

  static at::DimVector preserved_strides(const Tensor& model) {
    return model.is_non_overlapping_and_dense()
               ? at::DimVector(model.strides())
               : at::DimVector(at::infer_dense_strides(model.sizes(), model.strides()));
  }

  bool copy_of(const Tensor& self, at::ScalarType dtype, const c10::IValue& wanted) {
    if (!add_operand(0, self) || !converts(self.scalar_type(), dtype)) return false;
    const auto format = wanted.toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve);
    const auto strides = format == at::MemoryFormat::Preserve ? preserved_strides(self)
                                                              : strides_in(format, self.sizes());
    return strides && make(Pointwise{nullptr, dtype, dtype, {{0}}}, dtype, self.sizes(), *strides);
  }

  static std::optional<at::DimVector> strides_in(at::MemoryFormat format, at::IntArrayRef sizes) {
    if (format == at::MemoryFormat::Contiguous) return at::DimVector();
    if (format == at::MemoryFormat::ChannelsLast && sizes.size() == 4)
      return at::DimVector(c10::get_channels_last_strides_2d(sizes));
    if (format == at::MemoryFormat::ChannelsLast3d && sizes.size() == 5)
      return at::DimVector(c10::get_channels_last_strides_3d(sizes));
    return std::nullopt;
  }

  static Layout with_dim(Layout layout, int64_t dim) {
    layout.sizes.insert(layout.sizes.begin() + dim, 1);
    layout.strides.insert(layout.strides.begin() + dim, 0);
    return layout;
  }

  bool concat(bool stacks) {
    c10::SmallVector<const Tensor*, kMaxParts> parts;
    for (const c10::IValue& part : arguments_[0].toListRef()) {
      if (parts.size() == kMaxParts || !add_operand(0, part.toTensor())) return false;
      parts.push_back(&part.toTensor());
    }
    const auto shape = ConcatShape::of(parts, arguments_[1].toInt(), stacks);
    if (!shape) return false;
    at::ScalarType dtype = parts[0]->scalar_type();
    for (const Tensor* part : parts) dtype = c10::promoteTypes(dtype, part->scalar_type());
    const Layout whole = dense(dtype, shape->shape, *strides_in(shape->format, shape->shape));
    Concat concat{whole, shape->dim};
    for (const Tensor* part : parts) {
      const Layout layout = stacks ? with_dim(Layout::of(*part), concat.dim) : Layout::of(*part);
      concat.parts.push_back({layout.sizes[concat.dim], int(concat.parts.size()), layout});
    }
    return make(std::move(concat), whole);
  }

  std::optional<Layout> gradients_home() {
    const Tensor& grad = arguments_[0].toTensor();
    const at::DimVector sizes = arguments_[1].toDimVector();
    if (!add_operand(0, grad) || sizes.empty() || int64_t(sizes.size()) < grad.dim() ||
        c10::multiply_integers(sizes) <= 0) {
      return std::nullopt;
    }
    return dense(grad.scalar_type(), sizes, {});
  }

  bool among_zeros(Concat&& concat, int64_t start, const Layout& part, const Layout& result) {
    at::DimVector expected = concat.whole.sizes;
    if (part.sizes.size() != expected.size()) return false;
    const int64_t length = part.sizes[concat.dim];
    const int64_t rest = std::exchange(expected[concat.dim], length) - start - length;
    if (start > 0) concat.parts.push_back({start, -1, part});
    concat.parts.push_back({length, 0, part});
    if (rest > 0) concat.parts.push_back({rest, -1, part});
    return part.sizes == expected && make(std::move(concat), result);
  }

  // No strides: contiguous.
  static Layout dense(at::ScalarType dtype, at::IntArrayRef sizes, at::DimVector strides) {
    if (strides.empty()) strides = at::DimVector(c10::contiguous_strides(sizes));
    return {dtype, at::DimVector(sizes), std::move(strides)};
  }

  bool make(Pointwise formula, at::ScalarType dtype, at::IntArrayRef sizes, at::DimVector strides) {
    return make(std::move(formula), dense(dtype, sizes, std::move(strides)));
  }

  bool make(decltype(Step::formula) formula, Layout result) {
    step_.reset(new Step{std::move(formula), std::move(result), current_stream(*device_)});
    return true;
  }

  bool write(Pointwise formula, at::IntArrayRef shape) {
    TORCH_CHECK(!raises_ || overload_.target > 0 || target->sizes() == shape, "output with shape ",
                target->sizes(), " doesn't match the broadcast shape ", shape);
    if (target->sizes() != shape) return false;
    const Layout written = Layout::of(*target);
    for (const auto& [argument, tensor] : operands) {
      const Layout read = Layout::of(*tensor);
      const bool shares = tensor->unsafeGetTensorImpl()->unsafe_storage().is_alias_of(
          target->unsafeGetTensorImpl()->unsafe_storage());
      if (shares && !written.is_same(read) && written.may_overlap(read)) return false;
    }
    return make(std::move(formula), written.dtype, shape,
                written.is_dense() ? written.strides : at::DimVector());
  }

  const Overload& overload_;
  Arguments arguments_;
  bool raises_;
  std::optional<at::Device> device_;
  std::unique_ptr<Step> step_;
};

}  // namespace add2::fuse
