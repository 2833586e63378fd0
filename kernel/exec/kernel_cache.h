// Where a program's kernels come from. They are compiled side by side, on other threads, while
// torch runs their steps. Each is checked before it is trusted. Every function needs a Locked.
#pragma once

#include <list>

#include "program.h"

namespace add2::fuse {

class KernelCache {
 public:
  // Returns a complaint about the kernel of one route, or else an empty string.
  using Check = std::function<std::string(Program&, cuda::Route, at::Device)>;

  // What a caller adds if a kernel is missing. Without a check, a kernel is trusted once it has
  // compiled: it then has no generated steps, or only one that its operator's check covers.
  struct Request {
    Check check = nullptr;
    int64_t missed_bytes = 0;
  };

  static KernelCache& get();

  Program& program_of(const Code& code);

  // Whether the plan can be launched. If not, a compile job is queued for each missing kernel.
  bool is_ready(Program& program, const Plan& plan, at::Device device,
                c10::function_ref<Request()> request, cuda::Limits limits = {});

  // Whether to launch a kernel that a step has no substitute for. If that kernel is missing, it is
  // compiled at once, except within an operator's check. That check is then to be made again.
  bool must_launch(Program& program, const Plan& plan, at::Device device, cuda::Limits limits = {});

  // Starts what is worth compiling, and checks what has been compiled. It may run Python.
  void poll(bool has_waited = false);

  // The futures to wait for at the end of a call, before poll() is called again. Needs the GIL.
  py::list awaited(bool is_patient);

  bool has_new_jobs() const { return !jobs_.empty() && jobs_.back().is_new; }

  // Counts the jobs that have been queued, and those that have ended.
  int64_t changes() const { return changes_; }

  // For the tests: every kernel is then compiled and checked anew.
  void forget();

  // An operator's check points this at a flag, which is set if a kernel is not compiled yet.
  bool* lacks_kernel = nullptr;

 private:
  struct CompileJob {
    Program& program;
    at::Device device;
    cuda::Route route;
    Recipe recipe;
    Check check;
    bool is_new = true;
    py::handle future = {};
    std::shared_ptr<std::atomic<bool>> is_compiled = std::make_shared<std::atomic<bool>>(false);

    void start();
  };

  void check_compiled();

  std::map<std::string, Program, std::less<>> programs_;
  std::list<CompileJob> jobs_;
  int64_t changes_ = 0;
  bool has_news_ = false;
};

}  // namespace add2::fuse
