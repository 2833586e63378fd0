// What a fused program runs in and with: numbered stretches of memory, and launches that refer to
// them by number. add2/_fuse/ makes the launches.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <variant>

#include "../runtime/generated.h"
#include "add2/torch/call.h"

namespace add2::fuse {

using at::Tensor;
using Number = std::variant<int64_t, double>;

// A tensor around a storage, made without the dispatcher.
inline Tensor tensor_on(c10::Storage storage, at::ScalarType dtype, at::IntArrayRef sizes,
                        at::IntArrayRef strides, int64_t offset = 0) {
  const auto key = storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

// A storage of that size, whose memory is yet to be allocated.
inline c10::Storage promised_storage(size_t bytes, at::Device device) {
  c10::Allocator* allocator = c10::GetCPUAllocator();
#ifdef ADD2_WITH_CUDA
  if (device.is_cuda()) allocator = c10::cuda::CUDACachingAllocator::get();
#endif
  return {c10::Storage::use_byte_size_t(), bytes, at::DataPtr(nullptr, device), allocator,
          /*resizable=*/true};
}

inline void fulfil(const c10::Storage& promised) {
#ifdef ADD2_WITH_CUDA
  std::optional<CurrentStream> on_its_device;
  if (promised.device().is_cuda()) on_its_device.emplace(promised.device());
#endif
  promised.set_data_ptr_noswap(promised.allocator()->allocate(promised.nbytes()));
}

struct Memory {
  c10::Storage storage;
  // Offsets count from this byte. It is aligned to a pack, so they tell how an operand is aligned,
  // and equal views of any part of a buffer have equal offsets.
  int64_t base = 0;

  static Memory around(const Tensor& tensor) {
    const int64_t start = tensor.storage_offset() * tensor.element_size();
    return {tensor.storage(), start - Range(tensor, 0).begin % cuda::kPackBytes};
  }

  int64_t offset_of(const Tensor& tensor) const {
    return tensor.storage_offset() * tensor.element_size() - base;
  }
};

// A launch's numbers, as the state of its functor.
constexpr size_t kMaxNumbers = 96;

class Launch {
 public:
  // The number of its memory, its offset in bytes, its dtype, and its strides.
  using Operand = std::tuple<int, int64_t, at::ScalarType, std::vector<int64_t>>;
  // The place of a call's number, or -1 and a constant; and whether to take its reciprocal.
  using Source = std::tuple<int, Number, bool>;

  Launch(Generated& kernels, at::Device device, const std::vector<int64_t>& sizes, int outputs,
         std::vector<Operand> operands, std::vector<Source> numbers)
      : kernels_(kernels),
        device_(device),
        operands_(std::move(operands)),
        numbers_(std::move(numbers)),
        // The functor's own types say all, so the common dtype is one that rounds none of them.
        plan_(DType::Float64) {
    TORCH_CHECK(operands_.size() <= kMaxOperands && numbers_.size() <= kMaxNumbers);
    for (const auto& [memory, offset, dtype, strides] : operands_) {
      // Any address but null will do until it runs.
      plan_.operands < outputs ? plan_.add_output(this, *engine_dtype(dtype))
                               : plan_.add_input(this, *engine_dtype(dtype));
    }
    for (size_t d = sizes.size(); d-- > 0;) {
      plan_.add_dim(sizes[d], [&](int k) { return std::get<3>(operands_[k]).at(d); });
    }
    plan_.simplify();
  }

  void run(const std::vector<Memory>& memories, const std::vector<Number>& numbers) const {
    Plan plan = plan_.copy();
    for (int k = 0; k < plan.operands; ++k) {
      const Memory& memory = memories.at(std::get<0>(operands_[k]));
      const void* data = k < plan.outputs ? memory.storage.mutable_data() : memory.storage.data();
      TORCH_CHECK(data, "add2.fuse: an operand has lost its memory");
      plan.operand[k].data =
          static_cast<char*>(const_cast<void*>(data)) + memory.base + std::get<1>(operands_[k]);
    }
    start(plan, numbers);
  }

  // The launch is dense, and runs on each row of `columns`, which has a list for each operand.
  void run_batch(const std::vector<at::TensorList>& columns,
                 const std::vector<Number>& numbers) const {
    Plan plan = plan_.copy();
    Batch batch;
    for (size_t row = 0; row < columns[0].size(); ++row) {
      for (int k = 0; k < plan.operands; ++k) {
        const Tensor& tensor = columns[k][row];
        if (k < plan.outputs) bump_version(tensor);
        const void* data = k < plan.outputs ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
        batch.data.push_back(plan.operand[k].data = static_cast<char*>(const_cast<void*>(data)));
      }
      batch.numel.push_back(plan.numel = plan.dim[0].size = columns[0][row].numel());
      if (device_.is_cpu()) start(plan, numbers);
    }
    plan.batch = &batch;
    if (device_.is_cuda()) start(plan, numbers);
  }

 private:
  void start(const Plan& plan, const std::vector<Number>& given) const {
    Scalar state[kMaxNumbers];
    for (size_t i = 0; i < numbers_.size(); ++i) {
      const auto& [place, constant, inverts] = numbers_[i];
      state[i] =
          std::visit([inverts = inverts](auto x) { return inverts ? Scalar(1.0 / x) : Scalar(x); },
                     place < 0 ? constant : given.at(place));
    }
    kernels_.launch(plan, state, device_);
  }

  Generated& kernels_;
  at::Device device_;
  std::vector<Operand> operands_;
  std::vector<Source> numbers_;
  Plan plan_;
};

// The memories of one run.
struct Workspace {
  std::vector<Memory> memories;

  Memory& at(size_t index) {
    if (memories.size() <= index) memories.resize(index + 1);
    return memories[index];
  }

  Tensor view(size_t index, int64_t offset, at::ScalarType dtype, const std::vector<int64_t>& sizes,
              const std::vector<int64_t>& strides) const {
    const Memory& memory = memories.at(index);
    TORCH_CHECK(memory.storage, "add2.fuse: an operand has lost its memory");
    return tensor_on(memory.storage, dtype, sizes, strides,
                     (memory.base + offset) / int64_t(c10::elementSize(dtype)));
  }
};

}  // namespace add2::fuse
