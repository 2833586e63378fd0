// The rules whose result is put together from blocks of their inputs: each block is one copy.
#pragma once

#include "context.h"

namespace add2::enable {

Taken cat(const CallContext& context, const at::ITensorListRef& tensors, int64_t dim);
Taken stack(const CallContext& context, at::TensorList tensors, int64_t dim);
Taken pad(const CallContext& context, const Tensor& self, c10::SymIntArrayRef widths,
          const at::Scalar& value);
Taken roll(const CallContext& context, const Tensor& self, c10::SymIntArrayRef steps,
           at::IntArrayRef dims);
Taken upsample_nearest(const CallContext& context, const Tensor& self,
                       c10::SymIntArrayRef output_size, std::optional<double> scale_h,
                       std::optional<double> scale_w);

}  // namespace add2::enable
