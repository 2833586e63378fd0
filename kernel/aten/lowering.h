// One call of an ATen operator, on its way to becoming steps. Whatever is in doubt is declined:
// torch then runs the call, or raises its own error. A lowering launches nothing. It does one of:
//
//   - describe a single step, with make() or write(), which its caller records or launches;
//   - add primitives to the tape, with read(), map() and reduce(), once is_verified() allows it;
//   - add steps around row reductions, through rows.h;
//   - call other operators, inside recorded().
#pragma once

#include <forward_list>

#include "../defer/scope.h"
#include "../exec/invoke.h"
#include "table.h"

namespace add2::fuse {

using Results = c10::SmallVector<Tensor, 3>;

// A node's value as one step reads it. It has no node where an optional tensor is absent.
using Value = View;

// One input of a primitive.
using Term = std::variant<Value, Number, Position>;

// One of the program's tensors that a kernel updates. No work may be pending on it.
struct Written {
  const Tensor* tensor;
};

// A member of a grid reduction's first argument: a new result, an operand, or a number.
using Word = std::variant<Layout, Value, Written, int64_t, double>;

class Lowering {
 public:
  // `call` is null in a backward pass, and for a step that is not to be recorded.
  Lowering(const Overload& overload, Arguments arguments, Call* call)
      : overload(overload), arguments(arguments), call(call) {}

  // Returns false if the call is declined.
  bool lower();

  // The same, and it puts a single step on the tape.
  bool record();

  // ---- The arguments

  const Tensor& tensor(int i) const { return arguments[i].toTensor(); }
  bool has(int i) const { return i >= 0 && arguments[i].isTensor() && tensor(i).defined(); }
  const Tensor& optional(int i) const;  // Undefined if it is absent.
  bool is_last_dim(int i, const Tensor& of) const;

  // Whether argument i is a contiguous vector along one dimension of a tensor.
  bool is_vector(int i, const Tensor& of, int dim, std::optional<at::ScalarType> dtype = {}) const;

  // ---- A single step

  bool add_operand(int argument, const Tensor& tensor);
  // The step reads `equal` in place of operand i. It has the same values, and is cheaper to load.
  void replace_operand(size_t i, Tensor equal);
  bool is_on_cpu() const { return device->is_cpu() && !rounds_as_gpu; }
  bool broadcast(at::DimVector& shape, at::IntArrayRef sizes) const;
  bool make(decltype(Step::formula) formula, Layout result);
  bool write(Pointwise formula, at::IntArrayRef shape);

  // With it, a call whose shapes or dtypes are plainly wrong is an error at once.
  bool raises() const { return call && call->kind == Call::Kind::Rows; }

  // ---- Primitives

  // At the first call of each regime, this lowering must agree with torch on the arguments that
  // `probe` makes. Until its kernels have been compiled, the answer is no. A difference is worth a
  // warning unless it `is_expected` of some regimes.
  using Regime = c10::SmallVector<int64_t, 16>;
  bool is_verified(Regime regime, c10::function_ref<torch::jit::Stack()> probe,
                   bool is_expected = false);

  // The same, where `torchs` is to be called in the operator's place, with a generator of its own.
  using Reference = c10::function_ref<void(torch::jit::Stack&, const at::Generator&)>;
  bool is_verified_against(Regime regime, c10::function_ref<torch::jit::Stack()> probe,
                           Reference torchs);

  // All of a call's tensors must be read at once, and before its first step is added.
  template <class... Tensors>
  std::array<Value, sizeof...(Tensors)> read(const Tensors&... tensors) {
    std::array<Value, sizeof...(Tensors)> values;
    read_into(values.data(), {&tensors...});
    return values;
  }

  // The functor computes in float, and the result is rounded to its layout's dtype.
  Value map(const char* functor, Layout result, std::initializer_list<Term> inputs,
            bool is_costly = false);

