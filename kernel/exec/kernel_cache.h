// Where a program's kernels come from. They are compiled side by side, on other threads, while
// torch runs their steps. Each is checked before it is trusted.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <list>
#include <map>

#include "verifier.h"

namespace add2::fuse {

class KernelCache {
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

  // Whether the plan can be launched. If not, a compile job is queued for each missing kernel.
  bool is_ready(Program& program, const FusionGroup& group, const Plan& plan, at::Device device) {
    Program::Status& status = program.on(device);
    const cuda::Routes needed = program.routes_for(plan, device);
    if ((needed & ~status.trusted) == 0) return true;
    if (needed & status.rejected || (cpu_plays_gpu && device.is_cpu())) return false;
    for (int i = 0; i < cuda::kRouteCount; ++i) {
      const cuda::Route route{i};
      if (cuda::routes(route) & needed & ~status.requested)
        jobs_.push_back(
            {program, device, route, program.recipe(plan, device, route), Verifier(group)});
    }
    status.requested |= needed;
    status.missed_bytes += saving_of(group);
    has_news_ = true;
    return false;
  }

  // Starts what is worth compiling, and checks what has been compiled. It may run Python.
  void poll(bool has_waited = false) {
    if (!std::exchange(has_news_, false) && !has_waited) return;
    for (CompileJob& job : jobs_) {
      if (job.device.is_cuda() || job.program.on(job.device).missed_bytes >= kBytesThatPay)
        job.start();
    }
    check_compiled();
  }

  // The futures to wait for at the end of a call, before poll() is called again. Needs the GIL.
  py::list awaited(bool is_patient) {
    const auto is_new_on_cpu = [](const CompileJob& job) {
      return job.is_new && job.device.is_cpu();
    };
    const bool waits_for_cpus =
        is_patient && std::count_if(jobs_.begin(), jobs_.end(), is_new_on_cpu) <= kAwaitedOnCpus;
    py::list futures;
    for (CompileJob& job : jobs_) {
      // A model does not wait either for one more route of a program, as a new size may need.
      const bool is_awaited =
          job.device.is_cpu() ? waits_for_cpus : is_patient || !job.program.on(job.device).trusted;
      if (!std::exchange(job.is_new, false) || !is_awaited) continue;
      job.start();
      futures.append(job.future);
    }
    return futures;
  }

  bool has_new_jobs() const { return !jobs_.empty() && jobs_.back().is_new; }

  // For the tests: every kernel is then compiled and checked anew.
  void forget() { jobs_.clear(), programs_.clear(); }

 private:
  struct CompileJob {
    Program& program;
    at::Device device;
    cuda::Route route;
    Recipe recipe;
    Verifier verifier;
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
  static int64_t saving_of(const FusionGroup& group) {
    constexpr int64_t kCallBytes = 16 << 10;
    int64_t saving = -group.bytes();
    for (const Step* step : group.origins) saving += step ? step->eager_bytes() + kCallBytes : 0;
    return std::max<int64_t>(saving, 0);
  }

  void check_compiled() {
    for (auto job = jobs_.begin(); job != jobs_.end();) {
      // While a graph is being captured nothing runs, so nothing can be compared.
      if (!*job->is_compiled || is_capturing(job->device)) {
        ++job;
        continue;
      }
      std::string complaint;
      try {
        if (!job->verifier.agrees(job->program, job->route, job->device))
          complaint =
              "a kernel for " + job->verifier.names() + " differs from torch, and steps aside";
      } catch (const NoKernel& missing) {
        complaint =
            std::string("torch runs the steps of a kernel that did not compile: ") + missing.what();
      }
      Program::Status& status = job->program.on(job->device);
      (complaint.empty() ? status.trusted : status.rejected) |= cuda::routes(job->route);
      job->end();
      job = jobs_.erase(job);
      if (!complaint.empty()) TORCH_WARN("add2.fuse: ", complaint);
    }
  }

  std::map<std::string, Program, std::less<>> programs_;
  std::list<CompileJob> jobs_;
  bool has_news_ = false;
};

}  // namespace add2::fuse
