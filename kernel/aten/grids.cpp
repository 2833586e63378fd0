#include "grids.h"

#include "add2/device/pack.h"
#include "add2/device/row_shape.h"

namespace add2::fuse {
namespace {

c10::SmallVector<Word, 12> joined(std::initializer_list<c10::ArrayRef<Word>> parts) {
  c10::SmallVector<Word, 12> all;
  for (const c10::ArrayRef<Word> part : parts) all.append(part.begin(), part.end());
  return all;
}

}  // namespace

int widest_pack(const Tensor& x, int64_t length) {
  return std::min<int64_t>(length & -length, cuda::kPackBytes / x.element_size());
}

c10::SmallVector<Value, 3> reduce_columns(Lowering& l, ColumnOrder order,
                                          c10::ArrayRef<Value> terms, KernelPolicy source,
                                          int state_floats, KernelPolicy sink) {
  using cuda::kColumnThreads;
  const int64_t batch = terms[0].layout.sizes[0], columns = terms[0].layout.sizes[2];
  const auto chains = [&](KernelPolicy to) {
    const int64_t across = ceil_div(columns / order.width, kColumnThreads / (4 * order.height));
    const int64_t lanes = ceil_div(columns / order.width, across);
    const char* const name = spelled("column_chains<Op, {}, {}, {}, {}, {}>",
                                     {source.type, to.type, order.width, order.height, lanes});
    return l.reduce({name, batch * order.stack * across, int(4 * order.height * lanes), order.width,
                     0, /*reduced_dim=*/1},
                    terms, joined({source.words, to.words, {order.stack}}));
  };
  if (order.stack == 1) return chains(sink);
  const Value partials = chains(
      {"Partials", {Layout::dense(at::kFloat, {batch, order.stack, columns, state_floats})}})[0];
  return l.reduce({spelled("column_stacks<{}, {}, {}>", {source.type, sink.type, order.height}),
                   batch * ceil_div(columns, kColumnThreads / order.height), kColumnThreads},
                  {}, joined({{partials}, sink.words, {order.stack, columns}}));
}

c10::SmallVector<Value, 3> reduce_planes(Lowering& l, PlaneOrder order, c10::ArrayRef<Value> terms,
                                         KernelPolicy source, KernelPolicy sink) {
  const char* const name = spelled("plane_chains<Op, {}, {}, {}, {}>",
                                   {source.type, sink.type, order.width, order.threads});
  return l.reduce({name, terms[0].layout.sizes[1], order.threads / order.width, order.width}, terms,
                  joined({source.words, sink.words, {int64_t{order.line}}}));
}

}  // namespace add2::fuse
