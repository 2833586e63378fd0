// The one way into the engine from torch. An Operation says what is particular to an operator; this
// file does the rest: the choice between our kernels and ATen, checks, outputs and autograd.
#pragma once

#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>

#include "add2/torch/call.h"

namespace add2 {

using at::Tensor;
using Tensors = torch::autograd::variable_list;
using Outputs = c10::SmallVector<Tensor, 2>;

struct Arguments {
  c10::ArrayRef<Argument> inputs;
  c10::ArrayRef<at::Scalar> scalars = {};

  const Tensor& operator[](size_t i) const { return inputs[i].tensor; }

  template <class Predicate>
  bool all(const Predicate& holds) const {
    return std::all_of(inputs.begin(), inputs.end(), [&](auto& x) { return holds(x.tensor); });
  }

  // Bit i: input i is a number.
  uint32_t numbers() const {
    uint32_t bits = 0;
    for (size_t i = 0; i < inputs.size(); ++i) {
      bits |= uint32_t{inputs[i].is_number || is_wrapped_number((*this)[i])} << i;
    }
    return bits;
  }
};

// What a backward pass is given. The autograd engine sums each gradient that it returns over
// broadcast dimensions, and casts it to its input's dtype.
struct Backward {
  const Tensors& grads;  // One for each output.
  const Tensors& saved;
  c10::ArrayRef<at::Scalar> scalars;
  uint32_t needed, numbers;  // A bit for each input.

  bool needs(int input) const { return needed >> input & 1; }
};

class Operation {
 public:
  struct Keyword {
    const char* name;
    int64_t fallback;
  };

  struct Schema {
    std::string name;
    std::vector<std::string> inputs;
    std::vector<Keyword> scalars = {};
    int outputs = 1;
    bool takes_numbers = false;  // From Python, in place of tensors.
    bool has_backward = true;    // If not, the composite is what gets differentiated.
    bool saves = true;
    bool has_out_form = false, has_in_place_form = false;
  };

  const Schema schema;

  explicit Operation(Schema given) : schema(std::move(given)), in_place_name_(schema.name + "_") {}
  virtual ~Operation() = default;

  const char* name(bool in_place = false) const {
    return (in_place ? in_place_name_ : schema.name).c_str();
  }

  Outputs call(Arguments arguments) const {
    if (const auto common = kernel_dtype(arguments)) {
      try {
        if (!needs_grad(arguments)) return run(arguments, *common);
        if (schema.has_backward) return run_with_node(arguments, *common, /*in_place=*/false);
      } catch (const NoKernel& missing) {
        do_without(missing);
      }
    }
    return composite(arguments);
  }

  void call_out(Arguments arguments, const Tensor& out) const {
    check_no_grad_needed(name(), "out", needs_grad(arguments) || add2::needs_grad(out));
    const Argument target{"out", out};
    if (!try_write(arguments, target, /*in_place=*/false)) composite_into(arguments, target, false);
  }

  void call_in_place(Arguments arguments) const {
    const Argument& target = arguments.inputs[0];
    if (!try_write(arguments, target, /*in_place=*/true)) composite_into(arguments, target, true);
  }

  // The steps of a call, for those who make many at once or are below autograd already.

  // The common dtype, or nothing if this call is not for our kernels.
  std::optional<at::ScalarType> kernel_dtype(Arguments arguments) const {
    if (is_observed() || !arguments.all([](auto& x) { return is_plain(x) && !has_tangent(x); })) {
      return std::nullopt;
    }
    for (const at::Scalar& scalar : arguments.scalars) {
      if (scalar.isSymbolic()) return std::nullopt;
    }
    return promote(arguments);
  }

  void check(const Call& call, Arguments arguments) const {
    if (call.out()) check_castable(call.name(), result_dtype(0, call.dtype()), *call.out());
    check_scalars(call, arguments);
  }

  Outputs run(Arguments arguments, at::ScalarType common) const {
    const Call call(name(), arguments.inputs, common);
    check_scalars(call, arguments);
    Outputs outputs;
    for (int k = 0; k < schema.outputs; ++k)
      outputs.push_back(call.new_output(result_dtype(k, common)));
    fill(outputs, call, arguments);
    return outputs;
  }

  // Into the `out` of a call that has been checked.
  void write(const Call& call, Arguments arguments) const {
    call.resize_out();
    bump_version(call.out()->tensor);
    fill(call.out()->tensor, call, arguments);
  }

  void fill(at::TensorList outputs, const Call& call, Arguments arguments) const {
    if (outputs[0].numel() > 0) launch(call.plan(outputs), call, arguments);
  }

  virtual void launch(const Plan& plan, const Call& call, Arguments arguments) const = 0;

  // The same in ATen operators, which every feature of torch already understands.
  virtual Outputs composite(Arguments arguments) const = 0;

  virtual void composite_into(Arguments arguments, const Argument& out, bool in_place) const {
    const Tensor result = composite(arguments)[0];
    check_castable(name(in_place), result.scalar_type(), out);
    check_same_device(name(in_place), {"the result", result}, out);
    if (!in_place) at::native::resize_output_symint(out.tensor, result.sym_sizes());
    out.tensor.copy_(result);
  }

 protected:
  virtual std::optional<at::ScalarType> promote(Arguments arguments) const = 0;
  virtual at::ScalarType result_dtype(int /*output*/, at::ScalarType common) const {
    return common;
  }
  virtual void check_scalars(const Call&, Arguments) const {}
  virtual Tensors save(const Outputs& outputs, Arguments arguments) const = 0;
  virtual Tensors backward(const Backward& pass) const = 0;

