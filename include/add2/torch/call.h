// One call of an elementwise operator on plain tensors: torch's rules for devices, broadcasting,
// type promotion and outputs, ending in a Plan.
#pragma once

#include <ATen/native/Resize.h>
#include <ATen/native/TypeProperties.h>

#include "add2/torch/device.h"
#include "add2/torch/output_layout.h"
#include "add2/torch/plain.h"

namespace add2 {

enum class Promotion { Default, IntegersToFloat };

inline at::ScalarType common_dtype(c10::ArrayRef<Argument> inputs,
                                   Promotion promotion = Promotion::Default) {
  at::ScalarType common = inputs[0].tensor.scalar_type();
  const auto differs = [&](const Argument& input) {
    return input.tensor.scalar_type() != common || is_wrapped_number(input.tensor);
  };
  if (std::any_of(inputs.begin(), inputs.end(), differs)) {
    at::native::ResultTypeState state;
    for (const Argument& input : inputs) {
      state = at::native::update_result_type_state(input.tensor, state);
    }
    common = at::native::result_type(state);
  }
  const bool to_float =
      promotion == Promotion::IntegersToFloat && c10::isIntegralType(common, true);
  return to_float ? c10::get_default_dtype_as_scalartype() : common;
}

// Skipped where the dispatcher, or an autograd node, has taken it on.
inline void bump_version(const at::Tensor& written) {
  if (!c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView)) {
    written.unsafeGetTensorImpl()->bump_version();
  }
}

// The constructor checks everything and changes nothing. It keeps references to its arguments.
class Call {
 public:
  Call(const char* op, c10::ArrayRef<Argument> inputs, at::ScalarType common,
       const Argument* out = nullptr)
      : op_(op), inputs_(inputs), out_(out), common_(common), device_(inputs[0].tensor.device()) {
    is_simple_ = std::all_of(inputs.begin(), inputs.end(),
                             [&](const Argument& input) { return is_like_first(input.tensor); });
    if (is_simple_) {
      shape_ = inputs[0].tensor.sizes();
      if (out_) check_same_device(op_, inputs[0], *out_);
    } else {
      device_ = find_device();
      for (const Argument& input : inputs_) broadcast(input);
      shape_ = broadcast_shape_;
    }
    for (const Argument& input : inputs_) check_memory(op_, input);
    if (out_) check_out();
  }
  Call(const Call&) = delete;

  const char* name() const { return op_; }
  at::ScalarType dtype() const { return common_; }
  at::Device device() const { return device_; }
  at::IntArrayRef shape() const { return shape_; }
  const Argument* out() const { return out_; }
  bool is_simple() const { return is_simple_; }

  // Python numbers, and the 0-dim CPU tensors that a CUDA call accepts, travel by value.
  bool is_constant(const Argument& input) const {
    return !is_simple_ && input.tensor.is_cpu() &&
           (device_.is_cuda() || input.is_number || is_wrapped_number(input.tensor));
  }

  // Whether the result would depend on the order in which a kernel visits the elements.
  bool may_race() const {
    const at::Tensor& out = out_->tensor;
    const bool fits = out.sizes() == shape_;
    if (fits && may_overlap_itself(out)) return true;
    return std::any_of(inputs_.begin(), inputs_.end(), [&](const Argument& input) {
      if (fits) return may_clobber(out, input.tensor);
      return out.is_alias_of(input.tensor) ||
             Range(out, c10::multiply_integers(shape_)).meets(Range(input.tensor));
    });
  }

  at::Tensor new_output(at::ScalarType dtype) const {
    return allocate(shape_, strides(), dtype, device_);
  }

  void resize_out() const {
    const at::Tensor& out = out_->tensor;
    if (out.sizes() != shape_) {
      at::native::resize_output(out, shape_);
      if (const auto steps = strides(); !steps.empty()) {
        out.unsafeGetTensorImpl()->set_sizes_and_strides(shape_, at::IntArrayRef(steps));
      }
    }
  }

