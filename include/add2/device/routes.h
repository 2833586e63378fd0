// The list of routes. Each has a body: a struct that derives from the kernel's plain argument and
// adds the code. Bodies need no CUDA, so the tests also run them on the CPU, thread by thread.
#pragma once

#include "add2/device/batched.h"
#include "add2/device/dense.h"
#include "add2/device/gapped.h"
#include "add2/device/narrow.h"
#include "add2/device/scattered.h"
#include "add2/device/skewed.h"
#include "add2/device/strided.h"
#include "add2/device/tiled.h"

namespace add2::cuda {

enum class Route {
  Flat,
  Offset,
  Broadcast,
  Strided,
  Gapped,
  Tiled,
  TiledElements,
  Skewed,
  Narrow,
  Batched,
  Scattered,
  AnyRank,
  Untyped
};

constexpr int kRouteCount = int(Route::Untyped) + 1;

// Whether a route's one kernel serves calls with numbers and without.
ADD2_FN constexpr bool always_asks_for_numbers(Route route) {
  return route == Route::Broadcast || route == Route::Strided || route >= Route::Scattered;
}

template <class Sig>
using Bodies =
    Types<Flat<Sig>, Offset<Sig>, Strided<Sig, /*AnyAccess=*/false>, Strided<Sig>, Gapped<Sig>,
          Tiled<Sig, Sig::kWidth>, Tiled<Sig, 1>, Skewed<Sig>, Narrow<Sig>, Batched<Sig>,
          Scattered<Sig>, Scattered<Sig, kAnyRank>, Scattered<Sig, kAnyRank, /*Untyped=*/true>>;

template <Route route, class Sig, bool HasNumbers = false>
using BodyOf =
    TypeAt<int(route), Bodies<std::conditional_t<HasNumbers || always_asks_for_numbers(route),
                                                 WithNumbers<Sig>, Sig>>>;

}  // namespace add2::cuda
