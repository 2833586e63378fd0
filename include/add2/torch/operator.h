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

#include "add2/functor.h"
#include "add2/torch/library.h"
#include "add2/torch/operation.h"

namespace add2 {

// The members that a definition may leave as they are.
template <class FunctorType>
struct Definition {
  using Op = FunctorType;
  static constexpr Promotion kPromotion = Promotion::Default;

  // `promote(inputs...)`, to give the common dtype by another rule than torch's.
  static constexpr std::nullptr_t promote = nullptr;

  // Keyword arguments. They follow the inputs in composite(), and the functor is then made by
  // `functor(const Call&, const at::Scalar&...)`, which may refuse them.
  static constexpr std::array<Operation::Keyword, 0> kScalars{};

  static constexpr bool kHasInPlaceForm = false;
  static constexpr bool kTakesPythonNumbers = false;

  template <class... Inputs>
  static Op functor(const Inputs&...) {
    return {};
  }

  // False sends a call to composite().
  template <class... Inputs>
  static bool accepts(const Inputs&...) {
    return true;
  }

  // What backward() needs, unless kSaves is false.
  static constexpr bool kSaves = true;
  template <class... Inputs>
  static Tensors save(const Tensor& /*output*/, const Inputs&... inputs) {
    return {inputs...};
  }

  // It may instead take a `const Backward&`, which tells the gradients that are needed. Without
  // one, a call that needs a gradient goes to composite().
  static constexpr std::nullptr_t backward = nullptr;

  // `composite_into(out, in_place, inputs..., scalars...)`, where ATen has those forms itself.
  static constexpr std::nullptr_t composite_into = nullptr;
};

template <size_t>
using Input = const Tensor&;
template <size_t>
using ScalarInput = const at::Scalar&;

template <class Def, class = std::make_index_sequence<Def::Op::kInputs>,
          class = std::make_index_sequence<Def::kScalars.size()>>
class Operator;

template <class Def, size_t... I, size_t... S>
class Operator<Def, std::index_sequence<I...>, std::index_sequence<S...>> final : public Operation {
  using Op = typename Def::Op;
  using Scalars = std::array<at::Scalar, sizeof...(S)>;

 public:
  // A Tensor, or for a functor of several outputs, Tensors.
  using Result = std::conditional_t<Op::kOutputs == 1, Tensor, Tensors>;

  static const Operation& get() {
    static const Operator& only = *new Operator;
    return only;
  }

  static Result call(Input<I>... inputs, ScalarInput<S>... scalars) {
    Outputs outputs = get().call({{Argument{Def::kInputs[I], inputs}...}, Scalars{scalars...}});
    if constexpr (Op::kOutputs == 1) {
      return std::move(outputs[0]);
    } else {
      return {outputs.begin(), outputs.end()};
    }
  }

  static const Tensor& call_out(Input<I>... inputs, ScalarInput<S>... scalars, const Tensor& out) {
    get().call_out({{Argument{Def::kInputs[I], inputs}...}, Scalars{scalars...}}, out);
    return out;
  }

  static const Tensor& call_in_place(Input<I>... inputs, ScalarInput<S>... scalars) {
    get().call_in_place({{Argument{Def::kInputs[I], inputs}...}, Scalars{scalars...}});
    return std::get<0>(std::tie(inputs...));
  }

  // Registers `name`, and for one output `name.out` and perhaps `name_`.
  static void define_in(torch::Library& library) {
    const std::string name = Def::kName;
    const std::string inputs = c10::Join(", ", std::array{c10::str("Tensor ", Def::kInputs[I])...});
    const std::string keywords =
        (std::string(", *") + ... +
         c10::str(", Scalar ", Def::kScalars[S].name, "=", Def::kScalars[S].fallback));
    const std::string all = inputs + (sizeof...(S) ? keywords : "");
    define(library, name + "(" + all + (Op::kOutputs == 1 ? ") -> Tensor" : ") -> Tensor[]"), call);
    if constexpr (Op::kOutputs == 1) {
      define(library, name + ".out(" + inputs + keywords + ", Tensor(a!) out) -> Tensor(a!)",
             call_out);
    }
    if constexpr (Def::kHasInPlaceForm) {
      define(library, name + "_(Tensor(a!)" + all.substr(all.find(' ')) + ") -> Tensor(a!)",
             call_in_place);
    }
  }

