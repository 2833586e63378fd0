// Runs steps. The executor decides which results share a kernel, has the scheduler plan it, and
// launches it if the kernel cache has it compiled and verified. Otherwise torch runs the steps.
#pragma once

#include "../python/arguments.h"
#include "../runtime/mode.h"
#include "add2/cuda/tuning.h"
#include "log.h"

namespace add2::fuse {

// `data_of(node)` gives the start of that node's memory.
template <class DataOf>
void fill(Plan& plan, const FusionGroup& fused, const DataOf& data_of) {
  c10::SmallVector<const Access*, kMaxOperands> operands;
  for (const auto* side : {&fused.outputs, &fused.inputs}) {
    for (const Access& access : *side) {
      char* const data = data_of(access.node) + access.offset * c10::elementSize(access.dtype);
      side == &fused.outputs ? plan.add_output(data, *engine_dtype(access.dtype))
                             : plan.add_input(data, *engine_dtype(access.dtype));
      operands.push_back(&access);
    }
  }
  for (size_t d = fused.sizes.size(); d-- > 0;)
    plan.add_dim(fused.sizes[d], [&](int k) { return operands[k]->strides[d]; });
  finish(plan, fused.is_rowwise());
}

inline Domain domain_of(const NodePointer& root) {
  const Step& step = *root->step;
  const Access of = Access::of(root.get(), step.result);
  return {step.result.sizes,
          {{step.target ? Access::of(step.target->node.get(), step.target->layout) : of, of}}};
}

class Executor {
 public:
  Storages storages;
  KernelCache kernels;

  // If there is a write, the roots must hold every write and every reader of what is overwritten.
  void compute(Nodes roots) {
    sort_by_order(roots);
    if (roots.size() == 1) return compute_together(roots);
    std::exception_ptr first_error;
    for (const Nodes& family : families_of(roots)) {
      try {
        if (!has_write(family)) {
          if (!first_error) compute_reads(family);
          continue;
        }
        if (family.size() > kMaxOperands) compute_reads(before_writes(family));
        compute_together(family);
      } catch (...) {
        if (!first_error) first_error = std::current_exception();
      }
    }
    if (first_error) std::rethrow_exception(first_error);
  }

 private:
  static bool has_write(const Nodes& roots) {
    return std::any_of(roots.begin(), roots.end(),
                       [](auto& root) { return root->step && root->step->target; });
  }

  // The roots that need none of the writes, and so can be computed before them.
  static Nodes before_writes(Nodes roots) {
    const auto is_later = [](const NodePointer& root) {
      return !root->step || root->step->follows_write;
    };
    roots.erase(std::remove_if(roots.begin(), roots.end(), is_later), roots.end());
    return roots;
  }

  // No kernel could store more results at once, and planning more at once would be quadratic.
  void compute_reads(c10::ArrayRef<NodePointer> roots) {
    for (size_t first = 0; first < roots.size(); first += kMaxOperands) {
      const size_t count = std::min<size_t>(kMaxOperands, roots.size() - first);
      for (const Nodes& alike : by_layout(roots.slice(first, count))) compute_together(alike);
    }
  }

  // A stencil reads the neighbours of what it writes, perhaps through a copy that is still pending.
  // Once that copy is stored, the write has a kernel like any other. Failing that, the new values
  // are stored, and then copied in. Returns whether anything could be computed.
  bool compute_apart_from_writes(const Nodes& roots) {
    Nodes first = before_writes(roots);
    for (size_t i = 0; first.empty() && i < roots.size(); ++i) {
      Node* const argument = roots[i]->step->pending_argument();
      if (argument && !argument->step->follows_write) first.push_back(argument->shared_from_this());
    }
    compute_reads(first);
    return !first.empty();
  }

