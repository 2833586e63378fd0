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
    return input.tensor.scalar_type() != common ||
           input.tensor.unsafeGetTensorImpl()->is_wrapped_number();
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
      : op_(op), inputs_(inputs), out_(out), common_(common), device_(find_device()) {
    for (const Argument& input : inputs_) {
      check_memory(op_, input);
      broadcast(input);
    }
    if (out_) check_out();
  }

  at::ScalarType dtype() const { return common_; }
  at::Device device() const { return device_; }
  at::IntArrayRef shape() const { return shape_; }

  at::Tensor new_output() const { return allocate(shape_, strides(), common_, device_); }

  // Runs a functor of one output, into a new tensor.
  template <class Op>
  at::Tensor run(const Op& op) const {
    at::Tensor result = new_output();
    launch_into(op, result);
    return result;
  }

  // Runs it into the `out` that the constructor checked.
  template <class Op>
  void write(const Op& op) const {
    const at::Tensor& out = out_->tensor;
    if (out.sizes() != shape()) {
      at::native::resize_output(out, shape_);
      if (const auto steps = strides(); !steps.empty()) {
        out.unsafeGetTensorImpl()->set_sizes_and_strides(shape(), at::IntArrayRef(steps));
      }
    }
    bump_version(out);
    launch_into(op, out);
  }

  // `outputs` have the call's shape and device.
  template <class Op>
  void launch_into(const Op& op, at::TensorList outputs) const {
    if (outputs[0].numel() == 0) return;
    Plan plan(*engine_dtype(common_));
    const at::Tensor* tensors[kMaxOperands];
    for (const at::Tensor& output : outputs) {
      tensors[plan.operands] = &output;
      plan.add_output(output.mutable_data_ptr(), *engine_dtype(output.scalar_type()));
    }
    for (const auto& [name, input] : inputs_) {
      tensors[plan.operands] = &input;
      if (is_constant(input)) {
        plan.add_constant(Scalar::at(input.const_data_ptr(), *engine_dtype(input.scalar_type())));
      } else {
        plan.add_input(input.const_data_ptr(), *engine_dtype(input.scalar_type()));
      }
    }
    for (size_t d = shape_.size(); d-- > 0;) {
      plan.add_dim(shape_[d], [&](int k) { return broadcast_stride(*tensors[k], shape_, d); });
    }
    plan.simplify();
    launch(plan, op, device_);
  }

 private:
  // Python numbers, and the 0-dim CPU tensors that a CUDA call accepts, travel by value.
  bool is_constant(const at::Tensor& input) const {
    return input.device() != device_ || input.unsafeGetTensorImpl()->is_wrapped_number();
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
    const at::IntArrayRef sizes = input.tensor.sizes();
    if (shape_.empty()) return shape_.assign(sizes.begin(), sizes.end());
    if (sizes.size() > shape_.size())
      shape_.insert(shape_.begin(), sizes.size() - shape_.size(), 1);
    const size_t missing = shape_.size() - sizes.size();
    for (size_t d = shape_.size(); d-- > missing;) {
      const int64_t size = sizes[d - missing];
      ADD2_CHECK(size == shape_[d] || size == 1 || shape_[d] == 1, op_, "The size of tensor `",
                 name_with_size(d), "` (", shape_[d], ") must match the size of tensor `",
                 input.name, "` (", size, ") at non-singleton dimension ", d);
      if (size != 1) shape_[d] = size;
    }
  }

  // The input that dimension d has its size from.
  const char* name_with_size(size_t d) const {
    const int64_t from_end = shape_.size() - d;
    return std::find_if(inputs_.begin(), inputs_.end(),
                        [&](const Argument& input) {
                          return input.tensor.dim() >= from_end &&
                                 input.tensor.size(-from_end) == shape_[d];
                        })
        ->name;
  }

  void check_out() const {
    const at::Tensor& out = out_->tensor;
    check_writable(op_, *out_);
    check_castable(op_, common_, *out_);
    const bool fits = out.sizes() == shape();
    for (const Argument& input : inputs_) {
      check_no_partial_overlap(op_, *out_, input);
      ADD2_CHECK(fits || !out.is_same(input.tensor), op_, "`", out_->name, "`: output with shape ",
                 out.sizes(), " doesn't match the broadcast shape ", shape());
    }
    if (fits) check_memory(op_, *out_);
  }

  at::DimVector strides() const { return output_strides(inputs_, shape_, common_, device_); }

  const char* op_;
  c10::ArrayRef<Argument> inputs_;
  const Argument* out_;
  at::ScalarType common_;
  at::Device device_;
  at::DimVector shape_;
};

}  // namespace add2
