// The functors that are compiled for both devices, besides Add and Lerp.
#pragma once

#include "add2/functors/add_squares.h"
#include "add2/functors/gated_add.h"
#include "add2/functors/sigmoid.h"

#define ADD2_FOR_EACH_FUNCTOR(_) \
  _(Sigmoid)                     \
  _(SigmoidBackward)             \
  _(AddSquares)                  \
  _(AddSquaresBackward)          \
  _(GatedAdd)
