// What the dispatcher calls for one overload: our kernel if it takes the call, and otherwise
// torch's.
#pragma once

#include <ATen/core/IListRef.h>

#include "../verify/probes.h"
#include "gains.h"
#include "lowered.h"

namespace add2::enable {

// Calls `body` on each tensor in an argument.
template <class T, class Body>
void for_each_tensor(const T& argument, const Body& body) {
  if constexpr (std::is_same_v<T, Tensor>) {
    body(argument);
  } else if constexpr (std::is_same_v<T, at::TensorList> || std::is_same_v<T, at::ITensorListRef>) {
    for (const Tensor& tensor : argument) body(tensor);
  } else if constexpr (std::is_same_v<T, std::optional<Tensor>>) {
    if (argument && argument->defined()) body(*argument);  // autograd saves None as undefined.
  }
}

// A call's arguments as IValues that do not count as owners of its tensors. Counting one may take
// the GIL.
template <size_t N>
struct Borrowed {
  template <class... Parameters>
  explicit Borrowed(const Parameters&... arguments) : items{boxed(arguments)...} {}
  Borrowed(const Borrowed&) = delete;

  ~Borrowed() {
    for (c10::IValue& item : items) {
      if (item.isTensor()) item.toTensor().unsafeReleaseTensorImpl();
    }
  }

  std::array<c10::IValue, N> items;

 private:
  template <class T>
  static c10::IValue boxed(const T& argument) {
    if constexpr (std::is_same_v<T, Tensor>) {
      return c10::MaybeOwnedTraits<Tensor>::createBorrow(argument);
    } else {
      return argument;
    }
  }
};

inline std::string first_difference(const Tensor& ours, const Tensor& torchs) {
  return difference(ours, torchs, /*is_probe=*/probed);
}

template <class... Tensors>
std::string first_difference(const std::tuple<Tensors...>& ours,
                             const std::tuple<Tensors...>& torchs) {
  std::string first;
  static_for<0, sizeof...(Tensors)>([&](auto k) {
    if (first.empty()) first = first_difference(std::get<k.value>(ours), std::get<k.value>(torchs));
  });
  return first;
}

// One class serves every form of a signature, which halves the time that the table takes to
// compile.
template <class Signature>
class Kernel;

template <class Result, class... Parameters>
class Kernel<Result(Parameters...)> {
  using Value = std::decay_t<Result>;

  static constexpr bool kWrites = std::is_reference_v<Result>;
  static constexpr bool kInPlace = std::is_same_v<TypeAt<0, Types<Parameters...>>, Tensor&>;

 public:
  // It returns nothing if it declines.
  using OurFunction = std::optional<Value> (*)(const CallContext&, const fuse::Overload&,
                                               Parameters...);

  // `Ours(context, arguments...)` is one function for an operator's functional, in-place and out=
  // forms, so it is not given `out`.
  template <auto Ours>
  static std::optional<Value> without_out(const CallContext& context, const fuse::Overload&,
                                          Parameters... arguments) {
    constexpr size_t kInputs = sizeof...(Parameters) - (kWrites && !kInPlace);
    return call_with_first<Ours>(std::make_index_sequence<kInputs>{}, context, arguments...);
  }

  // The call as the table lowers it, to one pointwise step.
  static std::optional<Value> pointwise(const CallContext& context, const fuse::Overload& overload,
                                        Parameters... arguments) {
    Likeness likeness;
    (for_each_tensor(arguments, [&](const Tensor& x) { likeness.add(x); }), ...);
    if (minds_speed() && likeness.is_hopeless()) return std::nullopt;
    Borrowed<sizeof...(Parameters)> boxed(arguments...);
    return run_pointwise(context, overload, boxed.items);
  }

  // The same, to steps that the scheduler plans.
  template <bool (*Gains)(const Tensor&)>
  static std::optional<Value> scheduled(const CallContext& context, const fuse::Overload& overload,
                                        Parameters... arguments) {
    torch::jit::Stack stack;
    if (!context.device.is_cuda() || (minds_speed() && !Gains(std::get<0>(std::tie(arguments...)))))
      return std::nullopt;
    torch::jit::push(stack, arguments...);
    if (!run_scheduled(overload, stack)) return std::nullopt;
    return c10::impl::PopResult<Value>::call(stack);
  }

  Kernel(Rule& rule, const c10::OperatorHandle& op, OurFunction ours,
         Result (*torchs)(Parameters...))
      : rule_(rule), overload_(op), ours_(ours), torchs_(torchs) {}

  Result operator()(Parameters... arguments) const {
    if (mode != Mode::None && (mode == Mode::Comparing || probed != &rule_))
      return torchs_(arguments...);
    auto taken = attempt(arguments...);
    if (mode == Mode::None)
      (taken ? rule_.taken : rule_.left).fetch_add(1, std::memory_order_relaxed);
    if (!taken) return torchs_(arguments...);
    if constexpr (kWrites) {
      return target(arguments...);
    } else {
      return std::move(*taken);
    }
  }

 private:
  template <auto Ours, size_t... I>
  static std::optional<Value> call_with_first(std::index_sequence<I...>, const CallContext& context,
                                              Parameters... arguments) {
    return Ours(context, std::get<I>(std::tie(arguments...))...);
  }

  static Tensor& target(Parameters... arguments) {
    return std::get<kInPlace ? 0 : sizeof...(Parameters) - 1>(std::tie(arguments...));
  }

  static const Tensor* target_of([[maybe_unused]] Parameters... arguments) {
    if constexpr (kWrites) return &target(arguments...);
    return nullptr;
  }

