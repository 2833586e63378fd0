// Loads kernels and launches them, as cheaply as CUDA allows, and explains a failure.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "add2/cuda/router.h"

#if CUDA_VERSION < 12050
#error "add2 needs CUDA 12.5 or later"
#endif

namespace add2::cuda {

// From source code, the name of a kernel in it and an architecture such as 90, to a binary and the
// kernel's symbol there. It throws NoKernel if it cannot. Null in a program that has no compiler.
inline std::pair<std::string, std::string> (*compiler)(const std::string& source,
                                                       const std::string& name,
                                                       int architecture) = nullptr;

// Fetched by name, so that nothing links against the driver and import works without one.
inline void* driver_function(const char* name) {
  void* found = nullptr;
  // A driver refuses a version above its own, and torch runs on any of its major version.
  cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableLegacyStream);
  if (!found) throw std::runtime_error("add2 needs a driver for CUDA 12.0 or later");
  return found;
}

#define ADD2_DRIVER(function)                                              \
  [] {                                                                     \
    static void* const address = ::add2::cuda::driver_function(#function); \
    return reinterpret_cast<decltype(&function)>(address);                 \
  }()

inline int architecture_of(int device) {
  int major = 0, minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  return 10 * major + minor;
}

// The source of a kernel, and its name there.
inline std::pair<std::string, std::string> spell(const Table& table, const Key& key, Route route,
                                                 int operands) {
  const std::string common = name_of(key.common);
  std::string types = common;
  for (int k = 0; k < operands; ++k) (types += ", ") += name_of(key.stored[k]);
  return {"#define ADD2_COMMON " + common + "\n#include \"add2/device/kernel.cuh\"\n" +
              table.source + "\nnamespace add2::cuda {\nusing Body = BodyOf<Route(" +
              std::to_string(int(route)) + "), Signature<Op, " + types + ">, " +
              std::to_string(key.has_numbers) + ">;\n}\n",
          "add2::cuda::kernel<add2::cuda::Body>"};
}

// Puts kernels on one GPU, and starts them on its stream.
class Gpu {
 public:
  // `architectures` are those that the built kernels were compiled for.
  Gpu(Stream stream, const std::vector<int>& architectures)
      : stream_(stream), architectures_(architectures) {}

  // `spelling()` gives the source and name of a kernel that was not built. Throws NoKernel.
  template <class Spelling>
  Kernel::OnDevice find(Kernel& kernel, std::mutex& mutex, const Spelling& spelling) const {
    const Kernel::OnDevice* latest = kernel.latest.load(std::memory_order_acquire);
    if (latest && latest->device == stream_.device) return *latest;
    std::unique_lock lock(mutex);
    if (kernel.on_device.count(stream_.device))
      return *(kernel.latest = &kernel.on_device[stream_.device]);
    std::string failure = kernel.failure;
    lock.unlock();  // The compiler takes Python's lock, which another caller may hold.

    Kernel::OnDevice loaded;
    try {
      ensure_context();
      if (failure.empty()) loaded = kernel.built ? load(kernel.built) : compile(spelling());
    } catch (const NoKernel& error) {
      failure = error.what();
    }
    lock.lock();
    if (!failure.empty()) throw NoKernel(kernel.failure = failure);
    return *(kernel.latest = &kernel.on_device.emplace(stream_.device, loaded).first->second);
  }

  void start(Kernel::OnDevice kernel, int64_t blocks, int threads, uint32_t shared_bytes,
             const void** arguments) const {
    CUlaunchAttribute early{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    early.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig config{uint32_t(blocks), 1, 1, uint32_t(threads), 1, 1};
    config.sharedMemBytes = shared_bytes;
    config.hStream = stream_.handle;
    config.attrs = &early;
    config.numAttrs = kernel.waits;
    const auto attempt = [&] {
      return ADD2_DRIVER(cuLaunchKernelEx)(&config, static_cast<CUfunction>(kernel.function),
                                           const_cast<void**>(arguments), nullptr);
    };
    CUresult result = attempt();
    if (result == CUDA_ERROR_INVALID_CONTEXT || result == CUDA_ERROR_INVALID_HANDLE) {
      ensure_context();
      result = attempt();
    }
    check(result);
  }

 private:
  // A new thread has none until the runtime gives it one. One that the program has set must stay.
  void ensure_context() const {
    CUcontext current = nullptr;
    ADD2_DRIVER(cuCtxGetCurrent)(&current);
    if (!current) check(cudaSetDevice(stream_.device));
  }

  Kernel::OnDevice load(const void* built) const {
    cudaFuncAttributes attributes;
    cudaFunction_t function;
    check(cudaFuncGetAttributes(&attributes, built));
    check(cudaGetFuncBySymbol(&function, built));
    // Whether it waits depends on the PTX that it came from, not on the GPU.
    return {stream_.device, function, attributes.ptxVersion >= 90};
  }

  Kernel::OnDevice compile(const std::pair<std::string, std::string>& spelling) const {
    if (!compiler) throw NoKernel("add2: this program has no compiler for a missing kernel");
    const int architecture = architecture_of(stream_.device);
    const auto [binary, symbol] = compiler(spelling.first, spelling.second, architecture);
    CUlibrary library;  // Stays loaded.
    CUkernel kernel;
    CUfunction function;
    CUresult result = ADD2_DRIVER(cuLibraryLoadData)(&library, binary.data(), nullptr, nullptr, 0,
                                                     nullptr, nullptr, 0);
    if (!result) result = ADD2_DRIVER(cuLibraryGetKernel)(&kernel, library, symbol.c_str());
    if (!result) result = ADD2_DRIVER(cuKernelGetFunction)(&function, kernel);
    if (result && result != CUDA_ERROR_OUT_OF_MEMORY)
      throw NoKernel("this GPU does not load the compiled kernel: " + text_of(result));
    check(result);
    return {stream_.device, function, architecture >= 90};
  }

  static std::string text_of(CUresult result) {
    const char* text = "unknown error";
    ADD2_DRIVER(cuGetErrorString)(result, &text);
    return text;
  }

  static void check(CUresult result) {
    if (result) throw std::runtime_error("add2: kernel launch failed: " + text_of(result));
  }

  void check(cudaError_t error) const {
    if (error == cudaSuccess) return;
    cudaGetLastError();  // Otherwise the next torch call would report it again.
    std::string message = std::string("add2: kernel launch failed: ") + cudaGetErrorString(error);
    if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction ||
        error == cudaErrorUnsupportedPtxVersion) {
      const auto dotted = [](int n) {
        return std::to_string(n / 10) + "." + std::to_string(n % 10);
      };
      message += ". The kernels were compiled for architecture";
      for (const int architecture : architectures_) message += " " + dotted(architecture);
      message += "; rebuild them for this GPU with TORCH_CUDA_ARCH_LIST=" +
                 dotted(architecture_of(stream_.device));
    }
    throw std::runtime_error(message);
  }

  Stream stream_;
  const std::vector<int>& architectures_;
};

// Runs a plan on a GPU.
class Driver : public Router {
 public:
  Driver(Table& table, const Plan& plan, const void* op, Stream stream, Limits limits = {})
      : Router(table, limits),
        operands_(plan.operands),
        op_(op),
        numbers_(numbers_of(plan)),
        // Of a tensor too large for the cache, the kernel before this one has left the end there,
        // and the one after will want the start.
        backwards_(!plan.batch && plan.bytes(0) >= tuning::kBackwardsBytes),
        gpu_(stream, table.architectures) {}

 private:
  void start_in(Family& family, const Launch& launch) override {
    const void* arguments[] = {&backwards_, launch.arguments, op_, &numbers_};
    gpu_.start(kernel_for(family, launch.route), launch.blocks, launch.threads, launch.shared_bytes,
               arguments);
    has_written_ = true;
  }

  Kernel::OnDevice kernel_for(Family& family, Route route) const {
    try {
      return gpu_.find(family.kernel[int(route)], table_.mutex,
                       [&] { return spell(table_, family.key, route, operands_); });
    } catch (const NoKernel& missing) {
      if (has_written_) throw std::runtime_error(missing.what());
      throw;
    }
  }

  int operands_;
  const void* op_;
  Numbers<kMaxOperands> numbers_;
  bool backwards_, has_written_ = false;
  Gpu gpu_;
};

}  // namespace add2::cuda