  // Returns a value for each Layout among the words.
  c10::SmallVector<Value, 3> reduce(GridKernel kernel, c10::ArrayRef<Value> terms,
                                    c10::ArrayRef<Word> words);

  // Each of these gives the call its results, and returns true.
  bool finish(std::initializer_list<Value> values);
  bool finish(std::initializer_list<Tensor> tensors) { return results = tensors, true; }

  const Overload& overload;
  const Arguments arguments;
  Call* const call;
  bool is_alone = false;  // Under enable(), nothing comes before or after it.
  bool rounds_as_gpu = cpu_plays_gpu;
  std::optional<at::Generator> generator;  // In a check, it stands in for the call's own.

  // Of a single step.
  std::unique_ptr<Step> step;
  Tape::Tensors operands;
  const Tensor* target = nullptr;
  std::optional<at::Device> device;
  Invocation::Kind kind = Invocation::Kind::Whole;
  bool gains_alone = false;

  Results results;
  std::optional<std::vector<Tensor>> list_result;  // Of a `_foreach_` operator that has one.
  Nodes due;  // Steps that write the program's tensors, and so must be computed at once.

 private:
  void read_into(Value* values, c10::ArrayRef<const Tensor*> tensors);
  Value add_primitive(decltype(Step::formula) formula, Layout result,
                      c10::SmallVector<Operand, 2> operands, int output);
  bool verdict_on(Regime regime, c10::function_ref<torch::jit::Stack()> probe, Reference torchs,
                  bool is_expected);
  void check_own_arguments(Reference torchs) const;
  std::string complaint_about(torch::jit::Stack probe, Reference torchs) const;

  std::forward_list<Tensor> replacements_;  // Their addresses must not change.
  std::shared_ptr<const Invocation> primitive_;
  bool is_probe_ = false;
};

// ---- What lowerings ask about tensors

// Whether a step can read it.
bool is_recordable(const Tensor& tensor);

// Whether it is recordable, on a GPU, and in bf16, fp16 or fp32.
bool is_gpu_float(const Tensor& tensor);

inline bool is_dense_float(const Tensor& x) { return is_gpu_float(x) && x.is_contiguous(); }

// Of its first element. A lazy tensor's storage will be aligned to anything.
bool is_aligned(const Tensor& tensor, int bytes);

// Whether the second argument is a CPU tensor without dimensions, beside a GPU's floats. torch
// takes such a tensor as it would that number.
bool is_cpu_scalar_operand(const Rule& rule, Arguments arguments);

// The strides of `empty_like`.
at::DimVector preserved_strides(const Tensor& model);

// The GPU would be done with it before the host had recorded the steps.
inline bool is_small(const Tensor& x, int64_t millions = 2) {
  return minds_speed() && x.numel() < millions * cuda::tuning::kCompiledAbove;
}

// Some of torch's orders, and its random streams, depend on these.
struct Processors {
  static Processors of(at::Device device);

  int64_t count, threads_each;
};

// The operators that `body` calls are recorded like any that the program calls.
template <class Body>
auto recorded(const Body& body) -> decltype(body()) {
  const BelowEverything below;
  const Watching watching(mode == Mode::None);
  return body();
}

// The dtype's name in a kernel.
inline const char* spelled(at::ScalarType dtype) { return add2::name_of(*engine_dtype(dtype)); }

// The value, read with other sizes. No strides: contiguous. `offset` counts from the value's own.
Value viewed(Value value, at::IntArrayRef sizes, at::IntArrayRef strides = {}, int64_t offset = 0);

// Smaller sizes for a probe, for which `regime_of` gives the same.
at::DimVector smallest_alike(at::DimVector sizes,
                             c10::function_ref<Lowering::Regime(at::IntArrayRef)> regime_of);

// probe_values() with the dtype and device of a tensor. Input 0 has the edge values.
Tensor values_like(const Tensor& model, at::IntArrayRef sizes, int which);

// For the tests: every lowering is then checked anew.
void forget_verdicts();

}  // namespace add2::fuse
