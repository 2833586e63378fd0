// The intermediate representation: a graph of nodes. A node is either memory that exists, or a
// step that has yet to compute some. A step is pointwise, a concatenation, a gather, or a
// reduction. Views are not nodes: each operand reads a node through a Layout of its own.
//
// `(x[:, 4:] * 2).float()`, for a bf16 x of shape [8, 16], becomes three nodes. dump.h prints them:
//
//   n0 = memory
//   n1 = Mul(n0[8, 12 : 16, 1] + 4, number) -> BFloat16[8, 12]
//   n2 = copy(n1[8, 12]) -> Float[8, 12]
//
// Most steps also keep their ATen call, so that torch can run them in our place.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <variant>

#include "../memory/guard.h"
#include "add2/torch/device.h"
#include "add2/torch/plain.h"
#include "layout.h"
#include "sites.h"

namespace add2::fuse {

// For tests without a GPU: the CPU records all that a GPU would, and torch runs every step.
inline bool cpu_plays_gpu = false;

using Arguments = c10::ArrayRef<c10::IValue>;  // Of an ATen operator.

template <class Body>
void for_each_tensor(const c10::IValue& argument, const Body& body) {
  for (const c10::IValue& item : argument.isList() ? argument.toListRef() : Arguments(argument)) {
    if (item.isTensor() && item.toTensor().defined()) body(item.toTensor());
  }
}

struct Node;
struct LazyStorage;
using NodePointer = std::shared_ptr<Node>;
using Nodes = c10::SmallVector<NodePointer, 8>;

struct View {
  NodePointer node;
  Layout layout;
};

struct Operand : View {
  int argument = -1;  // Its position in the ATen call; -1 if another step of that call made it.
};

// A number in the dtype that a kernel reads it in.
struct Number {
  DType dtype;
  uint64_t bits = 0;

  Number(const at::Scalar& value, at::ScalarType type) : dtype(*engine_dtype(type)) {
    visit(dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      const T exact = value.isFloatingPoint() ? cast<T>(value.toDouble()) : cast<T>(value.toLong());
      memcpy(&bits, &exact, std::min(sizeof exact, sizeof bits));
    });
  }
};

// The offset of an element in its step's result, as an int32. It is the first input of a functor
// that draws random numbers, whose last five are a RandomStream. See add2/functors/random.h.
struct Position {};

// A functor's argument: one of the step's operands, a number, or the element's position.
struct Input {
  std::variant<int, Number, Position> source;
  bool is_uncast = false;  // To the common dtype. See add2/chain.h.
};

struct Pointwise {
  const char* functor;  // Null for a copy of the one input.
  at::ScalarType common, gives;
  c10::SmallVector<Input, 3> inputs = {};
  c10::SmallVector<Number, 2> members = {};
  bool is_costly = false;            // Worth computing once, where the result is broadcast.
  bool is_never_recomputed = false;  // Computing it takes longer than loading it would.

  // Its last input if that is a number, or else its last member. Null if it has neither.
  const Number* last_number() const {
    const Number* const input = std::get_if<Number>(&inputs.back().source);
    return input || members.empty() ? input : &members.back();
  }
};

// Parts that lie end to end along a dimension.
struct Concat {
  struct Part {
    int64_t length;
    int operand;    // -1 for zeros.
    Layout layout;  // With the rank of `whole`.
  };

  Layout whole;  // The result, perhaps with one more dimension.
  int64_t dim;
  std::vector<Part> parts = {};
};

// An indexed load from the first operand, by the second. Both layouts here have the result's
// shape. An element of the result is the one in `source`, moved on by `index * stride`.
struct Gather {
  Layout source, index;
  int64_t size, stride;  // Of the source's dimension that is indexed.
};

// Along the last dimension of its first operand, whose rows are short enough to stay on the chip.
// So it shares a kernel with the work before and after it. A second operand scales each row.
struct RowReduction {
  const char* order;  // See add2/device/orders.h.
};

// A reduction with a kernel of its own, from add2/device/reductions.h. Only the work before it can
// join that kernel. Each of its results is a step, and they share this.
struct GridKernel {
  // A member of the kernel's first argument. For the last three, `value` is an index, and the word
  // is the address of that result or operand.
  struct Word {
    enum class Kind { Bits, Result, Read, Written } kind;
    uint64_t value;
  };

  static constexpr int kMaxWords = 20;

  const char* name;  // From spelled().
  int64_t blocks;
  int threads;
  // Its terms are the step's first operands. They are contiguous, have three dimensions, and are
  // loaded `width` at a time.
  int width = 1, terms = 0;
  int reduced_dim = 2;  // A check may make this dimension of the terms shorter.
  c10::SmallVector<Word, kMaxWords> words = {};
  c10::SmallVector<std::pair<std::weak_ptr<Node>, Layout>, 3> results = {};
};

using GridReduction = std::shared_ptr<GridKernel>;

// Replaces each `{}` in a literal by a number or a name. Equal calls return one address, so that
// the address can be part of a key.
const char* spelled(const char* format,
                    std::initializer_list<std::variant<int64_t, const char*>> parts);

// The call that some steps come from.
struct Invocation {
  enum class Kind {
    Whole,      // One step, which torch can run.
    List,       // The same for each item of some lists.
    Rowwise,    // Several steps around row reductions. torch can compute those that are results.
    Primitive,  // Steps that are no operator of torch's. Each has a kernel to fall back on.
  };

  c10::OperatorHandle op;
  Kind kind = Kind::Whole;
  c10::SmallVector<c10::IValue, 4> arguments =
      {};                       // Without its tensors, which would otherwise stay alive.
  int target = -1;              // The argument that it writes.
  bool is_as_in_float = false;  // On 16-bit floats it computes as on floats, and then rounds.
  bool gains_alone = false;     // Even with nothing before or after, our kernel is the faster.
  std::vector<std::weak_ptr<Node>> statistics = {};  // The results that autograd may save.

