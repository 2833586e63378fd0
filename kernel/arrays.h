// add on memory that torch does not own: NumPy, CuPy and Numba arrays, which Python has checked.
#pragma once

#include <c10/core/Scalar.h>

#include <tuple>
#include <variant>
#include <vector>

namespace add2 {

// The address of the first element, the dtype, and the strides in elements, which may be negative.
using RawArray = std::tuple<uintptr_t, c10::ScalarType, std::vector<int64_t>>;
using RawOperand = std::variant<RawArray, c10::Scalar>;

// `operands` are the output and the two inputs. With no streams they are in host memory. Otherwise
// the add runs on the first stream, after what all of them hold and before what they are given
// next.
void add_arrays(const std::vector<int64_t>& shape, c10::ScalarType common,
                const std::vector<RawOperand>& operands, const c10::Scalar& alpha,
                const std::vector<uintptr_t>& streams);

}  // namespace add2
