#include "executor.h"

#include "../python/arguments.h"
#include "../verify/own_data.h"
#include "fallback.h"
#include "kernel_check.h"

namespace add2::fuse {
namespace {

// A program whose sizes are ever new would fill the cache without end.
constexpr size_t kMaxCachedPlans = 4096, kMaxCachedKeyWords = 4 << 20;

bool has_write(const Nodes& roots) {
  return std::any_of(roots.begin(), roots.end(),
                     [](auto& root) { return root->step && root->step->target; });
}

// The roots that need none of the writes, and so can be computed before them.
Nodes before_writes(Nodes roots) {
  const auto is_later = [](const NodePointer& root) {
    return !root->step || root->step->follows_write();
  };
  roots.erase(std::remove_if(roots.begin(), roots.end(), is_later), roots.end());
  return roots;
}

// One operator gains from a kernel of its own only if torch's is slow: on large operands that are
// not dense. enable() has those kernels built already.
bool is_for_torch(const Step& step) {
  const Invocation& call = *step.invocation;
  if (call.is_primitive() || step.pending_argument()) return false;
  if (call.is_rowwise() || std::holds_alternative<Gather>(step.formula)) {
    const auto is_large = [](auto& x) { return x.layout.numel() > cuda::tuning::kCompiledAbove; };
    return !call.gains_alone ||
           (minds_speed() && std::none_of(step.operands.begin(), step.operands.end(), is_large));
  }
  const auto lies_as_result = [&](const Operand& x) {
    return x.layout.sizes == step.result.sizes && x.layout.strides == step.result.strides;
  };
  const bool is_dense = std::holds_alternative<Pointwise>(step.formula) &&
                        std::all_of(step.operands.begin(), step.operands.end(), lies_as_result);
  return is_dense || step.result.numel() <= cuda::tuning::kCompiledAbove ||
         step.stream.device().is_cpu() || settings.is_on_gpus;
}

char* memory_of(const Node& node) {
  return static_cast<char*>(const_cast<void*>(node.storage.data()));
}

}  // namespace

void Executor::compute(Nodes roots) {
  sort_by_order(roots);
  if (roots.size() == 1) return compute_together(std::move(roots));
  std::exception_ptr first_error;
  for (const Nodes& family : families_of(roots)) {
    try {
      if (has_write(family)) {
        compute_together(family);
        // Only the writes are still steps. Their inputs are freed before the next family allocates.
        for (const NodePointer& root : family) {
          if (root->step) root->step->operands.clear();
        }
      } else if (!first_error) {
        compute_reads(family);
      }
    } catch (...) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

void Executor::forget() { plans_.clear(), key_words_ = 0, KernelCache::get().forget(); }

// No kernel could store more results at once, and planning more at once would be quadratic.
void Executor::compute_reads(c10::ArrayRef<NodePointer> roots) {
  for (size_t first = 0; first < roots.size(); first += kMaxOperands) {
    const size_t count = std::min<size_t>(kMaxOperands, roots.size() - first);
    for (Nodes& alike : by_layout(roots.slice(first, count))) compute_together(std::move(alike));
  }
}

void Executor::compute_together(Nodes roots) {
  const bool writes = has_write(roots);
  try {
    if (writes && roots.size() > kMaxOperands) compute_reads(before_writes(roots));
    do {
      roots.erase(std::remove_if(roots.begin(), roots.end(), [](auto& x) { return !x->step; }),
                  roots.end());
    } while (!roots.empty() && !advance(roots));
  } catch (...) {
    for (const NodePointer& root : writes ? roots : Nodes()) {
      if (root->step) root->step->fail("an earlier step failed, and its inputs may be gone");
    }
    throw;
  }
}

// Computes the roots and returns true, or else computes something that they need first.
bool Executor::advance(const Nodes& roots) {
  const auto compute_first = [&](Node& node) {
    return compute_together({node.shared_from_this()}), false;
  };
  for (size_t i = 0; roots.size() > 1 && i < roots.size(); ++i) {
    if (roots[i]->step->grid()) return compute_first(*roots[i]);
  }
  const Step& first = *roots[0]->step;
  const OnStream on_stream(first.stream);
  if (roots.size() == 1 && is_for_torch(first))
    return fall_back(roots, Log::Left::Reason::Alone), true;
  // An operator's check is about the kernels that its steps fall back on.
  if (KernelCache::get().lacks_kernel) {
    if (!first.grid()) return fall_back(roots), true;
    if (first.pending_argument()) return compute_first(*first.pending_argument());
  }

  Subgraph graph(roots);
  const std::shared_ptr<const CachedPlan> plan = plan_for(roots, graph);
  switch (plan->outcome) {
    case Schedule::Outcome::NeedsNode: return compute_first(*graph.nodes[plan->needed]);
    case Schedule::Outcome::Overlaps:
      if (compute_apart_from_writes(roots)) return false;
      [[fallthrough]];
    case Schedule::Outcome::ForTorch: return fall_back(roots, Log::Left::Reason::Overlapping), true;
    case Schedule::Outcome::Kernels: break;
  }
  if (!first.grid()) {
    if (!plan->is_ready || !launch(roots, graph, *plan)) fall_back(roots);
    return true;
  }
  // A grid reduction falls back on its kernel for stored terms. That is also the one which a
  // verification has compared with torch.
  if ((!plan->is_ready || is_verifying(first.stream.device())) && first.pending_argument())
    return compute_first(*first.pending_argument());
  totals.count_kernel(plan->bytes);
  return launch_reduction(first, graph, plan->launches[0]), true;
}

// A stencil reads the neighbours of what it writes, perhaps through a copy that is still pending.
// Once that copy is stored, the write has a kernel like any other. Failing that, the new values are
// stored, and then copied in. Returns whether anything could be computed.
bool Executor::compute_apart_from_writes(const Nodes& roots) {
  Nodes first = before_writes(roots);
  for (size_t i = 0; first.empty() && i < roots.size(); ++i) {
    Node* const argument = roots[i]->step->pending_argument();
    if (argument && !argument->step->follows_write()) first.push_back(argument->shared_from_this());
  }
  compute_reads(first);
  return !first.empty();
}

std::shared_ptr<const Executor::CachedPlan> Executor::plan_for(const Nodes& roots,
                                                               Subgraph& graph) {
  const at::IntArrayRef key(graph.key);
  size_t hash = 0;
  for (const int64_t fact : key) hash = ((hash << 5 | hash >> 59) ^ fact) * 0x9E3779B97F4A7C15;
  if (const auto found = plans_.find(hash);
      !log && found != plans_.end() && key == found->second->key)
    return found->second;

  ++plans_made;
  const Schedule schedule(roots);
  const auto plan = std::make_shared<CachedPlan>(CachedPlan{key.vec(), schedule.outcome});
  if (log) log->add(schedule, roots);
  if (schedule.outcome == Schedule::Outcome::NeedsNode) {
    plan->needed =
        std::find(graph.nodes.begin(), graph.nodes.end(), schedule.needed) - graph.nodes.begin();
    // The key says nothing of the nodes behind a grid reduction.
    if (plan->needed == int(graph.nodes.size()))
      return graph.nodes.push_back(schedule.needed), plan;
  }
  const Step& first = *roots[0]->step;
  const at::Device device = first.stream.device();
  const auto data_of = [&](int node) {
    return graph.nodes[node]->step ? kIotaAddress : memory_of(*graph.nodes[node]);
  };
  for (size_t i = 0; schedule.outcome == Schedule::Outcome::Kernels && i < schedule.groups.size();
       ++i) {
    const FusionGroup& group = schedule.groups[i];
    const Launch& launch = plan->launches.emplace_back(group, graph);
    const auto request = [&] { return request_for(group, first.grid() ? &first : nullptr); };
    plan->is_ready &=
        KernelCache::get().is_ready(launch.program(), launch.bind_plan(data_of), device, request);
    plan->bytes += bytes_moved(group, first);
    if (log) log->add(launch.program(), group, first);
  }
  if (!plan->is_ready) return plan;
  for (size_t i = 1; log && i <= plan->launches.size(); ++i) log->kernels.end()[-i].has_run = true;
  if (plans_.size() >= kMaxCachedPlans || key_words_ >= kMaxCachedKeyWords)
    plans_.clear(), key_words_ = 0;
  key_words_ += key.size();
  return plans_[hash] = plan;
}

// Returns false, and does nothing, if there is no memory for the results.
bool Executor::launch(const Nodes& roots, const Subgraph& graph, const CachedPlan& plan) {
  const at::Device device = roots[0]->step->stream.device();
  c10::SmallVector<at::DataPtr, 4> results;
  results.resize(roots.size());
  try {
    for (size_t i = 0; i < roots.size(); ++i) {
      const Step& step = *roots[i]->step;
      step.note_gain();
      if (step.target) step.target->node->storage.mutable_data();  // Ends any copy-on-write.
      if (!step.target) results[i] = allocator_of(device)->allocate(step.result.bytes());
    }
  } catch (const c10::Error&) {
    return false;  // The fallback still makes the writes before the step that fails.
  }
  const auto data_of = [&](size_t node) {
    return node < roots.size() ? static_cast<char*>(results[node].get())
                               : memory_of(*graph.nodes[node]);
  };
  const auto launch_all = [&] {
    const auto profiled = python::profile("fuse", {});
    for (const Launch& launch : plan.launches) {
      launch.program().launch(launch.bind_plan(data_of), launch.bind_numbers(graph, data_of),
                              device);
      totals.count_kernel(&launch == plan.launches.begin() ? plan.bytes : 0);
    }
  };
  if (is_verifying(device))
    return compare_with_torch(
               roots, [&](size_t i) { return std::move(results[i]); }, launch_all),
           true;
  launch_all();
  for (size_t i = 0; i < roots.size(); ++i) {
    if (!roots[i]->step->target) storages.settle(roots[i], std::move(results[i]));
  }
  return true;
}

// The program goes on with torch's results. `result(i)` gives up the memory of our root i.
void Executor::compare_with_torch(const Nodes& roots, c10::function_ref<at::DataPtr(size_t)> result,
                                  c10::function_ref<void()> launch_all) {
  std::vector<Tensor> written;
  std::vector<Layout> layouts;
  for (const NodePointer& root : roots) {
    if (const auto& target = root->step->target)
      written.push_back(target->layout.on(target->node->storage));
    layouts.push_back(root->step->result);
  }
  const auto with_results = [&](const auto& storage_of) {
    std::vector<Tensor> all = written;
    for (size_t i = 0; i < roots.size(); ++i) {
      if (!roots[i]->step || !roots[i]->step->target) all.push_back(layouts[i].on(storage_of(i)));
    }
    return all;
  };
  const auto ours = [&] {
    launch_all();
    return with_results([&](size_t i) { return storage_around(result(i), layouts[i].bytes()); });
  };
  const auto torchs = [&] {
    run_unfused(storages, roots);
    return with_results([&](size_t i) { return roots[i]->storage; });
  };
  compare_runs(written, ours, torchs, steps_behind(roots));
}

void Executor::launch_reduction(const Step& step, const Subgraph& graph, const Launch& launch) {
  using Kind = GridKernel::Word::Kind;
  const GridReduction kernel = std::get<GridReduction>(step.formula);
  const at::Device device = step.stream.device();
  step.note_gain();
  c10::SmallVector<at::DataPtr, 4> results;
  for (const auto& [node, layout] : kernel->results)
    results.push_back(allocator_of(device)->allocate(layout.bytes()));
  GridLaunch grid{{kernel->blocks, kernel->threads}, {}};
  static_assert(std::tuple_size_v<decltype(grid.words)> == GridKernel::kMaxWords);
  for (size_t i = 0; i < kernel->words.size(); ++i) {
    const auto [kind, value] = kernel->words[i];
    if (kind == Kind::Written) step.operands[value].node->storage.mutable_data();
    grid.words[i] = kind == Kind::Bits     ? value
                    : kind == Kind::Result ? uintptr_t(results[value].get())
                                           : uintptr_t(memory_of(*step.operands[value].node)) +
                                                 step.operands[value].layout.begin();
  }
  const auto data_of = [&](int node) { return memory_of(*graph.nodes[node]); };
  const Plan& plan = launch.bind_plan(data_of);
  if (KernelCache::get().must_launch(launch.program(), plan, device)) {
    const auto profiled = python::profile("fuse", {});
    launch.program().launch(grid, plan, launch.bind_numbers(graph, data_of), device);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (const NodePointer node = kernel->results[i].first.lock())
      storages.settle(node, std::move(results[i]));
  }
}

void Executor::fall_back(const Nodes& roots, std::optional<Log::Left::Reason> reason) {
  if (roots.size() > 1 || roots[0]->step->depth > 1) {
    for (const NodePointer& node : steps_behind(roots)) {
      if (node->step && node->step->grid()) compute_together({node});
    }
  }
  Nodes rest = roots;
  rest.erase(std::remove_if(rest.begin(), rest.end(), [](auto& x) { return !x->step; }),
             rest.end());
  if (log && reason) log->add(rest, *reason);
  run_unfused(storages, rest);
}

bool is_ready_for_batches(Program& program, const FusionGroup& group, at::Device device) {
  const auto plan = std::make_unique<Plan>(DType::Float64);
  for (const auto* side : {&group.outputs, &group.inputs}) {
    for (const Access& x : *side) plan->add_input(kIotaAddress, *engine_dtype(x.dtype));
  }
  plan->outputs = group.outputs.size();
  plan->make_dense(1);
  const Batch one{std::vector<char*>(plan->operands, kIotaAddress), {1}};
  if (device.is_cuda()) plan->batch = &one;
  return KernelCache::get().is_ready(program, *plan, device, [&] { return request_for(group); });
}

}  // namespace add2::fuse