  bool is_rowwise() const { return kind == Kind::Rowwise; }
  bool is_primitive() const { return kind == Kind::Primitive; }
};

inline std::string name_of(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name.rfind("aten::", 0) ? name : name.substr(6);
}

struct Step {
  std::variant<Pointwise, Concat, Gather, RowReduction, GridReduction> formula;
  Layout result;  // Dense.
  c10::Stream stream;
  std::shared_ptr<const Invocation> invocation = {};
  c10::SmallVector<Operand, 2> operands = {};
  std::optional<View> target = {};  // The memory that it overwrites.
  int output = 0;                   // Which of the operator's results it is; -1 for none.
  Tensor row_sums = {};  // The sums of the result's rows, if those are known without adding.
  int depth = 1;
  int size = 1;             // An upper bound on the steps that computing it takes.
  int evaluations = 0;      // How often it, or a step behind it, was computed without being stored.
  int64_t write_round = 0;  // See follows_write().
  bool is_late = false;     // It has outlived its call, for a tensor that autograd saves.
  const char* failure = nullptr;  // Why it can no longer be computed.
  const void* caller = nullptr;   // The call that recorded it; null in a backward pass.
  const char* line = "";          // The user's, where `explain` or a verification may need it.

  Site* site = current_site;

  void note_gain() const { site ? site->note_gain() : void(); }

  // All pending writes are made together, which starts a new round.
  static inline int64_t current_write_round = 1;

  // Whether it is a pending write, or is computed from one.
  bool follows_write() const { return write_round == current_write_round; }
  void set_follows_write(bool follows) { write_round = follows ? current_write_round : 0; }

  static inline bool any_has_failed = false;

  void fail(const char* why) { failure = why, any_has_failed = true; }

  // A step inside an ATen operator. torch cannot compute one by itself, so it is never stored.
  bool is_hidden() const { return output < 0; }

  // Null unless it is a result of a grid reduction.
  const GridKernel* grid() const {
    const auto* const reduction = std::get_if<GridReduction>(&formula);
    return reduction ? reduction->get() : nullptr;
  }

  // The view that this step copies or casts, if that is all that it does.
  const View* copied() const {
    const auto* const pointwise = std::get_if<Pointwise>(&formula);
    const bool copies =
        pointwise && !pointwise->functor && operands.size() == 1 && !follows_write();
    return copies ? &operands[0] : nullptr;
  }

  // An argument of its operator that has yet to be computed, if there is one.
  Node* pending_argument() const;

  int64_t eager_bytes() const {
    int64_t all = is_hidden() ? 0 : result.bytes();
    for (const Operand& operand : operands)
      all += output == 0 && operand.argument >= 0 ? operand.layout.bytes() : 0;
    return all;
  }
};

struct Node : std::enable_shared_from_this<Node> {
  static inline std::atomic<int64_t> alive{0};

  Node() { alive.fetch_add(1, std::memory_order_relaxed); }
  ~Node() { alive.fetch_sub(1, std::memory_order_relaxed); }

  int64_t order = 0;  // Nodes are numbered as they are recorded.
  std::unique_ptr<Step> step;
  c10::Storage storage;             // Set once the node has no step.
  std::optional<WriteGuard> guard;  // Of the program's storage. `storage` is then the guard's.
  bool is_temporary = false;        // No tensor has that storage.
  std::weak_ptr<LazyStorage> lazy_storage;  // What the program's tensors of this node share.
  c10::SmallVector<std::weak_ptr<Node>, 2> readers;
  std::vector<Node*> writes;  // The pending writes to this memory. No two overlap.

  // See Search and NodeSet.
  uint64_t visit = 0, set = 0;
  int mark = 0;
};

// Drops the expired entries whenever the list is full, so that adding stays cheap.
template <class List, class T>
void add_weakly(List& list, const std::shared_ptr<T>& added) {
  if (list.size() == list.capacity()) {
    list.erase(std::remove_if(list.begin(), list.end(), [](auto& x) { return x.expired(); }),
               list.end());
    list.reserve(2 * list.size());
  }
  list.emplace_back(added);
}

inline void sort_by_order(Nodes& nodes) {
  std::sort(nodes.begin(), nodes.end(), [](auto& a, auto& b) { return a->order < b->order; });
  nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());
}

// Tells the nodes that one search has met from the rest. Searches must not nest.
class Search {
 public:
  bool meets_first(Node& node) const { return std::exchange(node.visit, number_) != number_; }

 private:
  static inline uint64_t made_ = 0;
  uint64_t number_ = ++made_;
};

// A list of distinct nodes that is searched in constant time. A new set makes the last one invalid.
class NodeSet {
 public:
  bool contains(const Node& node) const { return node.set == number_; }

  void add(const NodePointer& node) {
    if (std::exchange(node->set, number_) != number_) nodes.push_back(node);
  }

  Nodes nodes;

 private:
  static inline uint64_t made_ = 0;
  uint64_t number_ = ++made_;
};

// The steps that computing `roots` takes, in the order of their recording.
inline Nodes steps_behind(c10::ArrayRef<NodePointer> roots) {
  Nodes found;
  const Search search;
  const auto add = [&](const NodePointer& node) {
    if (node->step && search.meets_first(*node)) found.push_back(node);
  };
  for (const NodePointer& root : roots) add(root);
  for (size_t i = 0; i < found.size(); ++i) {
    for (const Operand& operand : found[i]->step->operands) add(operand.node);
  }
  sort_by_order(found);
  return found;
}

}  // namespace add2::fuse
