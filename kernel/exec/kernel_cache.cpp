#include "kernel_cache.h"

#include "../ir/graph.h"

namespace add2::fuse {
namespace {

// A CPU's kernel takes a second or two to compile. A function that needs so few waits for them. Any
// other is compiled once it would have saved about that time, and nobody waits.
constexpr int kAwaitedOnCpus = 4;
constexpr int64_t kBytesThatPay = int64_t{4} << 30;

}  // namespace

KernelCache& KernelCache::get() {
  static KernelCache& only = *new KernelCache;  // Never destroyed: it holds Python objects.
  return only;
}

Program& KernelCache::program_of(const Code& code) {
  auto found = programs_.find(bytes_of(code));
  if (found == programs_.end()) found = programs_.emplace(bytes_of(code), code).first;
  return found->second;
}

bool KernelCache::is_ready(Program& program, const Plan& plan, at::Device device,
                           c10::function_ref<Request()> request, cuda::Limits limits) {
  Program::Status& status = program.on(device);
  const cuda::Routes needed = program.routes_for(plan, device, limits);
  if ((needed & ~status.routes_where(Verdict::State::Agrees)) == 0) return true;
  if (needed & status.routes_where(Verdict::State::Differs) || (cpu_plays_gpu && device.is_cpu()))
    return false;
  has_news_ = true;
  // A check would run after the capture, when the addresses among its numbers may be stale.
  if (device.is_cuda() && ((needed & ~status.requested) == 0 || is_capturing(device))) return false;
  const Request made = request();
  for (int i = 0; i < cuda::kRouteCount; ++i) {
    const cuda::Route route{i};
    if (!(cuda::routes(route) & needed & ~status.requested)) continue;
    jobs_.push_back({program, device, route, program.recipe(plan, device, route), made.check});
    ++changes_;
  }
  status.requested |= needed;
  status.missed_bytes += made.missed_bytes;
  return false;
}

bool KernelCache::must_launch(Program& program, const Plan& plan, at::Device device,
                              cuda::Limits limits) {
  if (!lacks_kernel || is_ready(program, plan, device, [] { return Request(); }, limits))
    return true;
  *lacks_kernel = true;
  return false;
}

void KernelCache::poll(bool has_waited) {
  if (!std::exchange(has_news_, false) && !has_waited) return;
  for (CompileJob& job : jobs_) {
    if (job.device.is_cuda() || job.program.on(job.device).missed_bytes >= kBytesThatPay)
      job.start();
  }
  check_compiled();
}

py::list KernelCache::awaited(bool is_patient) {
  const auto is_new_on_cpu = [](const CompileJob& job) {
    return job.is_new && job.device.is_cpu();
  };
  const bool waits_for_cpus =
      is_patient && std::count_if(jobs_.begin(), jobs_.end(), is_new_on_cpu) <= kAwaitedOnCpus;
  py::list futures;
  for (CompileJob& job : jobs_) {
    // A model does not wait either for one more route of a program, as a new size may need.
    const bool is_first_route = !job.program.on(job.device).routes_where(Verdict::State::Agrees);
    const bool is_awaited = job.device.is_cpu() ? waits_for_cpus : is_patient || is_first_route;
    if (!std::exchange(job.is_new, false) || !is_awaited) continue;
    job.start();
    futures.append(job.future);
  }
  return futures;
}

void KernelCache::forget() { jobs_.clear(), programs_.clear(), ++changes_; }

void KernelCache::CompileJob::start() {
  if (future) return;
  const py::gil_scoped_acquire locked;
  const py::cpp_function note([flag = is_compiled] { *flag = true; });
  future = recipe.start(note).release();
}

void KernelCache::check_compiled() {
  const auto apart_from_operators_check = scoped<bool*>(lacks_kernel, nullptr);
  for (auto job = jobs_.begin(); job != jobs_.end();) {
    // While a graph is being captured nothing runs, so nothing can be compared.
    if (!*job->is_compiled || is_capturing(job->device)) {
      ++job;
      continue;
    }
    job->program.on(job->device).verdicts[int(job->route)].settle(job->device, [&] {
      return job->check ? job->check(job->program, job->route, job->device) : "";
    });
    py::gil_scoped_acquire(), job->future.dec_ref();
    job = jobs_.erase(job), ++changes_, ++Path::epoch;
  }
}

}  // namespace add2::fuse