  virtual void do_without(const NoKernel& missing) const {
    TORCH_WARN_ONCE("add2 leaves a call to torch, for want of a kernel. ", missing.what());
  }

 private:
  static bool needs_grad(Arguments arguments) {
    return !arguments.all([](auto& x) { return !add2::needs_grad(x); });
  }

  bool try_write(Arguments arguments, const Argument& out, bool in_place) const {
    const auto common = kernel_dtype(arguments);
    if (!common || (!in_place && !may_run_kernel(out.tensor))) return false;
    const Call call(name(in_place), arguments.inputs, *common, &out);
    check(call, arguments);
    if (call.may_race()) return false;
    try {
      if (!in_place || !needs_grad(arguments)) return write(call, arguments), true;
      // mark_dirty would object to a leaf only after it had been overwritten.
      torch::autograd::check_inplace(out.tensor, /*requires_grad=*/true);
      if (schema.has_backward && !schema.saves)
        return run_with_node(arguments, *common, true), true;
    } catch (const NoKernel& missing) {
      do_without(missing);
      return false;
    }
    // The gradient may need what is about to be overwritten.
    Tensors kept;
    kept.reserve(arguments.inputs.size());
    c10::SmallVector<Argument, 4> inputs;
    for (const auto& [name, input, is_number, is_mask] : arguments.inputs) {
      inputs.push_back(
          {name, kept.emplace_back(input.is_alias_of(out.tensor) ? input.clone() : input)});
    }
    out.tensor.copy_(this->call({inputs, arguments.scalars})[0]);
    return true;
  }

  struct Pending {
    const Operation& operation;  // Lives as long as the process, as torch's operators do.
    Arguments arguments;
    at::ScalarType common;
    bool in_place;
  };

  struct Node : torch::autograd::Function<Node> {
    static constexpr bool is_traceable = true;

    static Tensors forward(torch::autograd::AutogradContext* ctx, at::TensorList inputs,
                           const Pending* pending) {
      const auto& [operation, arguments, common, in_place] = *pending;
      Outputs outputs;
      if (in_place) {
        const at::AutoDispatchBelowADInplaceOrView mark_dirty_bumps_the_version;
        const Argument* out = &arguments.inputs[0];
        operation.write(Call(operation.name(true), arguments.inputs, common, out), arguments);
        ctx->mark_dirty({outputs.emplace_back(inputs[0])});
      } else {
        outputs = operation.run(arguments, common);
      }
      ctx->set_materialize_grads(false);
      if (operation.schema.saves) ctx->save_for_backward(operation.save(outputs, arguments));

      // Only what is unusual is written down: each entry costs a tenth of a small call.
      auto& notes = ctx->saved_data;
      notes["operation"] = int64_t{reinterpret_cast<intptr_t>(&operation)};
      if (const int64_t numbers = arguments.numbers()) notes["numbers"] = numbers;
      for (size_t i = 0; i < arguments.scalars.size(); ++i) {
        const auto& [name, fallback] = operation.schema.scalars[i];
        const at::Scalar& scalar = arguments.scalars[i];
        if (!scalar.isIntegral(true) || scalar.toLong() != fallback) notes[name] = scalar;
      }
      if (c10::isComplexType(common)) {
        int64_t real = 0;
        for (size_t i = 0; i < inputs.size(); ++i) real |= int64_t{!inputs[i].is_complex()} << i;
        notes["real"] = real;
      }
      return {outputs.begin(), outputs.end()};
    }

    static Tensors backward(torch::autograd::AutogradContext* ctx, Tensors grads) {
      const auto note = [&](const char* name, int64_t fallback = 0) {
        const auto found = ctx->saved_data.find(name);
        return found == ctx->saved_data.end() ? at::Scalar(fallback) : found->second.toScalar();
      };
      const auto& operation = *reinterpret_cast<const Operation*>(note("operation").toLong());
      const size_t count = operation.schema.inputs.size();
      const auto defined =
          std::find_if(grads.begin(), grads.end(), [](auto& x) { return x.defined(); });
      if (defined == grads.end()) return Tensors(count + 1);
      for (Tensor& grad : grads) grad = grad.defined() ? grad : at::zeros_like(*defined);

      c10::SmallVector<at::Scalar, 2> scalars;
      for (const auto& [name, fallback] : operation.schema.scalars)
        scalars.push_back(note(name, fallback));
      uint32_t needed = 0;
      for (size_t i = 0; i < count; ++i) needed |= uint32_t{ctx->needs_input_grad(i)} << i;
      const Tensors saved = ctx->get_saved_variables();
      Tensors result =
          operation.backward({grads, saved, scalars, needed, uint32_t(note("numbers").toLong())});

      const int64_t real = note("real").toLong();
      for (size_t i = 0; i < count; ++i) {
        if (real >> i & 1 && result[i].defined() && result[i].is_complex())
          result[i] = at::real(result[i]);
      }
      result.emplace_back();  // For `pending`.
      return result;
    }
  };

  Outputs run_with_node(Arguments arguments, at::ScalarType common, bool in_place) const {
    c10::SmallVector<Tensor, 4> inputs;
    for (const Argument& input : arguments.inputs) inputs.push_back(input.tensor);
    const Pending pending{*this, arguments, common, in_place};
    Tensors outputs = Node::apply(at::TensorList(inputs), &pending);
    return {std::make_move_iterator(outputs.begin()), std::make_move_iterator(outputs.end())};
  }

  std::string in_place_name_;
};

}  // namespace add2