  // `outputs` have the call's shape and device, and are not empty.
  Plan plan(at::TensorList outputs, Elements elements = Elements::Values) const {
    Plan plan(engine_dtype(common_, elements));
    const at::Tensor* tensors[kMaxOperands];
    bool is_dense = is_simple_;
    for (const at::Tensor& output : outputs) {
      tensors[plan.operands] = &output;
      plan.add_output(output.mutable_data_ptr(), engine_dtype(output.scalar_type(), elements));
      is_dense &= output.is_contiguous();
    }
    for (const Argument& argument : inputs_) {
      const at::Tensor& input = *(tensors[plan.operands] = &argument.tensor);
      const DType dtype = engine_dtype(input.scalar_type(), elements);
      if (is_constant(argument)) {
        plan.add_constant(Scalar::at(input.const_data_ptr(), dtype));
      } else {
        plan.add_input(input.const_data_ptr(), dtype);
      }
    }
    if (is_dense) {
      plan.make_dense(outputs[0].numel());
    } else {
      for (size_t d = shape_.size(); d-- > 0;) {
        plan.add_dim(shape_[d], [&](int k) { return broadcast_stride(*tensors[k], shape_, d); });
      }
      plan.simplify();
    }
    return plan;
  }

 private:
  // The commonest call has nothing to broadcast or sort.
  bool is_like_first(const at::Tensor& input) const {
    return input.is_contiguous() && input.dim() > 0 && input.device() == device_ &&
           input.sizes() == inputs_[0].tensor.sizes();
  }

  at::Device find_device() const {
    const Argument* first = nullptr;
    for (const Argument& input : inputs_) {
      if (input.tensor.dim() == 0 && input.tensor.is_cpu()) continue;
      if (first) check_same_device(op_, *first, input);
      if (!first) first = &input;
    }
    if (!first) first = &inputs_[0];
    if (out_) check_same_device(op_, *first, *out_);
    return first->tensor.device();
  }

  void broadcast(const Argument& input) {
    at::DimVector& shape = broadcast_shape_;
    const at::IntArrayRef sizes = input.tensor.sizes();
    if (shape.empty()) return shape.assign(sizes.begin(), sizes.end());
    if (sizes.size() > shape.size()) shape.insert(shape.begin(), sizes.size() - shape.size(), 1);
    const size_t missing = shape.size() - sizes.size();
    for (size_t d = shape.size(); d-- > missing;) {
      const int64_t size = sizes[d - missing];
      ADD2_CHECK(size == shape[d] || size == 1 || shape[d] == 1, op_, "The size of tensor `",
                 name_with_size(d), "` (", shape[d], ") must match the size of tensor `",
                 input.name, "` (", size, ") at non-singleton dimension ", d);
      if (size != 1) shape[d] = size;
    }
  }

  // The input that dimension d has its size from.
  const char* name_with_size(size_t d) const {
    const int64_t from_end = broadcast_shape_.size() - d;
    return std::find_if(inputs_.begin(), inputs_.end(),
                        [&](const Argument& input) {
                          return input.tensor.dim() >= from_end &&
                                 input.tensor.size(-from_end) == broadcast_shape_[d];
                        })
        ->name;
  }

  void check_out() const {
    const at::Tensor& out = out_->tensor;
    check_writable(op_, *out_);
    const bool fits = out.sizes() == shape();
    for (const Argument& input : inputs_) {
      check_no_partial_overlap(op_, *out_, input);
      ADD2_CHECK(fits || !out.is_same(input.tensor), op_, "`", out_->name, "`: output with shape ",
                 out.sizes(), " doesn't match the broadcast shape ", shape());
    }
    if (fits) check_memory(op_, *out_);
  }

  at::DimVector strides() const {
    return is_simple_ ? at::DimVector() : output_strides(inputs_, shape_, common_, device_);
  }

  const char* op_;
  c10::ArrayRef<Argument> inputs_;
  const Argument* out_;
  at::ScalarType common_;
  at::Device device_;
  bool is_simple_;
  at::DimVector broadcast_shape_;
  at::IntArrayRef shape_;
};

}  // namespace add2
