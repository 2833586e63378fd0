// add2.enable(): our kernels in the place of torch's, underneath autograd and all else. This is the
// state of the table in table.cpp.
#pragma once

#include <torch/library.h>

#include <atomic>

#include "../runtime/mode.h"
#include "add2/cuda/table.h"
#include "add2/torch/call.h"

namespace add2::enable {

using at::Tensor;

struct Rule;

// One of an operator's overloads in the dispatcher.
struct Form {
  std::string name;
  std::function<torch::CppFunction(Rule&, bool cuda)> kernel;
  bool is_for_cpus;
};

enum class Verdict : uint8_t { Unchecked, Agrees, Differs };

struct Rule {
  const char* name;
  void (*probe)(const Tensor& a, const Tensor& b);  // Calls it on two square matrices.
  std::vector<Form> forms = {};
  std::atomic<int64_t> taken{0}, left{0};
  std::atomic<Verdict> trust[1 + 128] = {};  // On the CPU, then on each GPU.
};

const std::vector<Rule*>& table();

// The rule whose self-check this thread is running.
inline thread_local const Rule* probed = nullptr;
inline thread_local std::optional<cuda::Route> probed_route;  // Where one kernel is being checked.

// For a call on which torch's CPU kernel does not round as its CUDA kernel does.
inline bool may_round_as_cuda(const Tensor& tensor) {
  return tensor.is_cuda() || settings.coverage == Coverage::Everything;
}

}  // namespace add2::enable
