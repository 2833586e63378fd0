// foreach's short way: where nothing can tell rows apart, one is recorded, and its kernel is
// launched for them all. add2/_fuse/purity.py has made sure that running the function has no other
// effect.
#pragma once

#include <deque>

#include "../aten/lowering.h"
#include "../operators/list_call.h"
#include "../python/arguments.h"

namespace add2::fuse {

class Batches {
 public:
  // `call(row)` runs the function. With `by_shape`, it may ask for shapes.
  Batches(const py::list& lists, size_t length, py::handle call, bool by_shape);

  std::vector<size_t> rest;  // The rows for which the function must be run.

  // Fills in the results of the others.
  void run(py::list results) const;

 private:
  // An operand is a column, or else a new tensor; those are numbered on from the last column.
  struct Group {
    std::vector<size_t> rows;
    at::Device device = at::kCPU;
    Program* program = nullptr;
    Numbers numbers = {};
    std::vector<size_t> outputs = {}, inputs = {};
    std::vector<at::ScalarType> made = {};
    std::vector<std::optional<size_t>> returned = {};
    bool returns_tuple = false;
  };

  const Tensor& at(size_t column, size_t row) const { return (*columns_[column])[row]; }

  // Rows whose tensors are dense and of one shape, by all else about them.
  std::vector<std::vector<size_t>> alike_rows(size_t length, bool by_shape) const;

  // Records the first row, and takes it off the tape again.
  void rehearse(std::vector<size_t> rows, py::handle function);

  bool understand(Group& group, const py::object& result) const;

  // Batches run in no particular order, so they must be apart from each other and from the rest.
  bool overlap(const std::vector<bool>& is_batched) const;

  void run(const Group& group, py::list& results) const;

  std::deque<python::TensorSequence> columns_;  // A deque, since they cannot move.
  std::vector<Group> groups_;
};

}  // namespace add2::fuse
