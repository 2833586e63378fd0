// The end of a source that is compiled at run time for the CPU: it exports the loop of add2::Op.
// ADD2_SIGNATURE is the common dtype, and perhaps each operand's.
#pragma once

#include "add2/cpu/loop.h"

#ifdef _WIN32
#define ADD2_EXPORT extern "C" __declspec(dllexport)
#else
#define ADD2_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace add2::cpu {

ADD2_EXPORT void add2_entry(Loop& loop, DType common, Isa isa) {
  loop = DenseLoop<Op, ADD2_SIGNATURE>::make(common, isa);
}

}  // namespace add2::cpu