  // Roots belong together if they share a step, a large input, or memory that is written.
  static std::vector<Nodes> families_of(const Nodes& roots) {
    c10::SmallVector<int, 16> leader(roots.size());
    const auto leader_of = [&](int i) {
      while (leader[i] != i) i = leader[i] = leader[leader[i]];
      return i;
    };
    const Search search;
    for (int i = 0; i < int(roots.size()); ++i) {
      leader[i] = i;
      const int64_t numel = roots[i]->step->result.numel();
      c10::SmallVector<Node*, 16> pending;
      const auto meet = [&](Node& node) {
        if (search.meets_first(node)) return node.mark = i, pending.push_back(&node);
        const auto [first, last] = std::minmax({leader_of(node.mark), leader_of(i)});
        leader[last] = first;
      };
      for (meet(*roots[i]); !pending.empty();) {
        const Step* const step = pending.pop_back_val()->step.get();
        if (!step) continue;
        if (step->target) meet(*step->target->node);
        for (const Operand& operand : step->operands) {
          const bool is_large = operand.layout.bytes() >= numel * operand.layout.itemsize();
          if (operand.node->step || !operand.node->writes.empty() || is_large) meet(*operand.node);
        }
      }
    }
    std::vector<Nodes> families(roots.size());
    for (size_t i = 0; i < roots.size(); ++i) families[leader_of(i)].push_back(roots[i]);
    return families;
  }

  // A later group loads what an earlier one has stored.
  static std::vector<Nodes> by_layout(c10::ArrayRef<NodePointer> family) {
    std::vector<Nodes> groups;
    for (const NodePointer& root : family) {
      if (!root->step) continue;  // An earlier root has needed it.
      const auto alike = std::find_if(groups.begin(), groups.end(), [&](const Nodes& group) {
        return std::all_of(group.begin(), group.end(),
                           [&](auto& x) { return are_alike(*x->step, *root->step); });
      });
      (alike == groups.end() ? groups.emplace_back() : *alike).push_back(root);
    }
    return groups;
  }

  // A result with one element for each row goes with the rows.
  static bool are_alike(const Step& one, const Step& other) {
    Layout a = one.result, b = other.result;
    if (one.stream != other.stream) return false;
    if (a.numel() < b.numel()) std::swap(a, b);
    b.dtype = a.dtype;
    if (b.sizes.size() + 1 == a.sizes.size()) b.sizes.push_back(1), b.strides.push_back(0);
    if (a.sizes.empty() || a.sizes.size() != b.sizes.size() || b.sizes.back() != 1 ||
        a.strides.back() != 1)
      return a.is_same(b);
    return std::equal(a.sizes.begin(), a.sizes.end() - 1, b.sizes.begin());
  }

  void compute_together(Nodes roots) {
    const bool writes = has_write(roots);
    try {
      for (;;) {
        roots.erase(std::remove_if(roots.begin(), roots.end(), [](auto& x) { return !x->step; }),
                    roots.end());
        if (roots.empty()) return;
        const OnStream on_stream(roots[0]->step->stream);
        if (roots.size() == 1 && is_for_torch(*roots[0]->step))
          return fall_back(roots, Log::Left::Reason::Alone);
        std::vector<Domain> domains;
        for (const NodePointer& root : roots) domains.push_back(domain_of(root));
        const FusionGroups fusion(std::move(domains));
        const bool needs_itself = roots.size() == 1 && fusion.needed == roots[0].get();
        Node* const first = needs_itself ? roots[0]->step->pending_argument() : fusion.needed;
        if (first && !first->step->follows_write) {
          compute_together({first->shared_from_this()});
        } else if (fusion.needed || (writes && !keep_order(fusion.all))) {
          if (fusion.needed || !compute_apart_from_writes(roots))
            return fall_back(roots, Log::Left::Reason::Overlapping);
        } else {
          if (!launch(roots, fusion.all)) Fallback(storages, roots);
          return;
        }
      }
    } catch (...) {
      for (const NodePointer& root : writes ? roots : Nodes()) {
        if (root->step) root->step->fail("an earlier step failed, and its inputs may be gone");
      }
      throw;
    }
  }

