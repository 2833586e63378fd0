// Where a program's kernels come from. They are compiled side by side, on other threads, while
// torch runs their steps. Each is checked before it is trusted.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <list>
#include <map>

#include "trial.h"

namespace add2::fuse {

class Workshop {
 public:
  // A CPU's kernel takes a second or two to compile. A function that needs so few waits for them.
  // Any other is compiled once it would have saved about that time, and nobody waits.
  static constexpr int kAwaitedOnCpus = 4;
  static constexpr int64_t kBytesThatPay = int64_t{4} << 30;

  Program& program_of(const Code& code) {
    auto found = programs_.find(bytes_of(code));
    if (found == programs_.end()) found = programs_.emplace(bytes_of(code), code).first;
    return found->second;
  }

  // Whether the plan can be launched. If not, its kernels are ordered.
  bool is_ready(Program& program, const Draft& draft, const Plan& plan, at::Device device) {
    Program::Standing& standing = program.on(device);
    const cuda::Routes needed = program.routes_for(plan, device);
    if ((needed & ~standing.trusted) == 0) return true;
    if (needed & standing.rejected || (cpu_plays_gpu && device.is_cpu())) return false;
    for (int i = 0; i < cuda::kRouteCount; ++i) {
      const cuda::Route route{i};
      if (cuda::routes(route) & needed & ~standing.ordered)
        orders_.push_back(
            {program, device, route, program.recipe(plan, device, route), Trial(draft)});
    }
    standing.ordered |= needed;
    standing.missed_bytes += saving_of(draft);
    has_news_ = true;
    return false;
  }

  // Starts what is worth compiling, and checks what has been compiled. It may run Python.
  void tend(bool has_waited = false) {
    if (!std::exchange(has_news_, false) && !has_waited) return;
    for (Order& order : orders_) {
      if (order.device.is_cuda() || order.program.on(order.device).missed_bytes >= kBytesThatPay)
        order.start();
    }
    check_compiled();
  }

  // What to wait for at the end of a call, before tend() is called again. Needs the GIL.
  py::list awaited(bool is_patient) {
    const auto is_new_on_cpu = [](const Order& order) {
      return order.is_new && order.device.is_cpu();
    };
    const bool waits_for_cpus = is_patient && std::count_if(orders_.begin(), orders_.end(),
                                                            is_new_on_cpu) <= kAwaitedOnCpus;
    py::list futures;
    for (Order& order : orders_) {
      // A model does not wait either for one more route of a program, as a new size may need.
      const bool is_awaited = order.device.is_cpu()
                                  ? waits_for_cpus
                                  : is_patient || !order.program.on(order.device).trusted;
      if (!std::exchange(order.is_new, false) || !is_awaited) continue;
      order.start();
      futures.append(order.future);
    }
    return futures;
  }

  bool has_new_orders() const { return !orders_.empty() && orders_.back().is_new; }

  // For the tests: every kernel is then compiled and checked anew.
  void forget() { orders_.clear(), programs_.clear(); }

 private:
  struct Order {
    Program& program;
    at::Device device;
    cuda::Route route;
    Recipe recipe;
    Trial trial;
    bool is_new = true;
    py::handle future = {};
    std::shared_ptr<std::atomic<bool>> is_compiled = std::make_shared<std::atomic<bool>>(false);

    void start() {
      if (future) return;
      const py::gil_scoped_acquire locked;
      const py::cpp_function note([flag = is_compiled] { *flag = true; });
      future = recipe.start(note).release();
    }

    void end() {
      const py::gil_scoped_acquire locked;
      future.dec_ref();
    }
  };

  // An operator that is spared costs the host as much as this many bytes do.
  static int64_t saving_of(const Draft& draft) {
    constexpr int64_t kCallBytes = 16 << 10;
    int64_t saving = -draft.bytes();
    for (const Step* step : draft.origins) saving += step ? step->eager_bytes() + kCallBytes : 0;
    return std::max<int64_t>(saving, 0);
  }

  void check_compiled() {
    for (auto order = orders_.begin(); order != orders_.end();) {
      // While a graph is being captured nothing runs, so nothing can be compared.
      if (!*order->is_compiled || is_capturing(order->device)) {
        ++order;
        continue;
      }
      std::string complaint;
      try {
        if (!order->trial.agrees(order->program, order->route, order->device))
          complaint =
              "a kernel for " + order->trial.names() + " differs from torch, and steps aside";
      } catch (const NoKernel& missing) {
        complaint =
            std::string("torch runs the steps of a kernel that did not compile: ") + missing.what();
      }
      Program::Standing& standing = order->program.on(order->device);
      (complaint.empty() ? standing.trusted : standing.rejected) |= cuda::routes(order->route);
      order->end();
      order = orders_.erase(order);
      if (!complaint.empty()) TORCH_WARN("add2.fuse: ", complaint);
    }
  }

  std::map<std::string, Program, std::less<>> programs_;
  std::list<Order> orders_;
  bool has_news_ = false;
};

}  // namespace add2::fuse
