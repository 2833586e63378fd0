// Learns which operators of a program gain nothing from being deferred, such as the cast of a
// weight that a matrix product needs at once. They are then left to torch, which costs the host far
// less.
//
// A mistake here only changes what is fused, so sites may collide, and threads may race.
#pragma once

#include <atomic>
#include <cstdint>

namespace add2::fuse {

// One operator's place in a program.
class Site {
 public:
  // After a few tries without a gain, only one visit in many is tried, in case the program changes.
  // A program's sites are all tried in the same call. Otherwise each mix of tried and skipped
  // operators could need a kernel of its own, and the call would wait for the compiler.
  bool is_worth_trying() {
    const int visits = idle_visits_.load(std::memory_order_relaxed);
    idle_visits_.store(visits + 1 < kTries + kPeriod ? visits + 1 : kTries,
                       std::memory_order_relaxed);
    return visits < kTries || visits == kTries + kPeriod - 1;
  }

  void note_gain() { idle_visits_.store(0, std::memory_order_relaxed); }

  static Site& at(uint64_t hash) {
    static Site all[1 << 16];
    Site& site = all[hash >> 48];
    if (site.tag_.load(std::memory_order_relaxed) != uint16_t(hash >> 32))
      site.tag_.store(hash >> 32, std::memory_order_relaxed), site.note_gain();
    return site;
  }

 private:
  static constexpr int kTries = 2, kPeriod = 64;

  std::atomic<uint16_t> tag_{0};
  std::atomic<uint8_t> idle_visits_{0};
};

// Of the operator that this thread is recording or running, if it is being tried.
inline thread_local Site* current_site = nullptr;

// The operators that a call or a backward pass has made so far. They identify the next one's site.
class Path {
 public:
  explicit Path(const void* origin = nullptr)
      : hash_(mixed(epoch.load(std::memory_order_relaxed), origin)) {}

  // A new kernel or verdict can give any operator something to fuse with, so it starts a new epoch.
  static inline std::atomic<uint64_t> epoch{0};

  // Null for the first few operators: short programs lose little, and their paths are all alike.
  Site* advance(const void* op) {
    hash_ = mixed(hash_, op);
    return ++length_ > kShortest ? &Site::at(hash_) : nullptr;
  }

 private:
  static constexpr int64_t kShortest = 16;

  static uint64_t mixed(uint64_t hash, const void* item) {
    return ((hash >> 29 ^ hash) + reinterpret_cast<uintptr_t>(item)) * 0x9E3779B97F4A7C15;
  }

  uint64_t hash_;
  int64_t length_ = 0;
};

}  // namespace add2::fuse
