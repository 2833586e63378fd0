// Code, with its kernels: one for each route that it takes, or a single one if it goes row by row
// or is a grid reduction.
#pragma once

#include <map>

#include "../runtime/compiled.h"
#include "../schedule/code.h"
#include "../verify/verdict.h"

namespace add2::fuse {

// A grid reduction's own arguments, with the addresses filled in.
struct GridLaunch {
  CompiledKernel::Grid grid;
  std::array<uint64_t, 20> words;
};

class Program {
 public:
  struct Status {
    std::array<Verdict, cuda::kRouteCount> verdicts;
    cuda::Routes requested = 0;
    int64_t missed_bytes = 0;  // What it would have saved, had it been ready.

    cuda::Routes routes_where(Verdict::State state) const;
  };

  explicit Program(const Code& code);

  const std::string& source() const { return routed_.source(); }
  Status& on(at::Device device) { return statuses_[device.is_cuda() ? device.index() : -1]; }

  // Where there is only one kernel, it counts as the flat route.
  cuda::Routes routes_for(const Plan& plan, at::Device device, cuda::Limits limits = {});
  Recipe recipe(const Plan& plan, at::Device device, cuda::Route route) const;

  // `checksums` is for the check of a kernel that goes row by row.
  void launch(const Plan& plan, const Numbers& numbers, at::Device device, cuda::Limits limits = {},
              uint32_t* checksums = nullptr);

  // The plan has the inputs of the terms, and their three dimensions in order.
  void launch(const GridLaunch& launch, const Plan& plan, const Numbers& numbers,
              at::Device device);

 private:
  Generated routed_;
  std::optional<cuda::RowShape> shape_;
  std::optional<CompiledKernel> single_;
  std::map<int, Status> statuses_;
};

// An iota has no memory. Its operand gets this address, which is 0 as a 32-bit count of int32s.
inline char* const kIotaAddress = reinterpret_cast<char*>(uintptr_t{1} << 40);

// Gives a plan that has its operands the dimensions of a domain, in the form that the last
// instruction's kind of kernel takes. `strides[k]` are operand k's.
void add_dims(Plan& plan, Instruction::Kind last, at::IntArrayRef sizes,
              c10::ArrayRef<at::IntArrayRef> strides);

}  // namespace add2::fuse
