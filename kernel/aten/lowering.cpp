#include "lowering.h"

#include <ATen/ExpandUtils.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include "../verify/own_data.h"
#include "../verify/probes.h"

namespace add2::fuse {
namespace {

struct RegimeVerdict {
  Verdict verdict;
  int64_t postponed_at = -1;  // The kernel cache's count of changes.
};

using RegimeVerdicts = std::map<Lowering::Regime, RegimeVerdict>;

std::map<const c10::FunctionSchema*, RegimeVerdicts>& verdicts_by_operator() {
  static auto& only = *new std::map<const c10::FunctionSchema*, RegimeVerdicts>;
  return only;
}

// Such as a permuted bias that a whole batch shares.
bool is_small_with_strided_rows(const Tensor& x, const Step& step) {
  constexpr int64_t kFewestElements = 1 << 14;
  return x.dim() > 1 && x.stride(-1) > 1 && x.size(-1) > 1 && (x.is_cuda() || cpu_plays_gpu) &&
         std::holds_alternative<Pointwise>(step.formula) && step.result.strides.back() == 1 &&
         step.result.numel() >= std::max(4 * x.numel(), kFewestElements);
}

}  // namespace

bool Lowering::lower() {
  if (overload.target >= 0 && arguments[overload.target].isTensor()) {
    target = &tensor(overload.target);
    if (!is_recordable(*target) || may_overlap_itself(*target)) return false;
    if (target->is_inference() && !c10::InferenceMode::is_enabled()) return false;
    device = target->device();
  }
  return overload.lower(*this);
}

bool Lowering::record() {
  if (raises()) call->is_refused = true;
  const bool is_lowered = lower();
  if (raises()) call->is_refused = false;
  if (!is_lowered || !step) {
    if (is_lowered && !primitive_ && current_site) current_site->note_gain();
    return is_lowered;
  }
  // The copies are inlined, and so cost nothing, unless a kernel that goes row by row needs them.
  for (size_t i = 0; i < operands.size(); ++i) {
    const Tensor& x = *operands[i].second;
    if (is_small_with_strided_rows(x, *step))
      replace_operand(i, recorded([&] { return x.contiguous(); }));
  }
  const bool is_primitive = kind == Invocation::Kind::Primitive;
  const auto invocation =
      invocation_of(overload.op, kind, is_primitive ? Arguments() : arguments, overload.target);
  invocation->gains_alone = gains_alone;
  totals.operators += is_primitive && mode == Mode::None;
  step->caller = call, step->invocation = invocation;
  return finish({Tape::get().record(std::move(step), operands, target, /*holds_writes=*/raises())});
}

const Tensor& Lowering::optional(int i) const {
  static const Tensor kAbsent;
  return has(i) ? tensor(i) : kAbsent;
}

bool Lowering::is_last_dim(int i, const Tensor& of) const {
  return arguments[i].toInt() == -1 || arguments[i].toInt() == of.dim() - 1;
}

bool Lowering::is_vector(int i, const Tensor& of, int dim,
                         std::optional<at::ScalarType> dtype) const {
  return has(i) && is_dense_float(tensor(i)) && tensor(i).device() == of.device() &&
         tensor(i).scalar_type() == dtype.value_or(of.scalar_type()) && of.dim() > 1 &&
         tensor(i).sizes() == at::IntArrayRef(of.size(dim));
}

// ---- A single step

bool Lowering::add_operand(int argument, const Tensor& tensor) {
  if (!is_recordable(tensor) || tensor.device() != device.value_or(tensor.device())) return false;
  device = tensor.device();
  operands.emplace_back(argument, &tensor);
  return true;
}

void Lowering::replace_operand(size_t i, Tensor equal) {
  operands[i].second = &replacements_.emplace_front(std::move(equal));
}

bool Lowering::broadcast(at::DimVector& shape, at::IntArrayRef sizes) const {
  if (at::IntArrayRef(shape) == sizes) return true;
  if (shape.empty()) return shape.assign(sizes.begin(), sizes.end()), true;
  for (size_t d = 1; !raises() && d <= std::min(shape.size(), sizes.size()); ++d) {
    const int64_t a = shape.end()[-d], b = sizes.end()[-d];
    if (a != b && a != 1 && b != 1) return false;
  }
  shape = at::infer_size_dimvector(shape, sizes);
  return true;
}

bool Lowering::make(decltype(Step::formula) formula, Layout result) {
  step.reset(new Step{std::move(formula), std::move(result), current_stream(*device)});
  return true;
}

bool Lowering::write(Pointwise formula, at::IntArrayRef shape) {
  TORCH_CHECK(!raises() || overload.target > 0 || target->sizes() == shape, "output with shape ",
              target->sizes(), " doesn't match the broadcast shape ", shape);
  if (target->sizes() != shape) return false;
  const Layout written = Layout::of(*target);
  for (const auto& [argument, tensor] : operands) {
    if (tensor == target || !storage_of(*tensor).is_alias_of(storage_of(*target))) continue;
    const Layout read = Layout::of(*tensor);
    if (!written.is_same(read) && written.may_overlap(read)) return false;
  }
  const at::IntArrayRef strides = written.is_dense() ? written.strides : at::IntArrayRef();
  return make(std::move(formula), Layout::dense(written.dtype, shape, strides));
}

// ---- Checks

bool Lowering::is_verified(Regime regime, c10::function_ref<torch::jit::Stack()> probe,
                           bool is_expected) {
  return verdict_on(std::move(regime), probe, nullptr, is_expected);
}

bool Lowering::is_verified_against(Regime regime, c10::function_ref<torch::jit::Stack()> probe,
                                   Reference torchs) {
  return verdict_on(std::move(regime), probe, torchs, /*is_expected=*/false);
}

bool Lowering::verdict_on(Regime regime, c10::function_ref<torch::jit::Stack()> probe,
                          Reference torchs, bool is_expected) {
  constexpr size_t kMostRegimes = 256;  // Images of ever new sizes would never repay their checks.
  if (is_probe_) return true;
  Tape::check_may_run();
  const Tensor& first = tensor(0);
  regime.append({int(first.scalar_type()), first.get_device()});
  RegimeVerdicts& verdicts = verdicts_by_operator()[&overload.op.schema()];
  if (verdicts.size() >= kMostRegimes && !verdicts.count(regime)) return false;
  auto& [verdict, postponed_at] = verdicts[regime];
  if (verdict.agrees() && !is_alone && is_verifying(first.device())) check_own_arguments(torchs);
  if (verdict.state() != Verdict::State::Unchecked) return verdict.agrees();

  if (current_site) current_site->note_gain();  // The site has not had its chance yet.
  KernelCache& kernels = KernelCache::get();
  kernels.poll(/*has_waited=*/true);
  if (postponed_at == kernels.changes()) return false;
  Tape::get().run({});  // The program's own steps must not run inside the check.
  if (!is_capturing(first.device())) postponed_at = kernels.changes();
  const auto on_verdict =
      c10::make_scope_exit([&known = verdict] { Path::epoch += known.agrees(); });
  return verdict.settle(
      first.device(), [&] { return complaint_about(probe(), torchs); }, is_expected);
}

// torch could not run the steps of this call one by one, so the call is checked as a whole.
void Lowering::check_own_arguments(Reference torchs) const {
  const BelowEverything below;
  const Watching paused(false);
  torch::jit::Stack own = arguments.vec();
  for (size_t i = 0; i < own.size(); ++i) {
    if (!has(i)) continue;
    Tape::get().flush_for({&tensor(i)}, {});
    const Tensor alias = Layout::of(tensor(i)).on(tensor(i).storage());
    own[i] = overload.writes >> i & 1 ? (InMode(Mode::Comparing), alias.clone()) : alias;
  }
  try {
    const std::string line = users_line();
    const InMode comparing(Mode::Comparing);
    TORCH_CHECK(complaint_about(std::move(own), torchs).empty(), "add2's kernels for ",
                name_of(overload.op), " gave other bits than torch, for ", describe(tensor(0)),
                ", ", line.empty() ? "in a backward pass" : "at " + line);
  } catch (Postponed) {  // A later call will find its kernels compiled.
  }
}

std::string Lowering::complaint_about(torch::jit::Stack probe, Reference torchs) const {
  const auto apart_from_sites = scoped<Site*>(current_site, nullptr);
  const auto unlogged = scoped<Log*>(log, nullptr);
  const torch::jit::Stack given = probe;
  const auto is_written = [&](size_t i) {
    return overload.writes >> i & 1 && given[i].isTensor() && given[i].toTensor().defined();
  };
  torch::jit::Stack copies = probe;
  for (size_t i = 0; i < probe.size(); ++i) {
    if (is_written(i)) copies[i] = probe[i].toTensor().clone();
  }
  Lowering ours(overload, copies, nullptr);
  ours.is_probe_ = true;
  at::Generator generator;
  if (torchs) {
    generator = at::detail::getCUDAHooks().getNewGenerator(tensor(0).get_device());
    generator.set_current_seed(0x9E3779B97F4A7C15), generator.set_offset(uint64_t{0xFFFFFFFF} * 4);
    ours.generator = generator.clone();
  }
  bool lacks_kernel = false, is_lowered;
  {
    const auto noting = scoped(KernelCache::get().lacks_kernel, &lacks_kernel);
    is_lowered = ours.record();
    Tape::get().must_run_at_once([] { return false; });
    Tape::get().compute(ours.results, std::move(ours.due));
  }
  if (lacks_kernel) throw Postponed();

  torchs ? torchs(probe, generator) : overload.op.callBoxed(probe);
  bool agrees = is_lowered && (!torchs || generator.get_offset() == ours.generator->get_offset());
  for (size_t i = 0; agrees && i < ours.results.size(); ++i) {
    if (ours.results[i].defined())
      agrees = difference(ours.results[i], probe[i].toTensor(), /*is_probe=*/true).empty();
  }
  for (size_t i = 0; agrees && i < given.size(); ++i) {
    if (is_written(i))
      agrees = have_same_bits(copies[i].toTensor(), given[i].toTensor(), /*is_probe=*/true);
  }
  return agrees ? ""
                : "add2: a kernel for " + name_of(overload.op) +
                      " differs from torch, and steps aside";
}

void forget_verdicts() { verdicts_by_operator().clear(); }

// ---- Primitives

void Lowering::read_into(Value* values, c10::ArrayRef<const Tensor*> tensors) {
  Tape::Tensors present;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i]->defined()) present.emplace_back(i, tensors[i]);
  }
  device = present[0].second->device();
  Tape::get().prepare(present, current_stream(*device), /*makes_writes=*/true);
  for (const auto& [i, tensor] : present) values[i] = Tape::get().read(*tensor, i);
}

