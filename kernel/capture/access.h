// What happens when code asks for memory on which work is pending. The work is run first. How much
// more is needed depends on who asks.
#pragma once

#include "../aten/table.h"
#include "../defer/scope.h"

namespace add2::fuse {

// What this thread is running, as far as the recorder knows.
enum class Running {
  Unknown,
  Operator,  // Any operator, between the kernels that it calls.
  Kernel,    // One of torch's kernels. It keeps no address, and uses the current stream.
  Recorder,  // It looks at sizes and addresses, and flushes before it reads.
  View,      // It only shares the storage.
};

inline thread_local Running running = Running::Unknown;

// Whether an operator is being called by a C++ extension, which may have taken an address before
// the call and use it afterwards. torch's own bindings release the GIL around an operator.
bool is_called_by_extension();

inline Arguments arguments_of(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

// Runs the pending work that a call of an operator would see or disturb.
void flush_for_arguments(Arguments arguments, uint64_t writes);

// Makes lazy tensors, write guards and the operators that bypass both report to the tape.
void install_access_hooks();

}  // namespace add2::fuse
