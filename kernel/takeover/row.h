// add2.enable(): our kernels in the place of torch's, underneath autograd and all else. This is the
// state of the table in table.cpp.
#pragma once

#include <torch/library.h>

#include <atomic>

#include "add2/cuda/table.h"
#include "add2/torch/call.h"

namespace add2::takeover {

using at::Tensor;

struct Row;

// One of an operator's overloads in the dispatcher.
struct Form {
  std::string name;
  std::function<torch::CppFunction(Row&, bool cuda)> kernel;
  bool is_for_cpus;
};

enum class Trust : uint8_t { Unchecked, Agrees, Differs };

struct Row {
  const char* name;
  void (*probe)(const Tensor& a, const Tensor& b);  // Calls it on two square matrices.
  std::vector<Form> forms = {};
  std::atomic<int64_t> taken{0}, left{0};
  std::atomic<Trust> trust[1 + 128] = {};  // On the CPU, then on each GPU.
};

const std::vector<Row*>& table();

// Tests raise it, to reach our kernels with small operands and without a GPU.
enum class Appetite {
  Gains,       // The calls that we run with torch's bits, and no slower.
  Exact,       // Whatever their speed.
  Everything,  // Also those that torch rounds differently on the CPU than on a GPU.
};

struct Settings {
  bool verifies[2] = {};  // On the CPU, and on GPUs.
  bool is_on_gpus = false;
  Appetite appetite = Appetite::Gains;
};

inline Settings settings;

// What this thread is doing on its own account, which is not counted.
enum class Errand { None, Probing, Comparing };

inline thread_local Errand errand = Errand::None;
inline thread_local const Row* probed = nullptr;
inline thread_local std::optional<cuda::Route> probed_route;  // Where one kernel is being checked.

class OnErrand {
 public:
  explicit OnErrand(Errand next) : before_(std::exchange(errand, next)) {}
  ~OnErrand() { errand = before_; }

 private:
  Errand before_;
  at::AutoDispatchBelowADInplaceOrView leaves_versions_alone_;
};

inline bool minds_speed() { return settings.appetite == Appetite::Gains && errand == Errand::None; }

// For a call on which torch's CPU kernel does not round as its CUDA kernel does.
inline bool may_round_as_cuda(const Tensor& tensor) {
  return tensor.is_cuda() || settings.appetite == Appetite::Everything;
}

}  // namespace add2::takeover
