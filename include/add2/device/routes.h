// The list of routes. Each has a body: a struct that derives from the kernel's plain argument and
// adds the code. Bodies need no CUDA, so the tests also run them on the CPU, thread by thread.
#pragma once

#include "add2/device/batched.h"
#include "add2/device/dense.h"
#include "add2/device/narrow.h"
#include "add2/device/rows.h"
#include "add2/device/scattered.h"
#include "add2/device/strided.h"
#include "add2/device/tiled.h"

namespace add2::cuda {

enum class Route {
  Flat,
  Offset,
  Broadcast,
  Strided,
  Rows,
  Tiled,
  TiledElements,
  Narrow,
  Batched,
  Scattered,
  AnyRank,
  Untyped
};

constexpr int kRouteCount = int(Route::Untyped) + 1;

template <Route route, class Sig>
using BodyOf =
    TypeAt<int(route),
           Types<Flat<Sig>, Offset<Sig>, Strided<Sig, /*AnyAccess=*/false>, Strided<Sig>, Rows<Sig>,
                 Tiled<Sig, Sig::kWidth>, Tiled<Sig, 1>, Narrow<Sig>, Batched<Sig>, Scattered<Sig>,
                 Scattered<Sig, kAnyRank>, Scattered<Sig, kAnyRank, true>>>;

}  // namespace add2::cuda
