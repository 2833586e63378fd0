// What a fused kernel does to one element. It holds no size, stride, address or
// number, so equal layers share a kernel, at any length.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "add2/device/row_shape.h"
#include "add2/plan.h"

namespace add2::fuse {

constexpr int kMaxNumbers = 128;

using Numbers = c10::SmallVector<uint64_t, 16>;

// An instruction's value is known by the instruction's place.
struct Instruction {
  enum class Kind : uint8_t {
    Load,
    Number,
    Cast,
    Apply,
    Bound,   // Checks an index: (index, size, mask).
    Gather,  // (offset, index, the table's address, stride)
    Reduce,
    Store,
    Term,     // In place of a Store, in the code of a grid reduction.
    Rowwise,  // Ends the code of a kernel that goes row by row. Its inputs hold a RowShape.
    Grid,     // Ends the code of a grid reduction. Its functor is the kernel's name.
  };
  static constexpr int kMaxInputs = 10;

  const char* functor = nullptr;  // Or the order of a reduction.
  Kind kind;
  DType dtype, common = {};
  uint8_t slot = 0;    // Which of the kernel's inputs, numbers or outputs.
  int8_t half = -1;    // Of a slot that is two neighbours in memory.
  uint8_t inputs = 0;  // The functor's arguments, which are followed by its members.
  uint8_t members = 0;
  cuda::Extent extent = {};     // Of a slot in a kernel that is not pointwise.
  uint16_t uncast = 0;          // Bit i: input i is not cast to the common dtype.
  uint16_t is_checksummed = 0;  // A check is shown its value before it is rounded.
  std::array<uint16_t, kMaxInputs> input = {};

  bool is_iota() const { return extent >= cuda::Extent::Iota; }

  c10::ArrayRef<uint16_t> sources() const {
    return {input.data(), kind == Kind::Cast ? 1u : inputs};
  }
};

static_assert(std::has_unique_object_representations_v<Instruction>, "its bytes are a key");

using Code = std::vector<Instruction>;

inline std::string_view bytes_of(const Code& code) {
  return {reinterpret_cast<const char*>(code.data()), code.size() * sizeof(Instruction)};
}

inline std::optional<cuda::RowShape> row_shape_of(const Code& code) {
  if (code.back().kind != Instruction::Kind::Rowwise) return std::nullopt;
  return read<cuda::RowShape>(code.back().input.data());
}

// The integer that holds two elements.
inline DType pair_of(DType dtype) { return DType(int(DType::Int16) + ceil_log2(size_of(dtype))); }

inline DType slot_dtype(const Instruction& access) {
  return access.half < 0 ? access.dtype : pair_of(access.dtype);
}

}  // namespace add2::fuse
