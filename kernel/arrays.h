// add on memory that torch does not own: NumPy, CuPy and Numba arrays, which Python has checked.
#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <tuple>
#include <vector>

namespace add2 {

// The address of the first element, the dtype, and the strides in elements, which may be negative.
// Without strides it is a number in host memory.
using RawArray = std::tuple<uintptr_t, c10::ScalarType, std::optional<std::vector<int64_t>>>;

// `operands` are the output, the two inputs and, unless it is 1, alpha. With no streams the arrays
// are in host memory. Otherwise the add runs on the first stream, after what all of them hold and
// before what they are given next.
void add_arrays(const std::vector<int64_t>& shape, c10::ScalarType common,
                const std::vector<RawArray>& operands, const std::vector<uintptr_t>& streams);

}  // namespace add2