Value Lowering::add_primitive(decltype(Step::formula) formula, Layout result,
                              c10::SmallVector<Operand, 2> operands, int output) {
  if (!primitive_) primitive_ = invocation_of(overload.op, Invocation::Kind::Primitive, {});
  std::unique_ptr<Step> made(new Step{std::move(formula), result, current_stream(*device),
                                      primitive_, std::move(operands)});
  made->output = output, made->caller = call;
  return {Tape::get().add(std::move(made)), std::move(result)};
}

Value Lowering::map(const char* functor, Layout result, std::initializer_list<Term> inputs,
                    bool is_costly) {
  Pointwise formula{functor, at::kFloat, result.dtype == at::kBool ? at::kBool : at::kFloat};
  formula.is_costly = is_costly;
  c10::SmallVector<Operand, 2> operands;
  for (const Term& input : inputs) {
    if (const Value* const value = std::get_if<Value>(&input)) {
      formula.inputs.push_back({int(operands.size()), value->layout.dtype == at::kBool});
      operands.push_back({*value, int(operands.size())});
    } else if (const Number* const number = std::get_if<Number>(&input)) {
      formula.inputs.push_back({*number, /*is_uncast=*/true});
    } else {
      formula.inputs.push_back({Position(), /*is_uncast=*/true});
    }
  }
  return add_primitive(std::move(formula), std::move(result), std::move(operands), 0);
}