  // One operator gains from a kernel of its own only if torch's is slow: on large operands that are
  // not dense. enable() has those kernels built already.
  static bool is_for_torch(const Step& step) {
    bool is_dense = std::holds_alternative<Pointwise>(step.formula);
    if (step.invocation->is_rowwise) {
      const bool is_large =
          !minds_speed() || std::any_of(step.operands.begin(), step.operands.end(), [](auto& x) {
            return x.layout.numel() > cuda::tuning::kCompiledAbove;
          });
      return !step.pending_argument() && !(step.invocation->gains_alone && is_large);
    }
    for (const Operand& operand : step.operands) {
      if (operand.node->step) return false;
      is_dense &= operand.layout.sizes == step.result.sizes &&
                  operand.layout.strides == step.result.strides;
    }
    return is_dense || step.result.numel() <= cuda::tuning::kCompiledAbove ||
           step.stream.device().is_cpu() || settings.is_on_gpus;
  }

  // What is loaded from a memory that is written must be what it held before.
  static bool keep_order(const std::vector<FusionGroup>& fusion) {
    for (auto storing = fusion.begin(); storing != fusion.end(); ++storing) {
      for (auto loading = storing; loading != fusion.end(); ++loading) {
        for (const Access& stored : storing->outputs) {
          for (const Access& loaded : loading->inputs) {
            if (stored.node != loaded.node || (loading == storing && stored == loaded)) continue;
            if (stored.over(storing->sizes).may_overlap(loaded.over(loading->sizes))) return false;
          }
        }
      }
    }
    return true;
  }

  void fall_back(const Nodes& roots, Log::Left::Reason reason) {
    if (log) log->add(roots, reason);
    Fallback(storages, roots);
  }

  // Returns false, and does nothing, unless every kernel is ready.
  bool launch(const Nodes& roots, const std::vector<FusionGroup>& fusion) {
    const at::Device device = roots[0]->step->stream.device();
    std::vector<at::DataPtr> results(roots.size());
    try {
      for (size_t i = 0; i < roots.size(); ++i) {
        const Step& step = *roots[i]->step;
        roots[i]->mark = i;
        step.note_gain();
        if (step.target) step.target->node->storage.mutable_data();  // Ends any copy-on-write.
        if (!step.target) results[i] = allocator_of(device)->allocate(step.result.bytes());
      }
    } catch (const c10::Error&) {
      return false;  // Out of memory. The fallback still makes the writes before the step that
                     // fails.
    }
    const auto data_of = [&](const Node* node) {
      const void* const data = node->step ? results[node->mark].get() : node->storage.data();
      return static_cast<char*>(const_cast<void*>(data));
    };

    c10::SmallVector<std::pair<Program*, std::unique_ptr<Plan>>, 2> launches;
    bool are_ready = true;
    for (const FusionGroup& fused : fusion) {
      // The generated functor does its own casts, so the common dtype must be one that rounds
      // nothing.
      auto& [program, plan] =
          launches.emplace_back(&kernels.program_of(fused.code), new Plan(DType::Float64));
      fill(*plan, fused, data_of);
      are_ready &= kernels.is_ready(*program, fused, *plan, device);
      if (log) log->add(*program, fused, device);
    }
    if (!are_ready) return false;
    for (size_t i = 1; log && i <= fusion.size(); ++i) log->kernels.end()[-i].has_run = true;

    const auto profiled = python::profile("fuse", {});
    for (const FusionGroup& fused : fusion) {
      for (const auto& [to, from] : fused.copies)
        to.layout.on(to.node->storage).copy_(from.layout.on(from.node->storage));
    }
    for (size_t i = 0; i < fusion.size(); ++i)
      launches[i].first->launch(*launches[i].second, fusion[i].numbers, device);
    for (size_t i = 0; i < roots.size(); ++i) {
      if (!roots[i]->step->target) storages.settle(roots[i], std::move(results[i]));
    }
    return true;
  }
};

}  // namespace add2::fuse
