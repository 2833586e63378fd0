// Code, with its kernels: one for each route that it takes, or one that goes row by row.
#pragma once

#include <map>

#include "../runtime/compiled.h"
#include "add2/cuda/rowwise.h"
#include "codegen.h"

namespace add2::fuse {

class Program {
 public:
  struct Status {
    cuda::Routes requested = 0, trusted = 0, rejected = 0;
    int64_t missed_bytes = 0;  // What it would have saved, had it been ready.
  };

  explicit Program(const Code& code)
      : routed_(Source(code).text(), Generated::Kind::Program), shape_(row_shape_of(code)) {
    if (shape_) rowwise_.emplace(source(), rowwise_name(*shape_));
  }

  static std::string rowwise_name(cuda::RowShape shape) {
    const auto [width, threads, packs, sure] = shape;
    return "add2::cuda::rowwise<add2::Op, " +
           c10::Join(", ", std::array{width, threads, packs, sure}) + ">";
  }

  // For a self-check of a kernel that reduces: where it is to leave its checksums.
  uint32_t* checksums = nullptr;

  const std::string& source() const { return routed_.source(); }
  Status& on(at::Device device) { return statuses_[device.is_cuda() ? device.index() : -1]; }

  // Where there is only one kernel, it counts as the flat route.
  cuda::Routes routes_for(const Plan& plan, at::Device device, cuda::Limits limits = {}) {
    return rowwise_ ? cuda::routes(cuda::Route::Flat) : routed_.routes_for(plan, device, limits);
  }

  Recipe recipe(const Plan& plan, at::Device device, cuda::Route route) const {
    return rowwise_ ? rowwise_->recipe(device) : routed_.recipe(plan, device, route);
  }

  void launch(const Plan& plan, const Numbers& numbers, at::Device device,
              cuda::Limits limits = {}) {
    if (!rowwise_) return routed_.launch(plan, numbers.data(), device, limits);
    const cuda::RowwiseLaunch launch(plan, *shape_, checksums);
    rowwise_->start(device, {launch.blocks, shape_->block_threads()}, launch.arguments,
                    *numbers.data());
  }

 private:
  Generated routed_;
  std::optional<cuda::RowShape> shape_;
  std::optional<CompiledKernel> rowwise_;
  std::map<int, Status> statuses_;
};

}  // namespace add2::fuse
