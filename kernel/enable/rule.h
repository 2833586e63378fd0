// add2.enable(): our kernels in the place of torch's, underneath autograd and all else.
// aten/table.h says for which calls we have torch's bits. A Rule here is a group of overloads that
// is switched on, counted and checked as one. overloads.cpp lists them.
#pragma once

#include <torch/library.h>

#include <atomic>

#include "../verify/verdict.h"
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

struct Rule {
  const char* name;
  void (*probe)(const Tensor& a, const Tensor& b);  // Calls it on two square matrices.
  std::vector<Form> forms = {};
  std::atomic<int64_t> taken{0}, left{0};
  Verdict verdicts[1 + 128] = {};  // On the CPU, then on each GPU.

  Verdict& on(at::Device device) { return verdicts[device.is_cuda() ? 1 + device.index() : 0]; }
};

const std::vector<Rule*>& table();

// The rule whose self-check this thread is running.
inline thread_local const Rule* probed = nullptr;
inline thread_local std::optional<cuda::Route> probed_route;  // Where one kernel is being checked.

}  // namespace add2::enable
