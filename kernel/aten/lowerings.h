// The lowerings that the table names, by the file that has them. Each returns false to decline.
#pragma once

#include "lowering.h"

namespace add2::fuse::lower {

// pointwise.cpp
bool pointwise(Lowering&);

// shape.cpp
bool cast(Lowering&), clone(Lowering&), copy(Lowering&), fill(Lowering&), scalar_tensor(Lowering&);
bool cat(Lowering&), stack(Lowering&), pad(Lowering&), roll(Lowering&);
bool select_backward(Lowering&), slice_backward(Lowering&);

// foreach.cpp
bool foreach (Lowering&);

// random.cpp
bool dropout(Lowering&), uniform(Lowering&), normal(Lowering&), bernoulli(Lowering&);

// index.cpp
bool gather(Lowering&), index_select(Lowering&), gather_backward(Lowering&);
bool nll_loss(Lowering&), nll_loss_backward(Lowering&);

// sum.cpp
bool sum(Lowering&), mean(Lowering&), amax(Lowering&);

// softmax.cpp
bool softmax(Lowering&), log_softmax(Lowering&), safe_softmax(Lowering&);
bool softmax_backward(Lowering&), log_softmax_backward(Lowering&);

// layer_norm.cpp
bool layer_norm(Lowering&), layer_norm_backward(Lowering&);
bool rms_norm(Lowering&), rms_norm_backward(Lowering&);

// group_norm.cpp
bool group_norm(Lowering&), group_norm_backward(Lowering&);

// batch_norm.cpp
bool batch_norm(Lowering&), batch_norm_backward(Lowering&);

// convolution.cpp
bool convolution(Lowering&), convolution_backward(Lowering&), max_pool(Lowering&);

}  // namespace add2::fuse::lower