c10::SmallVector<Value, 3> Lowering::reduce(GridKernel given, c10::ArrayRef<Value> terms,
                                            c10::ArrayRef<Word> words) {
  using Kind = GridKernel::Word::Kind;
  const auto kernel = std::make_shared<GridKernel>(std::move(given));
  c10::SmallVector<Operand, 2> operands;
  const auto add_operand = [&](const Value& value) -> uint64_t {
    return operands.push_back({value, int(operands.size())}), operands.size() - 1;
  };
  for (const Value& term : terms) add_operand(term);
  kernel->terms = terms.size();
  bool writes = false;
  for (const Word& word : words) {
    GridKernel::Word& made = kernel->words.emplace_back(GridKernel::Word{Kind::Bits, 0});
    if (const Layout* const layout = std::get_if<Layout>(&word)) {
      made = {Kind::Result, kernel->results.size()};
      kernel->results.emplace_back(std::weak_ptr<Node>(), *layout);
    } else if (const Value* const value = std::get_if<Value>(&word)) {
      if (value->node) made = {Kind::Read, add_operand(*value)};
    } else if (const Written* const written = std::get_if<Written>(&word)) {
      if (!written->tensor->defined()) continue;
      const Value memory{std::make_shared<Node>(), Layout::of(*written->tensor)};
      memory.node->storage = written->tensor->storage();
      made = {Kind::Written, add_operand(memory)}, writes = true;
    } else {
      const double* const real = std::get_if<double>(&word);
      made.value = real ? bit_cast<uint64_t>(*real) : std::get<int64_t>(word);
    }
  }
  c10::SmallVector<Value, 3> values;
  for (auto& [node, layout] : kernel->results) {
    values.push_back(add_primitive(kernel, layout, operands, values.size()));
    node = values.back().node;
  }
  if (writes) due.push_back(values[0].node);
  return values;
}