  std::optional<Value> attempt(Parameters... arguments) const {
    bool are_plain = true;
    at::Device device = at::kCPU;
    (for_each_tensor(arguments,
                     [&](const Tensor& tensor) {
                       are_plain = are_plain && tensor.defined() && is_plain(tensor);
                       if (are_plain && tensor.is_cuda()) device = tensor.device();
                     }),
     ...);
    if (!are_plain) return std::nullopt;
    const CallContext context{rule_, device, target_of(arguments...), kInPlace};
    if ((mode == Mode::Probing || settings.verifies[device.is_cuda()]) && !is_capturing(device)) {
      return run_both(context, arguments...);
    }
    return run_ours(context, arguments...);
  }

  std::optional<Value> run_ours(const CallContext& context, Parameters... arguments) const {
    std::optional<Value> result;
    try {
      result = ours_(context, overload_, arguments...);
    } catch (const c10::Error&) {
      if (context.has_written)
        throw;  // Otherwise the call is wrong, and the error is to be torch's.
    } catch (const NoKernel& missing) {
      TORCH_WARN_ONCE("add2.enable() leaves some calls to torch, for want of a kernel. ",
                      missing.what());
    } catch (OtherRoute) {
      return std::nullopt;
    } catch (const Unchecked& kernel) {
      if (is_capturing(context.device)) return std::nullopt;
      check_route(context.device, kernel.route, arguments...);
      if (!is_trusted(rule_, context.device)) return std::nullopt;
      kernel.family.checked |= cuda::routes(kernel.route);
      return run_ours(context, arguments...);
    }
    return result;
  }

  // Makes the call again, on tensors of our own in each layout, until one suits the route. None
  // does for a call that only moves blocks whose shapes it names.
  C10_NOINLINE void check_route(at::Device device, cuda::Route route,
                                Parameters... arguments) const {
    const auto calls = [&] {
      const auto done = c10::make_scope_exit([] { probed_route.reset(); });
      probed_route = route;
      for (const Probe& probe : probes()) {
        int which = 0;
        const auto own = [&](auto& argument) -> std::decay_t<decltype(argument)> {
          if constexpr (std::is_same_v<std::decay_t<decltype(argument)>, Tensor>) {
            const bool is_target =
                kWrites && static_cast<const void*>(&argument) == target_of(arguments...);
            if (argument.is_cuda())
              return probe_operand(probe, is_target, argument.scalar_type(), device, which++);
          }
          return argument;
        };
        std::tuple<std::decay_t<Parameters>...> owned{own(arguments)...};
        const auto is_taken = [&](auto&... each) {
          const InMode probing(Mode::Probing);
          return run_both({rule_, device, target_of(each...), kInPlace}, each...).has_value();
        };
        if (std::apply(is_taken, owned)) return;
      }
    };
    Verdict of_route;
    of_route.settle(device, [&] { return examine(rule_, device, calls); });
    if (!of_route.agrees()) rule_.on(device).set(Verdict::State::Differs);
  }

  C10_NOINLINE std::optional<Value> run_both(const CallContext& context,
                                             Parameters... arguments) const {
    Tensor before;
    if constexpr (kWrites) {
      const Tensor& out = *context.out;
      if (may_overlap_itself(out) || bytes_needed(out) > bytes_held(out)) return std::nullopt;
      const InMode comparing(Mode::Comparing);
      before = out.clone();
    }
    // Batch norm also writes its running statistics, which torch is not to update a second time.
    std::vector<std::pair<Tensor, Tensor>> statistics;
    int i = 0;
    const auto note = [&](const Tensor& x) {
      if (!kWrites && overload_.writes >> i & 1)
        statistics.emplace_back(x, (InMode(Mode::Comparing), x.clone()));
    };
    ((for_each_tensor(arguments, note), ++i), ...);
    std::optional<Value> ours = run_ours(context, arguments...);
    if (!ours) return ours;

    const bool is_users_call = mode == Mode::None;
    const InMode comparing(Mode::Comparing);
    if constexpr (kWrites) {
      ours = at::empty_strided(ours->sizes(), ours->strides(), ours->options()).copy_(*ours);
      if (context.out->sizes() != before.sizes()) context.out->resize_(before.sizes());
      context.out->copy_(before);
    }
    for (const auto& [written, earlier] : statistics) written.copy_(earlier);
    const std::string found = first_difference(*ours, Value(torchs_(arguments...)));
    passed_comparisons += is_users_call && found.empty();
    if (found.empty()) return ours;
    std::string operands;
    (for_each_tensor(
         arguments,
         [&](const Tensor& x) { operands += (operands.empty() ? "" : "; ") + describe(x); }),
     ...);
    throw Difference(c10::str("add2's `", rule_.name, "` ", found, ", for ", operands));
  }

  Rule& rule_;
  fuse::Overload overload_;
  OurFunction ours_;
  Result (*torchs_)(Parameters...);
};

template <class Op>
Form form(typename Kernel<typename Op::schema>::OurFunction ours, typename Op::schema* on_cpu,
          typename Op::schema* on_cuda) {
  const auto make = [=](Rule& rule, bool cuda) {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    return torch::CppFunction(Kernel<typename Op::schema>(rule, op, ours, cuda ? on_cuda : on_cpu));
  };
  return {c10::str(Op::name, *Op::overload_name ? "." : "", Op::overload_name), make,
          on_cpu != nullptr};
}

}  // namespace add2::enable
