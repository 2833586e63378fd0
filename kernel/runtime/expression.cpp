// add2.elementwise: each pass over an expression (its value, some of its gradients, its tangent) is
// an Operation. Python writes their sources, and registers what stands in for them in traced code.
#include <ATen/ExpandUtils.h>
#include <pybind11/functional.h>

#include "../python/function.h"
#include "../registry.h"
#include "generated.h"

namespace add2 {
namespace {

class Expression final : public Operation {
 public:
  // (the operands, a bit for each that is a number) -> the outputs.
  using Traced = std::function<Tensors(Tensors, uint32_t)>;
  // (a bit for each input) -> the pass that gives those inputs' gradients.
  using Gradient = std::function<Expression*(uint32_t)>;

  // The first `arity` operands are the expression's inputs. Only its value has a `gradient`.
  Expression(std::string name, std::vector<std::string> operands, size_t arity, int outputs,
             std::string source, std::string title, Traced traced, Gradient gradient)
      : Operation(schema_of(std::move(name), std::move(operands), outputs, bool(gradient))),
        arity_(arity),
        title_(std::move(title)),
        kernels_(std::move(source), Generated::Kind::Expression),
        traced_(std::move(traced)),
        gradient_(std::move(gradient)) {}

  // Any tensor will do, a fake one too. Numbers take no part, since the result is floating anyway.
  at::ScalarType result_dtype_for(Arguments arguments) const {
    c10::SmallVector<Argument, 8> tensors;
    const uint32_t numbers = arguments.numbers();
    for (size_t i = 0; i < arguments.inputs.size(); ++i) {
      const Argument& input = arguments.inputs[i];
      ADD2_CHECK(!input.tensor.is_complex(), name(), "`", input.name,
                 "` must be a real tensor or number");
      if (i < arity_ && !(numbers >> i & 1)) tensors.push_back(input);
    }
    if (tensors.empty()) return c10::get_default_dtype_as_scalartype();
    return common_dtype(tensors, Promotion::IntegersToFloat);
  }

  std::vector<Argument> arguments_of(const Tensors& operands, uint32_t numbers) const {
    std::vector<Argument> inputs;
    for (size_t i = 0; i < operands.size(); ++i) {
      inputs.push_back({schema.inputs.at(i).c_str(), operands[i], (numbers >> i & 1) != 0});
    }
    return inputs;
  }

  // The kernel of the registered operator.
  void run_into(const Tensors& outputs, const Tensors& operands, uint32_t numbers) const {
    const auto inputs = arguments_of(operands, numbers);
    for (const Argument& input : inputs) {
      ADD2_CHECK(is_plain(input.tensor), name(), "`", input.name,
                 "` must be a strided tensor on a device that add2 was built for, not ",
                 input.tensor.toString());
    }
    fill(outputs, Call(name(), inputs, result_dtype_for({inputs})), {inputs});
  }

  // A broadcast input's gradient is first written at full size, and then summed. So that only one
  // such is alive at a time, each gets a pass of its own; the other inputs share one.
  Tensors backward(const Backward& pass) const override {
    Tensors operands = pass.saved, gradients(arity_);
    const Tensor& grad = operands.emplace_back(pass.grads[0]);
    const auto run_pass = [&](uint32_t chosen) {
      const Expression& gradient = gradient_of(chosen);
      return gradient.call({gradient.arguments_of(operands, pass.numbers)});
    };
    uint32_t whole = 0;
    for (size_t i = 0; i < arity_; ++i) {
      if (!pass.needs(i)) continue;
      if (operands[i].sym_sizes() == grad.sym_sizes()) {
        whole |= 1u << i;
      } else {
        gradients[i] = at::sum_to(std::move(run_pass(1u << i)[0]), operands[i].sym_sizes());
      }
    }
    if (whole == 0) return gradients;
    const Outputs outputs = run_pass(whole);
    for (size_t i = 0, k = 0; i < arity_; ++i) {
      if (whole >> i & 1) gradients[i] = outputs[k++];
    }
    return gradients;
  }

 private:
  static Schema schema_of(std::string name, std::vector<std::string> operands, int outputs,
                          bool has_backward) {
    Schema schema{std::move(name), std::move(operands), {}, outputs};
    schema.takes_numbers = true;
    schema.has_backward = has_backward;
    return schema;
  }

  std::optional<at::ScalarType> promote(Arguments arguments) const override {
    return result_dtype_for(arguments);
  }

  void launch(const Plan& plan, const Call& call, Arguments) const override {
    try {
      kernels_.launch(plan, /*op=*/this, call.device());  // It has no state: any address will do.
    } catch (const NoKernel& missing) {
      throw std::runtime_error(title_ + " could not be compiled:\n" + missing.what());
    }
  }

  Outputs composite(Arguments arguments) const override {
    // torch would turn a tensor that is marked as a number back into one, on the way to Python.
    Tensors operands;
    for (const Argument& input : arguments.inputs) {
      operands.push_back(is_wrapped_number(input.tensor)
                             ? at::scalar_tensor(number_in(input.tensor), input.tensor.options())
                             : input.tensor);
    }
    const Tensors outputs = traced_(operands, arguments.numbers());
    return {outputs.begin(), outputs.end()};
  }

  Tensors save(const Outputs&, Arguments arguments) const override {
    Tensors saved;
    for (const Argument& input : arguments.inputs) saved.push_back(input.tensor);
    return saved;
  }

  const Expression& gradient_of(uint32_t chosen) const {
    std::atomic<Expression*>& known = gradients_[chosen];
    if (!known) known = gradient_(chosen);
    return *known;
  }

  size_t arity_;
  std::string title_;
  mutable Generated kernels_;
  Traced traced_;
  Gradient gradient_;
  mutable std::array<std::atomic<Expression*>, 128> gradients_{};  // For up to seven inputs.
};

const OnImport expressions(+[](py::module_& module) {
  // Never deleted: autograd graphs count on that.
  py::class_<Expression, std::unique_ptr<Expression, py::nodelete>>(module, "Expression",
                                                                    py::module_local())
      .def(py::init<std::string, std::vector<std::string>, size_t, int, std::string, std::string,
                    Expression::Traced, Expression::Gradient>())
      .def("function", [](const Expression& self) { return python::Function::of(self); })
      .def("result_dtype",
           [](const Expression& self, const Tensors& operands, uint32_t numbers) {
             return self.result_dtype_for({self.arguments_of(operands, numbers)});
           })
      .def("run_into", &Expression::run_into, py::call_guard<py::gil_scoped_release>())
      .def(
          "gradients",
          [](const Expression& self, const Tensors& inputs, const Tensor& grad, uint32_t needed,
             uint32_t numbers) { return self.backward({{grad}, inputs, {}, needed, numbers}); },
          py::call_guard<py::gil_scoped_release>());
});

}  // namespace
}  // namespace add2
