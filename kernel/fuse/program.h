// Code, with its kernels: one for each route that it takes, or one that reduces along rows.
#pragma once

#include <map>

#include "../runtime/compiled.h"
#include "add2/cuda/rowwise.h"
#include "source.h"

namespace add2::fuse {

class Program {
 public:
  struct Standing {
    cuda::Routes ordered = 0, trusted = 0, rejected = 0;
    int64_t missed_bytes = 0;  // What it would have saved, had it been ready.
  };

  explicit Program(const Code& code) : routed_(Source(code).text(), Generated::Kind::Program) {
    const Instruction& last = code.back();
    if (last.kind != Instruction::Kind::Rowwise) return;
    rowwise_.emplace(source(), c10::str("add2::cuda::rowwise<add2::Op, ", last.input[0], ", ",
                                        last.input[1], ">"));
  }

  // For a self-check of a kernel that reduces: where it is to leave its witnesses.
  uint32_t* witnesses = nullptr;

  const std::string& source() const { return routed_.source(); }
  Standing& on(at::Device device) { return standings_[device.is_cuda() ? device.index() : -1]; }

  // Where there is only one kernel, it counts as the flat route.
  cuda::Routes routes_for(const Plan& plan, at::Device device,
                          cuda::Routes allowed = cuda::kTypedRoutes) {
    return rowwise_ ? cuda::routes(cuda::Route::Flat) : routed_.routes_for(plan, device, allowed);
  }

  Recipe recipe(const Plan& plan, at::Device device, cuda::Route route) const {
    return rowwise_ ? rowwise_->recipe(device) : routed_.recipe(plan, device, route);
  }

  void launch(const Plan& plan, const Numbers& numbers, at::Device device,
              cuda::Routes allowed = cuda::kTypedRoutes) {
    if (!rowwise_) return routed_.launch(plan, numbers.data(), device, allowed);
    const cuda::RowwiseLaunch launch(plan, witnesses);
    rowwise_->start(device, {launch.blocks, launch.threads, launch.shared_bytes}, launch.arguments,
                    *numbers.data());
  }

 private:
  Generated routed_;
  std::optional<CompiledKernel> rowwise_;
  std::map<int, Standing> standings_;
};

}  // namespace add2::fuse
