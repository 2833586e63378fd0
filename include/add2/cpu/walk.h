// Covers a plan with two-dimensional blocks that stay in the cache, and runs a dense loop on each.
// An operand that the loop cannot use where it lies is staged through a buffer.
#pragma once

#include <memory>
#include <utility>

#include "add2/cpu/convert.h"
#include "add2/cpu/copy.h"
#include "add2/cpu/streaming.h"

namespace add2::cpu {

// On the heap, since a thread's stack may be no larger than this.
inline char* staging_memory() {
  struct alignas(kLineBytes) Memory {
    char bytes[tuning::kStagingBytes];
  };
  thread_local const auto memory = std::make_unique<Memory>();
  return memory->bytes;
}

class Walk {
 public:
  Walk(const Plan& plan, const Loop& loop, const void* op, const Context& context)
      : plan_(plan), loop_(loop), op_(op) {
    const int transposed = plan.transposed_input();
    y_ = row_dimension(transposed ? plan.fastest_dim(transposed) : 1);
    width_ = plan.dim[0].size;
    height_ = plan.rank > 1 ? plan.dim[y_].size : 1;
    const bool long_rows = has_long_rows();
    for (int k = 0; k < plan.operands; ++k) describe(k, long_rows, context.isa);
    shape_blocks(transposed != 0);
    mode_.streams = !source_[0].staged && should_stream(plan, context.cached_bytes);
  }

  int64_t blocks() const { return across_ * down_ * (plan_.numel / (width_ * height_)); }
  int64_t block_elements() const { return cols_ * rows_; }

  void run(int64_t begin, int64_t end) const {
    Buffers buffers(staging_memory(), buffer_bytes_);
    for (int k = 0; k < plan_.operands; ++k) {
      if (source_[k].staged) buffers.staged[k] = {buffers.take(), nullptr, 0, 0};
    }
    for (int64_t block = begin; block < end; ++block) run_block(block, buffers);
    if (mode_.streams) finish_streaming();
  }

 private:
  struct Source {
    int size;
    int64_t col_stride, row_stride;
    int loop_size;  // Of an element as the loop sees it.
    bool staged;
    Converter convert[2];  // In order, through the common dtype; null steps are skipped.
  };

  // What a buffer holds. A broadcast operand is often the same from one block to the next.
  struct Staged {
    char* buffer;
    const char* origin;
    int64_t cols, rows;
  };

  struct Buffers {
    char* next;
    int64_t bytes;
    char* scratch[2];
    Staged staged[kMaxOperands];

    Buffers(char* memory, int64_t each) : next(memory), bytes(each), scratch{take(), take()} {}
    char* take() { return std::exchange(next, next + bytes); }
  };

  // `wanted`, unless its blocks would hold so little that starting one costs more than running it.
  int row_dimension(int wanted) const {
    for (int d = 1; d < plan_.rank; ++d) {
      const int64_t height = plan_.dim[wanted].size;
      if (plan_.dim[0].size * height >= tuning::kSmallestBlock) break;
      if (plan_.dim[d].size > height) wanted = d;
    }
    return wanted;
  }

  // Short rows are staged end to end, so that one call of the loop covers many. That costs least if
  // only a broadcast row needs it, which stays in its buffer from block to block.
  bool has_long_rows() const {
    if (height_ == 1) return true;
    const int64_t* strides = plan_.dim[y_].stride;
    const bool is_cheap = std::all_of(strides, strides + plan_.operands, [&](int64_t stride) {
      return stride == 0 || stride == width_;
    });
    return width_ * size_of(loop_dtype(plan_)) >=
           (is_cheap ? tuning::kLongBroadcastRowBytes : tuning::kLongRowBytes);
  }

  void describe(int k, bool long_rows, Isa isa) {
    Source& source = source_[k];
    const DType stored = plan_.operand[k].dtype, working = loop_.dtype[k];
    source = {size_of(stored), plan_.dim[0].stride[k], height_ > 1 ? plan_.dim[y_].stride[k] : 0};
    source.loop_size = size_of(working);
    const bool is_output = k < plan_.outputs;
    source.convert[0] = converter(loop_.through[k], is_output ? working : stored, isa);
    source.convert[1] = converter(is_output ? stored : working, loop_.through[k], isa);
    source.staged =
        converts(source) || source.col_stride != 1 || !(long_rows || source.row_stride == width_);
    const bool repeats = k >= plan_.outputs && source.col_stride == 0;
    if (repeats && width_ >= tuning::kRepeatedRowElements) mode_.repeated |= 1u << k;
  }

  void shape_blocks(bool transposed) {
    int staged = 0, repeated = 0, largest = size_of(plan_.dtype);
    for (int k = 0; k < plan_.operands; ++k) {
      staged += source_[k].staged;
      repeated += is_repeated(k);
      largest = std::max({largest, source_[k].size, source_[k].loop_size});
    }
    buffer_bytes_ = tuning::kStagingBytes >> ceil_log2(staged + 2);
    const int64_t elements = staged == repeated ? tuning::kUnstagedBytes / largest
                             : transposed ? buffer_bytes_ / largest
                                          : std::min(buffer_bytes_, tuning::kBlockBytes) / largest;
    const int64_t tile_cols = std::max(tuning::kTileRowBytes / largest, elements / height_);
    cols_ = std::min({width_, elements, transposed ? tile_cols : elements});
    rows_ = std::min(height_, elements / cols_);
    if (repeated) rows_ = std::min(rows_, buffer_bytes_ / largest / kLoopStep);
    if (transposed && rows_ < height_ && rows_ > 16) rows_ -= rows_ % 16;  // Whole squares.
    across_ = ceil_div(width_, cols_);
    down_ = ceil_div(height_, rows_);
  }

