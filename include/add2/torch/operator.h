// Makes a differentiable torch operator of a functor. Its definition is a struct like this:
//
//   struct HypotOperator : add2::Definition<Hypot> {
//     static constexpr const char* kName = "hypot";
//     static constexpr const char* kInputs[] = {"a", "b"};
//     // The same in ATen operators, for tensors that are not plain.
//     static Tensor composite(const Tensor& a, const Tensor& b);
//     // The inputs' gradients, from what save() returned, in differentiable operators.
//     static Tensors backward(const Tensor& grad, const Tensors& saved);
//   };
#pragma once

#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

#include "add2/torch/call.h"
#include "add2/torch/library.h"

namespace add2 {

using at::Tensor;
using Tensors = torch::autograd::variable_list;

// The members that a definition may leave as they are.
template <class FunctorType>
struct Definition {
  using Op = FunctorType;
  static constexpr Promotion kPromotion = Promotion::Default;

  template <class... Inputs>
  static Op functor(const Inputs&...) {
    return {};
  }

  // False sends a call to composite().
  template <class... Inputs>
  static bool accepts(const Inputs&...) {
    return true;
  }

  template <class... Inputs>
  static Tensors save(const Tensor& /*output*/, const Inputs&... inputs) {
    return {inputs...};
  }
};

template <class Op>
bool has_kernel_for(at::ScalarType common) {
  bool supported = false;
  if (const auto dtype = engine_dtype(common)) {
    visit(*dtype,
          [&](auto tag) { supported = Op::template kSupports<typename decltype(tag)::type>; });
  }
  return supported;
}

template <size_t>
using Input = const Tensor&;

template <class Def, class = std::make_index_sequence<Def::Op::kInputs>>
class Operator;

template <class Def, size_t... I>
class Operator<Def, std::index_sequence<I...>> {
 public:
  static Tensor call(Input<I>... inputs) {
    if (!has_kernel(inputs...)) return Def::composite(inputs...);
    return needs_grad(inputs...) ? Node::apply(inputs...) : run(inputs...);
  }

  static const Tensor& call_out(Input<I>... inputs, const Tensor& out) {
    check_no_grad_needed(Def::kName, "out", needs_grad(inputs..., out));
    const Argument target{"out", out};
    if (has_kernel(inputs...) && may_run_kernel(out)) {
      const Argument arguments[] = {{Def::kInputs[I], inputs}...};
      Call(Def::kName, arguments, common(inputs...), &target).write(Def::functor(inputs...));
    } else {
      const Tensor result = Def::composite(inputs...);
      check_castable(Def::kName, result.scalar_type(), target);
      check_same_device(Def::kName, {"the result", result}, target);
      at::native::resize_output_symint(out, result.sym_sizes());
      out.copy_(result);
    }
    return out;
  }

  // Registers `name` and `name.out`.
  static void define_in(torch::Library& library) {
    const std::string name = Def::kName;
    const std::string inputs =
        c10::Join(", ", std::array{std::string("Tensor ") + Def::kInputs[I]...});
    define(library, name + "(" + inputs + ") -> Tensor", call);
    define(library, name + ".out(" + inputs + ", *, Tensor(a!) out) -> Tensor(a!)", call_out);
  }

 private:
  static at::ScalarType common(Input<I>... inputs) {
    return common_dtype({Argument{Def::kInputs[I], inputs}...}, Def::kPromotion);
  }

  static bool has_kernel(Input<I>... inputs) {
    return may_run_kernel(inputs...) && has_kernel_for<typename Def::Op>(common(inputs...)) &&
           Def::accepts(inputs...);
  }

  static Tensor run(Input<I>... inputs) {
    const Argument arguments[] = {{Def::kInputs[I], inputs}...};
    return Call(Def::kName, arguments, common(inputs...)).run(Def::functor(inputs...));
  }

  struct Node : torch::autograd::Function<Node> {
    static constexpr bool is_traceable = true;

    static Tensor forward(torch::autograd::AutogradContext* ctx, Input<I>... inputs) {
      Tensor output = run(inputs...);
      ctx->save_for_backward(Def::save(output, inputs...));
      return output;
    }

    // The autograd engine sums a gradient over broadcast dimensions and casts it to its input's
    // dtype.
    static Tensors backward(torch::autograd::AutogradContext* ctx, const Tensors& grads) {
      return Def::backward(grads[0], ctx->get_saved_variables());
    }
  };
};

}  // namespace add2
