// The eager side of an add2.elementwise operator. Python compiles its kernels, on demand.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <functional>
#include <mutex>

#include "add2/torch/call.h"
#include "loaded_kernel.h"

namespace add2 {

class UserOperator {
 public:
  using Tensors = torch::autograd::variable_list;
  // (on CUDA, backward, the common dtype and then each input's) -> the entry of a loaded library.
  using Compile = std::function<uintptr_t(bool, bool, std::vector<at::ScalarType>)>;
  // (the inputs and then the gradient) -> the inputs' gradients, in registered operators.
  using TracedBackward = std::function<Tensors(Tensors)>;

  UserOperator(std::string name, std::vector<std::string> inputs, Compile compile,
               TracedBackward traced_backward)
      : name_(std::move(name)),
        names_(std::move(inputs)),
        compile_(std::move(compile)),
        traced_backward_(std::move(traced_backward)) {
    names_.emplace_back("grad");
  }

  size_t arity() const { return names_.size() - 1; }

  // On tensors that may_run_kernel(); differentiable once.
  at::Tensor call(at::TensorList inputs) {
    const bool differentiate =
        std::any_of(inputs.begin(), inputs.end(), [](auto& input) { return needs_grad(input); });
    return differentiate ? Node::apply(inputs, this) : std::move(run(inputs, {})[0]);
  }

  // Below autograd. One more operand than there are inputs is a gradient, and asks for the
  // backward pass. `outputs` are allocated here unless they are given.
  c10::SmallVector<at::Tensor, 1> run(at::TensorList operands, at::TensorList given) {
    const bool backward = operands.size() > arity();
    c10::SmallVector<Argument, kMaxOperands> arguments;
    for (const at::Tensor& operand : operands) {
      const char* name = names_.at(arguments.size()).c_str();
      ADD2_CHECK(is_plain(operand) && !operand.is_complex(), name_, "`", name,
                 "` must be a real, strided tensor on a device that add2 was built for, not ",
                 operand.toString());
      arguments.push_back({name, operand});
    }
    const auto common = common_dtype({arguments.data(), arity()}, Promotion::IntegersToFloat);
    const Call call(name_.c_str(), arguments, common);

    c10::SmallVector<at::Tensor, 1> outputs(given.begin(), given.end());
    while (outputs.size() < (backward ? arity() : 1)) outputs.push_back(call.new_output());
    call.launch_into(kernel_for(call, operands, backward), outputs);
    return outputs;
  }

 private:
  struct Node : torch::autograd::Function<Node> {
    // Python keeps every operator for as long as the process lives.
    static at::Tensor forward(torch::autograd::AutogradContext* ctx, at::TensorList inputs,
                              UserOperator* self) {
      ctx->saved_data["operator"] = int64_t{reinterpret_cast<intptr_t>(self)};
      ctx->save_for_backward(inputs.vec());
      return self->run(inputs, {})[0];
    }

    static Tensors backward(torch::autograd::AutogradContext* ctx, const Tensors& grads) {
      auto* self = reinterpret_cast<UserOperator*>(ctx->saved_data["operator"].toInt());
      Tensors operands = ctx->get_saved_variables(), gradients;
      operands.push_back(grads[0]);
      if (std::all_of(operands.begin(), operands.end(),
                      [](auto& x) { return may_run_kernel(x) && !needs_grad(x); })) {
        const auto outputs = self->run(operands, {});
        gradients.assign(outputs.begin(), outputs.end());
      } else {
        gradients = self->traced_backward_(operands);
      }
      gradients.emplace_back();  // For `self`.
      return gradients;
    }
  };

  LoadedKernel kernel_for(const Call& call, at::TensorList operands, bool backward) {
    // The dtypes as a plan has them: a constant counts as the common one.
    const bool on_cuda = call.device().is_cuda();
    c10::SmallVector<at::ScalarType, kMaxOperands> dtypes{call.dtype()};
    for (const at::Tensor& operand : operands) {
      dtypes.push_back(operand.is_cuda() ? operand.scalar_type() : call.dtype());
    }
    uint64_t key = 2 + on_cuda;
    for (const at::ScalarType dtype : dtypes) key = key << 4 | uint64_t(*engine_dtype(dtype));
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
    }
    // Not under the lock: this takes the GIL, which another caller may hold.
    const LoadedKernel kernel{compile_(on_cuda, backward, {dtypes.begin(), dtypes.end()})};
    const std::lock_guard lock(mutex_);
    return kernels_[key] = kernel;
  }

  std::string name_;
  std::vector<std::string> names_;
  Compile compile_;
  TracedBackward traced_backward_;
  std::mutex mutex_;
  std::unordered_map<uint64_t, LoadedKernel> kernels_;
};

}  // namespace add2
