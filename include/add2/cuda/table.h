// One functor's GPU kernels, by dtypes and route. They are built ahead of time, or else compiled
// when they are first needed.
#pragma once

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "add2/device/routes.h"
#include "add2/plan.h"

namespace add2::cuda {

using Routes = uint32_t;

template <class... Each>
constexpr Routes routes(Each... route) {
  return ((Routes{1} << int(route)) | ...);
}

constexpr Routes kTypedRoutes = routes(Route::Untyped) - 1;

// What a family of kernels is compiled for.
struct Key {
  DType common;
  DType stored[kMaxOperands];
  bool has_numbers = false;

  bool operator<(const Key& other) const { return memcmp(this, &other, sizeof(Key)) < 0; }
};

inline Key key_of(const Plan& plan) {
  Key key{plan.dtype, {}, plan.has_constant()};
  for (int k = 0; k < plan.operands; ++k) key.stored[k] = plan.operand[k].dtype;
  return key;
}

// The type that the untyped kernel of a common dtype works in. Integers wrap, so they can be
// computed in more bits and cut down afterwards; on an H100, 32 bits are up to 1.6 times as fast as
// 64.
constexpr DType untyped_dtype(DType common) {
  if (common == DType::Float16 || common == DType::BFloat16) return DType::Float32;
  return common < DType::Int32 ? DType::Int32 : common;
}

struct Kernel {
  struct OnDevice {
    int device;
    void* function = nullptr;  // A CUfunction.
    bool waits = false;        // For the kernel before it, so that it may be started early.
  };

  const void* built = nullptr;
  std::map<int, OnDevice> on_device;
  std::atomic<const OnDevice*> latest{nullptr};  // It can be read without the lock.
  std::string failure;                           // Of its compilation, which is not tried twice.
};

// The kernels of one signature.
struct Family {
  Key key;
  Routes built = 0;
  std::atomic<Routes> checked{0};  // Of the rest, for those who check what is compiled.
  Kernel kernel[kRouteCount];
};

class Table {
 public:
  // Defines the type add2::Op for the compiler. Empty if there are only the built kernels.
  std::string source;
  bool takes_numbers = false, is_heavy = false;  // As the functor says.
  // Whether each call is either tiny or routed as a large one, so that new sizes compile little.
  bool has_two_sizes = false;
  std::vector<int> architectures;  // That the built kernels were compiled for, such as 90.
  std::mutex mutex;                // Guards each Kernel's `on_device` and `failure`.

  Family& family(const Key& key) {
    Family* const latest = latest_.load(std::memory_order_acquire);
    if (latest && memcmp(&latest->key, &key, sizeof(Key)) == 0) return *latest;
    const std::lock_guard lock(mutex);
    const auto [found, is_new] = families_.try_emplace(key);
    if (is_new) found->second.key = key;
    latest_.store(&found->second, std::memory_order_release);
    return found->second;
  }

  // Only before the first launch.
  void add(const Key& key, Route route, const void* kernel) {
    Family& added = route == Route::Untyped ? untyped_[key.common] : family(key);
    added.key = key;
    added.built |= routes(route);
    added.kernel[int(route)].built = kernel;
  }

  // Whether every call of these dtypes runs without a compiler, up to kUsualRank dimensions.
  bool is_built_for(const Key& key) {
    return untyped_.count(untyped_dtype(key.common)) ||
           (family(key).built & routes(Route::Scattered));
  }

  // Null unless a built kernel can read this plan's dtypes at run time.
  Family* untyped(const Plan& plan) {
    const auto found = untyped_.find(untyped_dtype(plan.dtype));
    if (found == untyped_.end()) return nullptr;
    for (int k = 0; k < plan.operands; ++k) {
      const auto moves = k < plan.outputs ? untyped_stores : untyped_loads;
      if (!moves(plan.operand[k].dtype, found->second.key.stored[k])) return nullptr;
    }
    return &found->second;
  }

 private:
  std::atomic<Family*> latest_{nullptr};
  std::map<Key, Family> families_;
  std::map<DType, Family> untyped_;
};

// Defined in the file that builds the functor's kernels.
template <class Op>
Table& table_of();

}  // namespace add2::cuda
