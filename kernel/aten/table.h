// The one table of ATen operators. Each has a rule, which says for which calls add2 has torch's
// bits, and how such a call is lowered to the steps of ir/graph.h. fuse puts those steps on its
// tape. enable() launches a single pointwise step straight away, and has the others scheduled.
#pragma once

#include "../ir/graph.h"

namespace add2::fuse {

class Lowering;

enum Trait : uint32_t {
  // ---- Of a pointwise operator
  // Its dtypes, besides the floating ones. With kBits it has no floating ones.
  kIntegers = 1 << 0,
  kBools = 1 << 1,
  kAnyDType = kIntegers | kBools,
  kBits = 1 << 2,
  kPromotes = 1 << 3,  // Its tensors may differ in dtype.
  kGivesBool = 1 << 4,
  kKeepsPrecision = 1 << 5,  // On a GPU, a number is not rounded to the common dtype.
  // torch's CPU kernel rounds once, and exactly. The rest use vector libraries, or differ between a
  // loop's body and its tail.
  kExactOnCpus = 1 << 6,
  kCostly = 1 << 7,
  // The result's strides follow the operands in order, unless it says otherwise.
  kFollowsLastFirst = 1 << 8,
  kFollowsFirstAlone = 1 << 9,
  kHasListForm = 1 << 10,  // Its `_foreach_` form has the same arithmetic.

  // ---- Of any other
  kCallsOthers = 1 << 11,  // torch's kernel calls operators that have rules. It needs no lowering.
  kAboveAutograd = 1 << 12,  // It is lowered only where no gradient is needed.

  kArithmetic = kPromotes | kKeepsPrecision | kExactOnCpus,
  kComparison = kAnyDType | kPromotes | kGivesBool | kExactOnCpus,
  kBitwise = kAnyDType | kBits | kPromotes | kExactOnCpus,
};

// What a rule may change about a pointwise call, by the values of its arguments.
struct Choice {
  const Arguments arguments;
  const bool is_on_cpu;
  Pointwise& formula;
  bool is_contiguous = false;  // The result, whatever the operands are.
};

struct Rule {
  using Lower = bool (*)(Lowering&);  // False leaves the call to torch.
  using Choose = bool (*)(Choice&);   // The same.

  // A pointwise rule serves all of a name's overloads, in place and out= too.
  Rule(const char* name, const char* functor, int operands, uint32_t traits = 0,
       Choose choose = nullptr);

  // Any other serves one overload, such as "sum.dim_IntList".
  Rule(const char* name, Lower lower, uint32_t traits = 0)
      : name(name), lower(lower), traits(traits) {}

  const char* name;
  Lower lower;
  uint32_t traits;
  const char* functor = nullptr;
  // Tensors are operands. So are the numbers among this many arguments; later ones are members.
  int operands = 0;
  Choose choose = nullptr;
};

c10::ArrayRef<Rule> rules();

// One overload in the dispatcher.
struct Overload {
  explicit Overload(const c10::OperatorHandle& op);

  c10::OperatorHandle op;
  const Rule* rule = nullptr;   // Null if it has none.
  Rule::Lower lower = nullptr;  // Null if it is never lowered.
  uint64_t writes;              // Bit i: it writes argument i.
  int target = -1;              // The argument that its schema says it writes.
  uint32_t masks = 0;           // Bit i: argument i is a bool that does not count in promotion.
};

// Bit i is set if the operator writes argument i.
uint64_t writes_of(const c10::FunctionSchema& schema);

}  // namespace add2::fuse
