// The launch of one fusion group, without its addresses and numbers. Those are bound each time from
// a Subgraph, so a Launch serves every subgraph that has the same key.
#pragma once

#include "../schedule/group.h"
#include "../schedule/subgraph.h"
#include "program.h"

namespace add2::fuse {

class Launch {
 public:
  // The address of a node's memory, by the node's number in the subgraph.
  using DataOf = c10::function_ref<char*(int node)>;

  Launch(const FusionGroup& group, const Subgraph& graph);

  Program& program() const { return *program_; }

  // The plan is too large for the stack of a deep call, and is valid until the next is bound.
  Plan& bind_plan(DataOf data_of) const;
  Numbers bind_numbers(const Subgraph& graph, DataOf data_of) const;

 private:
  struct Slot {
    int node;  // -1 for an iota.
    DType dtype;
    int64_t offset;  // In bytes.
  };

  // A number is the subgraph's own, or an address in a node, or else the bits themselves.
  struct LateNumber {
    int source, table;
    uint64_t bits;
  };

  Plan& with_operands(DataOf data_of) const;

  Program* program_;
  int outputs_, rank_;
  int64_t numel_;
  c10::SmallVector<Slot, 6> slots_;
  c10::SmallVector<LateNumber, 6> numbers_;
  c10::SmallVector<int64_t, 14> dims_;  // For each dimension its size, and then its strides.
};

}  // namespace add2::fuse