 private:
  Operator()
      : Operation({Def::kName,
                   {Def::kInputs[I]...},
                   {Def::kScalars[S]...},
                   Op::kOutputs,
                   Def::kTakesPythonNumbers,
                   !std::is_null_pointer_v<decltype(Def::backward)>,
                   Def::kSaves,
                   Op::kOutputs == 1,
                   Def::kHasInPlaceForm}) {}

  std::optional<at::ScalarType> promote(Arguments arguments) const override {
    // An input with a type of its own, such as a mask, takes no part.
    constexpr bool kIsCommon[] = {
        std::is_same_v<typename Typed<Op, double>::template Own<Op::kOutputs + I>, double>...};
    at::ScalarType common;
    if constexpr (!std::is_null_pointer_v<decltype(Def::promote)>) {
      common = Def::promote(arguments[I]...);
    } else if constexpr ((kIsCommon[I] && ...)) {
      common = common_dtype(arguments.inputs, Def::kPromotion);
    } else {
      c10::SmallVector<Argument, sizeof...(I)> promoted;
      ((kIsCommon[I] ? promoted.push_back(arguments.inputs[I]) : void()), ...);
      common = common_dtype(promoted, Def::kPromotion);
    }
    bool supported = false;
    if (const auto dtype = engine_dtype(common)) {
      visit(*dtype,
            [&](auto tag) { supported = Op::template kSupports<typename decltype(tag)::type>; });
    }
    return supported && Def::accepts(arguments[I]...) ? std::optional(common) : std::nullopt;
  }

  at::ScalarType result_dtype(int output, at::ScalarType common) const override {
    at::ScalarType result = common;
    static_for<0, Op::kOutputs>([&](auto k) {
      using Own = typename Typed<Op, double>::template Own<k.value>;
      if (k == output && !std::is_same_v<Own, double>) result = torch_dtype(dtype_of<Own>);
    });
    return result;
  }

  static Op functor([[maybe_unused]] const Call& call, Arguments arguments) {
    if constexpr (sizeof...(S) > 0) {
      return Def::functor(call, arguments.scalars[S]...);
    } else {
      return Def::functor(arguments[I]...);
    }
  }

  void check_scalars(const Call& call, Arguments arguments) const override {
    if constexpr (sizeof...(S) > 0) functor(call, arguments);
  }

  void launch(const Plan& plan, const Call& call, Arguments arguments) const override {
    add2::launch(plan, functor(call, arguments), call.device());
  }

  Outputs composite(Arguments arguments) const override {
    Result result = Def::composite(arguments[I]..., arguments.scalars[S]...);
    if constexpr (Op::kOutputs == 1) {
      return {std::move(result)};
    } else {
      return {result.begin(), result.end()};
    }
  }

  void composite_into(Arguments arguments, const Argument& out, bool in_place) const override {
    if constexpr (std::is_null_pointer_v<decltype(Def::composite_into)>) {
      Operation::composite_into(arguments, out, in_place);
    } else {
      Def::composite_into(out.tensor, in_place, arguments[I]..., arguments.scalars[S]...);
    }
  }

  Tensors save(const Outputs& outputs, Arguments arguments) const override {
    return Def::save(outputs[0], arguments[I]...);
  }

  Tensors backward(const Backward& pass) const override {
    if constexpr (std::is_null_pointer_v<decltype(Def::backward)>) {
      TORCH_INTERNAL_ASSERT(false, "no node is made for an operator without a backward()");
    } else if constexpr (std::is_invocable_v<decltype(Def::backward), const Backward&>) {
      return Def::backward(pass);
    } else {
      return Def::backward(pass.grads[0], pass.saved);
    }
  }
};

}  // namespace add2