  void run_block(int64_t block, Buffers& buffers) const {
    const int64_t col = block % across_ * cols_, row = block / across_ % down_ * rows_;
    const int64_t cols = std::min(cols_, width_ - col), rows = std::min(rows_, height_ - row);
    int64_t offset[kMaxOperands];
    for (int k = 0; k < plan_.operands; ++k) {
      offset[k] = col * source_[k].col_stride + row * source_[k].row_stride;
    }
    int64_t outer = block / across_ / down_;
    for (int d = 1; outer > 0; ++d) {
      if (d == y_) continue;
      const Dim& dim = plan_.dim[d];
      for (int k = 0; k < plan_.operands; ++k) offset[k] += outer % dim.size * dim.stride[k];
      outer /= dim.size;
    }

    char *origin[kMaxOperands], *data[kMaxOperands];
    int64_t pitch[kMaxOperands];
    bool one_run = true;
    for (int k = 0; k < plan_.operands; ++k) {
      const Source& source = source_[k];
      origin[k] = plan_.operand[k].data + offset[k] * source.size;
      data[k] = source.staged ? buffers.staged[k].buffer : origin[k];
      pitch[k] = is_repeated(k) ? kLoopStep : source.staged ? cols : source.row_stride;
      one_run &= pitch[k] == cols && !is_repeated(k);
      if (source.staged && k >= plan_.outputs) load(k, origin[k], pitch[k], rows, buffers);
    }
    loop_.run(op_, data, one_run ? cols * rows : cols, mode_);
    for (int64_t done = 1; !one_run && done < rows; ++done) {
      for (int k = 0; k < plan_.operands; ++k) data[k] += pitch[k] * source_[k].loop_size;
      loop_.run(op_, data, cols, mode_);
    }
    for (int k = 0; k < plan_.outputs; ++k) {
      if (source_[k].staged) store(k, origin[k], cols, rows, buffers);
    }
  }

  void load(int k, char* origin, int64_t cols, int64_t rows, Buffers& buffers) const {
    Staged& held = buffers.staged[k];
    const bool covers = rows == 1 ? held.cols >= cols : held.cols == cols && held.rows >= rows;
    if (held.origin == origin && covers) return;
    held = {held.buffer, origin, cols, rows};

    if (plan_.operand[k].is_constant()) {
      return visit(loop_.dtype[k], [&](auto tag) {
        using T = typename decltype(tag)::type;
        std::fill_n(reinterpret_cast<T*>(held.buffer), cols * rows,
                    cast<T>(plan_.operand[k].constant.as<Compute<T>>()));
      });
    }
    const Source& source = source_[k];
    if (!converts(source) || !is_dense(source, cols, rows)) {
      char* gathered = converts(source) ? buffers.scratch[0] : held.buffer;
      copy_block({gathered, 1, cols}, {origin, source.col_stride, source.row_stride}, cols, rows,
                 source.size);
      origin = gathered;
    }
    convert(source, held.buffer, origin, cols * rows, buffers.scratch[1]);
  }

  void store(int k, char* origin, int64_t cols, int64_t rows, Buffers& buffers) const {
    const Source& source = source_[k];
    char* results = buffers.staged[k].buffer;
    if (converts(source)) {
      char* converted = is_dense(source, cols, rows) ? origin : buffers.scratch[0];
      convert(source, converted, results, cols * rows, buffers.scratch[1]);
      if (converted == origin) return;
      results = converted;
    }
    copy_block({origin, source.col_stride, source.row_stride}, {results, 1, cols}, cols, rows,
               source.size);
  }

  static void convert(const Source& source, char* to, const char* from, int64_t n, char* scratch) {
    const auto [first, second] = source.convert;
    if (first) first(second ? scratch : to, from, n);
    if (second) second(to, first ? scratch : from, n);
  }

  bool is_repeated(int k) const { return mode_.repeated >> k & 1; }

  static bool converts(const Source& source) { return source.convert[0] || source.convert[1]; }

  static bool is_dense(const Source& source, int64_t cols, int64_t rows) {
    return source.col_stride == 1 && (rows == 1 || source.row_stride == cols);
  }

  const Plan& plan_;
  const Loop& loop_;
  const void* op_;
  int y_;                   // Rows are steps along this dimension, columns along the first.
  int64_t width_, height_;  // The sizes of those two dimensions.
  int64_t cols_, rows_;     // The shape of a whole block.
  int64_t across_, down_;   // How many blocks that makes.
  int64_t buffer_bytes_;
  LoopMode mode_;
  Source source_[kMaxOperands];
};

// A template only so that a program of several files can compile it once; see kernel/registry.h.
template <class Walker = Walk>
void walk(const Plan& plan, const Loop& loop, const void* op, const Context& context) {
  // A small dense call costs less than working out blocks for it would.
  char* data[kMaxOperands];
  bool direct = plan.rank == 1 && plan.numel <= tuning::kGrainElements;
  for (int k = 0; k < plan.operands; ++k) {
    data[k] = plan.operand[k].data;
    direct &= plan.operand[k].dtype == loop.dtype[k] && loop.dtype[k] == loop.through[k] &&
              plan.dim[0].stride[k] == 1 && data[k];
  }
  if (direct) return loop.run(op, data, plan.numel, {});

  Walker blocked(plan, loop, op, context);
  context.parallel_for(
      blocked.blocks(), ceil_div(tuning::kGrainElements, blocked.block_elements()),
      [](int64_t begin, int64_t end, void* state) {
        static_cast<const Walker*>(state)->run(begin, end);
      },
      &blocked);
}

}  // namespace add2::cpu
