// The shape of each route's blocks, which a kernel and its launch must agree on.
//
// A plain figure such as 0.96 is a share of the memory limit, and 1.07x is the speed against torch.
// They were measured on an H200, unless an H100 is named.
#pragma once

#include "add2/device/pack.h"

namespace add2::cuda {

// What a kernel's shape depends on.
struct Operands {
  int inputs;
  int largest;            // The size of the largest element.
  bool is_heavy = false;  // See Functor.

  // Elements in a pack.
  ADD2_FN constexpr int width() const { return kPackBytes / largest; }

  // `count`, halved for each doubling of the inputs past `few`: each input takes registers.
  ADD2_FN constexpr int spare(int count, int few) const {
    return clamped(count >> ceil_log2(ceil_div(inputs, few)), 1, count);
  }
};

struct BlockShape {
  int threads;
  int steps;  // How many packs, or single elements, a thread takes of each operand.

  ADD2_FN constexpr int size() const { return threads * steps; }
};

// A thread takes eight elements, as torch's do, in up to four packs. Between two torch kernels,
// half as many slow fp32 at 8 MB from 1.01x to 0.92x, and twice as many slow bf16 at 9 MB
// from 1.08x to 0.93x.
//
// A GPU starts about 0.8 blocks a nanosecond, so a block must move 4 KB of an operand: 64 threads
// with one pack reach only 0.59. Fewer bytes in flight gain 1% on an H100, but lose 2 to 4% on an
// H200. Heavy arithmetic takes two packs at least, so that loads are in flight meanwhile: on an
// H100, gelu then reaches 0.96 in place of 0.91.
//
// A bf16 block is thus twice the size of torch's. At 1 to 4 MB on an H100, torch's size would gain
// 2 to 4% between two of torch's kernels, and lose up to 6% in a row of our own.
ADD2_FN constexpr BlockShape flat_shape(Operands operands) {
  const int wanted = clamped(8 / operands.width(), operands.is_heavy ? 2 : 1, 4);
  const int packs = clamped(wanted, 1, operands.spare(4, 2));
  return {packs == 1 ? 256 : 128, packs};
}

// On 2^21 bf16 elements in an H100's cache this reaches 1.07x. Blocks of 128 threads reach 0.86x
// with two packs and 0.82x with four.
ADD2_FN constexpr BlockShape offset_shape() { return {256, 1}; }

// With 96 threads of four packs, an outer sum reaches 1.02 and a broadcast row or column 0.96. The
// outer sum falls to 0.77 with 128 threads of two, and the column to 0.76 with 256 threads of one.
ADD2_FN constexpr BlockShape strided_shape(Operands operands) {
  const int packs = operands.spare(4, 3);
  return {packs == 4 ? 96 : 128, packs};
}

// How many offsets a thread holds at once as it gathers. Half as many cost a column of 3
// 0.02. All 32 take twice the registers, and lose 0.14.
constexpr int kGatheredOffsets = 8;

ADD2_FN constexpr BlockShape gapped_shape(Operands operands) { return {128, operands.spare(4, 1)}; }

// Four elements a thread are better for small calls and worse for large ones; 16 gain nothing.
ADD2_FN constexpr BlockShape scattered_shape(Operands operands) {
  return {128, operands.spare(operands.largest > 4 ? 4 : 8, 4)};
}

// a + b.T reaches 0.99 in fp32 and 0.96 in bf16. Half the threads, or half the packs, lose 0.02 to
// 0.03. With three inputs, half the packs are slightly faster on an H100.
//
// Where extents are odd, a "pack" is one element. A thread then takes up to 16, which reach 0.75
// where 8 reach 0.63.
ADD2_FN constexpr BlockShape tile_shape(Operands operands, int width) {
  return {256, clamped(operands.spare(4, 2) * operands.width() / width, 1, 16)};
}

// How many offsets a thread of a tile holds at once. Holding all 16 takes 77 registers in place of
// 57, and slows odd transposes from 0.75 to 0.69.
constexpr int kTileOffsets = 4;

// The overlap of tiles is read twice, and L2 is the limit. So an odd a + b.T in bf16 gains from
// tall tiles: 0.92 with 512 threads, and 0.89 with 256. A copy would fall from 0.80 to 0.74, and
// bytes from 0.77 to 0.61. On an H100, rows of 8 packs lose 0.07.
ADD2_FN constexpr BlockShape skewed_shape(Operands operands) {
  return {operands.inputs == 2 && operands.largest == 2 ? 512 : 256, operands.spare(4, 2)};
}
constexpr int kSkewedRowPacks = 16;

// With narrower packs, elements are large enough to be moved singly: float32 reaches 0.92 so.
constexpr int kSkewedWidth = 8;

// GPT-2's tensors reach 0.99 on an H100.
ADD2_FN constexpr BlockShape batched_shape() { return {128, 2}; }

}  // namespace add2::cuda