bool Lowering::finish(std::initializer_list<Value> values) {
  totals.operators += primitive_ && mode == Mode::None;
  for (const Value& value : values)
    results.push_back(value.node ? Tape::get().make_lazy(value.node) : Tensor());
  return true;
}

// ---- What lowerings ask about tensors

bool is_recordable(const Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0 || tensor.is_complex()) return false;
  if (is_wrapped_number(tensor)) return false;
  return LazyTensor::of(tensor) ||
         (is_plain(tensor) && bytes_needed(tensor) <= bytes_held(tensor) &&
          is_aligned(tensor, tensor.element_size()));
}

bool is_gpu_float(const Tensor& tensor) {
  return is_recordable(tensor) && tensor.is_cuda() && tensor.is_floating_point() &&
         tensor.scalar_type() != at::kDouble;
}

bool is_aligned(const Tensor& tensor, int bytes) {
  const uintptr_t base = uintptr_t(storage_of(tensor).data());
  return ((base + tensor.storage_offset() * tensor.element_size()) & (bytes - 1)) == 0;
}

bool is_cpu_scalar_operand(const Rule& rule, Arguments arguments) {
  if (!(rule.traits & kKeepsPrecision) || !arguments[0].isTensor() || !arguments[1].isTensor())
    return false;
  const Tensor &self = arguments[0].toTensor(), &other = arguments[1].toTensor();
  return other.is_cpu() && other.dim() == 0 && self.is_cuda() && self.dim() > 0 &&
         self.is_floating_point() &&
         (other.is_floating_point() || other.scalar_type() == at::kLong) && is_recordable(other);
}

at::DimVector preserved_strides(const Tensor& model) {
  return model.is_non_overlapping_and_dense()
             ? at::DimVector(model.strides())
             : at::DimVector(at::infer_dense_strides(model.sizes(), model.strides()));
}

Processors Processors::of([[maybe_unused]] at::Device device) {
  int count = 0, threads = 0;
#ifdef ADD2_WITH_CUDA
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device.index());
  cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, device.index());
#endif
  return {count, threads};
}

Value viewed(Value value, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset) {
  offset += value.layout.offset;
  value.layout = Layout::dense(value.layout.dtype, sizes, strides);
  value.layout.offset = offset;
  return value;
}

at::DimVector smallest_alike(at::DimVector sizes,
                             c10::function_ref<Lowering::Regime(at::IntArrayRef)> regime_of) {
  constexpr int64_t kSmall = 1 << 18, kPhase = 16;
  const Lowering::Regime regime = regime_of(sizes);
  for (size_t d = 0; d < sizes.size(); ++d) {
    for (at::DimVector half = sizes; c10::multiply_integers(sizes) > kSmall; sizes = half) {
      half[d] = sizes[d] > 3 * kPhase ? sizes[d] / (2 * kPhase) * kPhase + sizes[d] % kPhase
                                      : ceil_div(sizes[d], 2);
      if (half[d] < 3 || regime_of(half) != regime) break;
    }
  }
  return sizes;
}

Tensor values_like(const Tensor& model, at::IntArrayRef sizes, int which) {
  return probe_values(sizes, model.scalar_type(), which, /*has_edges=*/which == 0)
      .to(model.device());
}

}  // namespace add2::fuse
