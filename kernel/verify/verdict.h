// The one verifier: how a result is compared with torch's, and the verdict that is kept of it.
// enable()'s rules, fuse's generated kernels and its lowerings each hold Verdicts.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <atomic>

#include "../mode.h"

namespace add2 {

// Says how our result differs from torch's in dtype, layout or bits. Empty if it does not.
//
// On the CPU any NaN equals any other: torch's own loops differ in which one they give. Which of
// two float64 NaNs a GPU keeps was up to torch's compiler, so that passes too on probes.
std::string difference(const at::Tensor& ours, const at::Tensor& torchs, bool is_probe);

bool have_same_bits(const at::Tensor& a, const at::Tensor& b, bool is_probe);

// The dtype, layout and device, for a message.
std::string describe(const at::Tensor& tensor);

// A check throws this if it cannot be made yet.
struct Postponed {};

class Verdict {
 public:
  enum class State : uint8_t { Unchecked, Checking, Agrees, Differs };

  State state() const { return state_.load(std::memory_order_acquire); }
  bool agrees() const { return state() == State::Agrees; }
  void set(State state) { state_.store(state, std::memory_order_release); }

  // Returns whether our kernel may be used. If that is not known yet, it runs `check`, out of the
  // program's sight. `check` returns a complaint, which becomes a warning unless it `is_expected`,
  // or else an empty string. During a graph capture, or another thread's check, the answer is no.
  bool settle(at::Device device, c10::function_ref<std::string()> check, bool is_expected = false) {
    return state() == State::Unchecked ? examine(device, check, is_expected) : agrees();
  }

 private:
  bool examine(at::Device device, c10::function_ref<std::string()> check, bool is_expected);

  std::atomic<State> state_{State::Unchecked};
};

}  // namespace add2
