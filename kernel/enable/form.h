// What the dispatcher calls for one overload: our kernel if it takes the call, and otherwise
// torch's.
#pragma once

#include <ATen/core/IListRef.h>

#include "context.h"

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
  using OurFunction = std::optional<Value> (*)(const CallContext&, Parameters...);

  // `Ours(context, arguments...)` is one function for an operator's functional, in-place and out=
  // forms, so it is not given `out`. It returns nothing if it declines.
  template <auto Ours>
  static std::optional<Value> without_out(const CallContext& context, Parameters... arguments) {
    constexpr size_t kInputs = sizeof...(Parameters) - (kWrites && !kInPlace);
    return call_with_first<Ours>(std::make_index_sequence<kInputs>{}, context, arguments...);
  }

  Kernel(Rule& rule, OurFunction ours, Result (*torchs)(Parameters...))
      : rule_(rule), ours_(ours), torchs_(torchs) {}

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
      result = ours_(context, arguments...);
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
    const Verdict found = examine(rule_, device, [&] {
      const auto done = c10::make_scope_exit([] { probed_route.reset(); });
      probed_route = route;
      for (const Probe& probe : kProbes) {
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
    });
    if (found == Verdict::Differs) rule_.trust[1 + device.index()] = found;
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
    std::optional<Value> ours = run_ours(context, arguments...);
    if (!ours) return ours;

    const InMode comparing(Mode::Comparing);
    if constexpr (kWrites) {
      ours = at::empty_strided(ours->sizes(), ours->strides(), ours->options()).copy_(*ours);
      if (context.out->sizes() != before.sizes()) context.out->resize_(before.sizes());
      context.out->copy_(before);
    }
    const std::string found = difference(*ours, Value(torchs_(arguments...)));
    if (found.empty()) return ours;
    std::string operands;
    (for_each_tensor(
         arguments,
         [&](const Tensor& x) { operands += (operands.empty() ? "" : "; ") + describe(x); }),
     ...);
    throw Difference(c10::str("add2's `", rule_.name, "` ", found, ", for ", operands));
  }

  Rule& rule_;
  OurFunction ours_;
  Result (*torchs_)(Parameters...);
};

template <class Overload, auto Ours>
Form form(typename Overload::schema* on_cpu, typename Overload::schema* on_cuda) {
  using Own = Kernel<typename Overload::schema>;
  const auto make = [=](Rule& rule, bool cuda) {
    return torch::CppFunction(Own(rule, Own::template without_out<Ours>, cuda ? on_cuda : on_cpu));
  };
  return {c10::str(Overload::name, *Overload::overload_name ? "." : "", Overload::overload_name),
          make, on_cpu != nullptr};
}

}  // namespace add2::enable
