#include "scheduler.h"

#include <set>

#include "../ir/dump.h"

namespace add2::fuse {
namespace {

// A result with one element for each row goes with the rows.
bool are_alike(const Step& one, const Step& other) {
  if (one.stream != other.stream || one.grid() || other.grid()) return false;
  Layout a = one.result, b = other.result;
  if (a.numel() < b.numel()) std::swap(a, b);
  b.dtype = a.dtype;
  if (b.sizes.size() + 1 == a.sizes.size()) b.sizes.push_back(1), b.strides.push_back(0);
  if (a.sizes.empty() || a.sizes.size() != b.sizes.size() || b.sizes.back() != 1 ||
      a.strides.back() != 1)
    return a.is_same(b);
  return std::equal(a.sizes.begin(), a.sizes.end() - 1, b.sizes.begin());
}

// Among the steps of a domain's first result that `counts` accepts; null if there are none.
Node* middle_step(const Domain& domain, bool (*counts)(const Step&)) {
  Nodes steps = steps_behind(domain.stores[0].of.node->shared_from_this());
  steps.erase(
      std::remove_if(steps.begin(), steps.end(), [&](auto& x) { return !counts(*x->step); }),
      steps.end());
  return steps.empty() ? nullptr : steps[(steps.size() - 1) / 2].get();
}

// Whether storing one more operand would keep too many alive, which eager mode has long freed.
bool holds_many_temporaries(const FusionGroup& group) {
  constexpr size_t kMostHeld = 4;
  std::set<const Node*> held;
  for (const Access& x : group.inputs) {
    if (x.node && x.node->is_temporary && !group.repeated_dims(x)) held.insert(x.node);
  }
  return held.size() >= kMostHeld;
}

// What is loaded from a memory that is written must be what it held before.
bool keep_order(const std::vector<FusionGroup>& groups) {
  for (auto storing = groups.begin(); storing != groups.end(); ++storing) {
    for (auto loading = storing; loading != groups.end(); ++loading) {
      for (const Access& stored : storing->outputs) {
        if (stored.node->step) continue;  // A new result replaces nothing.
        for (const Binding& number : loading->numbers) {
          if (number.table == stored.node) return false;
        }
        for (const Access& loaded : loading->inputs) {
          if (stored.node != loaded.node || (loading == storing && stored == loaded)) continue;
          if (stored.over(storing->sizes).may_overlap(loaded.over(loading->sizes))) return false;
        }
      }
    }
  }
  return true;
}

}  // namespace

std::vector<Nodes> families_of(const Nodes& roots) {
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

std::vector<Nodes> by_layout(c10::ArrayRef<NodePointer> family) {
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

Schedule::Schedule(const Nodes& roots) {
  const Step& first = *roots[0]->step;
  if (first.grid()) {
    plan_reduction(first);
  } else {
    std::vector<Domain> domains;
    for (const NodePointer& root : roots) domains.push_back(Domain::of(root));
    plan_domains(std::move(domains));
  }
  if (!needed) {
    if (!keep_order(groups)) outcome = Outcome::Overlaps;
    return;
  }
  if (roots.size() == 1 && needed == roots[0].get()) needed = first.pending_argument();
  // A step that follows a write cannot be stored apart from that write.
  outcome = needed && !needed->step->follows_write() ? Outcome::NeedsNode : Outcome::ForTorch;
  TORCH_INTERNAL_ASSERT(!first.grid() || outcome == Outcome::NeedsNode,
                        "torch cannot run a grid reduction");
}

void Schedule::plan_domains(std::vector<Domain> pending) {
  constexpr size_t kMaxKernels = 32;
  const auto add = [&](Domain domain) {
    for (Domain& other : pending) {
      if (other.can_join(domain)) return other.stores.append(domain.stores);
    }
    pending.push_back(std::move(domain));
  };
  groups.reserve(2);
  for (Domain& domain : std::exchange(pending, {})) add(std::move(domain));
  // Results with one element for each row come first, and then join the rows' own domain. Of
  // equals, a write comes after those that read what it replaces.
  const auto turn = [](const Domain& x) {
    return std::pair(c10::multiply_integers(x.sizes), x.overwrites());
  };
  std::stable_sort(pending.begin(), pending.end(),
                   [&](const Domain& a, const Domain& b) { return turn(a) < turn(b); });
  while (!pending.empty() && !needed) {
    const Domain domain = std::move(pending.front());
    pending.erase(pending.begin());
    const FusionGroup& group = groups.emplace_back(domain);
    if (!group.obstacle && !group.is_too_large()) continue;
    const std::optional<Obstacle> obstacle = group.obstacle;
    const bool must_store = obstacle && obstacle->cure == Obstacle::Cure::Store;
    const bool is_crowded =
        must_store ? holds_many_temporaries(group) : groups.size() + pending.size() > kMaxKernels;
    groups.pop_back();

    const bool is_too_large = !obstacle || obstacle->cure == Obstacle::Cure::Shorten;
    if (is_too_large && domain.stores.size() > 1) {
      const auto middle = domain.stores.begin() + domain.stores.size() / 2;
      pending.push_back({domain.sizes, {domain.stores.begin(), middle}});
      pending.push_back({domain.sizes, {middle, domain.stores.end()}});
    } else if (is_too_large) {
      needed = middle_step(domain, [](const Step& x) { return !x.is_hidden(); });
    } else if (is_crowded) {
      // Storing each term of a long sum would keep them all alive at once.
      Node* const middle =
          middle_step(domain, [](const Step& x) { return !x.is_hidden() && x.pending_argument(); });
      const bool helps =
          middle && middle != domain.stores[0].of.node && !middle->step->follows_write();
      needed = helps ? middle : obstacle->node;
    } else if (must_store) {
      needed = obstacle->node;
    } else if (obstacle->cure == Obstacle::Cure::Widen) {
      add(domain.widened(obstacle->size));
    } else if (obstacle->cure == Obstacle::Cure::Unflatten) {
      add(domain.unflattened(obstacle->dim, obstacle->size));
    } else {
      add(domain.sliced(obstacle->dim, 0, obstacle->size));
      add(domain.sliced(obstacle->dim, obstacle->size, domain.sizes[obstacle->dim]));
    }
  }
}

// The terms may be pending. The kernel's other operands must be memory.
void Schedule::plan_reduction(const Step& step) {
  const GridKernel& kernel = *step.grid();
  for (size_t i = kernel.terms; i < step.operands.size(); ++i) {
    if (step.operands[i].node->step) return needed = step.operands[i].node.get(), void();
  }
  Domain domain{kernel.terms ? step.operands[0].layout.sizes : at::DimVector{1, 1, 1}, {}};
  for (int i = 0; i < kernel.terms; ++i) {
    const Access term = Access::of(step.operands[i].node.get(), step.operands[i].layout);
    domain.stores.push_back({term, term});
  }
  for (at::DimVector owners{0, 1, 2};; groups.clear()) {
    FusionGroup& group = groups.emplace_back(domain, FusionGroup::Style::Terms);
    const std::optional<Obstacle> obstacle = group.obstacle;
    if (obstacle && obstacle->cure == Obstacle::Cure::Unflatten) {
      domain = domain.unflattened(obstacle->dim, obstacle->size);
      owners.insert(owners.begin() + obstacle->dim, int64_t(owners[obstacle->dim]));
      continue;
    }
    const bool has_inputs = !kernel.terms || !group.inputs.empty();
    if (!obstacle && has_inputs && !group.is_too_large() && group.lay_out_terms(kernel, owners))
      return;
    const bool names_node = obstacle && obstacle->cure == Obstacle::Cure::Store;
    needed = names_node ? obstacle->node : step.pending_argument();
    TORCH_INTERNAL_ASSERT(needed, "stored terms always suit their kernel");
    return;
  }
}

std::string Schedule::dump(const Nodes& roots) const {
  const GraphDump graph(roots);
  if (outcome == Outcome::NeedsNode) return "first " + graph.name(needed) + "\n";
  if (outcome != Outcome::Kernels) return outcome == Outcome::Overlaps ? "overlaps\n" : "torch\n";
  std::string text;
  for (const FusionGroup& group : groups) {
    const auto listed = [&](c10::ArrayRef<Access> slots) {
      std::vector<std::string> views;
      for (const Access& x : slots) views.push_back(graph.view(x.node, x.over(group.sizes)));
      return c10::Join(", ", views);
    };
    const bool is_grid = group.code.back().kind == Instruction::Kind::Grid;
    text += c10::str(is_grid              ? "grid: "
                     : group.is_rowwise() ? "rows: "
                                          : "pointwise: ",
                     listed(group.inputs), is_grid ? "" : " -> " + listed(group.outputs), "\n");
  }
  return text;
}

}  // namespace add2::fuse
