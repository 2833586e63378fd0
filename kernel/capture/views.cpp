#include "views.h"

#include <ATen/Operators.h>

namespace add2::fuse {
namespace {

// The kernel under the low key.
void make_view(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Locked locked;
  const Tensor self = arguments_of(op, *stack)[0].toTensor();
  const auto making = scoped(running, Running::View);
  op.redispatchBoxed(keys.remove(kLowKey), stack);
  const LazyTensor* const base = LazyTensor::of(self, LazyStorage::State::Private);
  if (!base) return;
  const auto lazy = [&](const Tensor& view) {
    const c10::TensorImpl& made = *view.unsafeGetTensorImpl();
    return Tensor(LazyTensor::copy_of(made, base->lazy_storage(), made.version_counter(),
                                      made.allow_tensor_metadata_change()));
  };
  c10::IValue& result = stack->back();
  if (result.isTensor()) return result = lazy(result.toTensor()), void();
  const c10::List<Tensor> views = result.toTensorList();
  for (size_t i = 0; i < views.size(); ++i) views.set(i, lazy(views[i]));
}

// The kernel under the recorder's key. Half of a model's operators are views, so it is not boxed.
template <class Op, class Signature = typename Op::schema>
struct ViewKernel;

template <class Op, class Result, class... Rest>
struct ViewKernel<Op, Result(const Tensor&, Rest...)> {
  static Result call(c10::DispatchKeySet keys, const Tensor& self, Rest... rest) {
    // A finished tensor's views are mostly only read, and are spared the way down. But a matrix
    // product's result is an `_unsafe_view`, which takes the place of its base.
    constexpr auto kLatest = std::is_same_v<Op, at::_ops::_unsafe_view>
                                 ? LazyStorage::State::Private
                                 : LazyStorage::State::Stale;
    keys = keys.remove(kRecorderKey);
    if (LazyTensor::of(self, kLatest) && are_ordinary(keys)) keys = keys.add(kLowKey);
    const auto inside = scoped(running, Running::Operator);
    const Watching paused(false);
    return Op::redispatch(keys, self, std::forward<Rest>(rest)...);
  }
};

template <class... Op>
void register_each_view(torch::Library& high, torch::Library& low) {
  const auto add = [&](const char* name, const char* overload, torch::CppFunction kernel) {
    const std::string full = c10::str(name, *overload ? "." : "", overload);
    high.impl(full.c_str(), std::move(kernel));
    low.impl(full.c_str(), torch::CppFunction::makeFromBoxedFunction<make_view>());
  };
  (add(Op::name, Op::overload_name, torch::CppFunction(TORCH_FN(ViewKernel<Op>::call))), ...);
}

}  // namespace

// Any other view computes its base first.
void register_views(torch::Library& high, torch::Library& low) {
  using namespace at::_ops;
  register_each_view<view, view_dtype, _unsafe_view, _reshape_alias, as_strided, alias, t,
                     transpose_int, permute, select_int, slice_Tensor, squeeze, squeeze_dim,
                     squeeze_dims, unsqueeze, expand, split_Tensor, split_with_sizes, unbind_int,
                     diagonal, unfold>(high, low);
  // It calls the tensor's own shallow_copy_and_detach().
  high.impl("detach", torch::CppFunction::makeFallthrough());
}

}  // namespace add2::fuse
