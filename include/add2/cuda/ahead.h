// Says which of a functor's kernels are built ahead of time. Compile time is a budget: a kernel
// takes about a second.
#pragma once

#include "add2/cuda/table.h"

namespace add2::cuda {

// With any of these sets, every call of up to kUsualRank dimensions runs. They add to the layouts
// that run at full speed: broadcasts and tidy slices, then any slice, then transposes too.
constexpr Routes kBasicRoutes = routes(Route::Flat, Route::Broadcast, Route::Scattered);
constexpr Routes kSlicingRoutes = routes(Route::Flat, Route::Strided, Route::Scattered);
constexpr Routes kTransposingRoutes =
    routes(Route::Tiled, Route::TiledElements, Route::Skewed, Route::Narrow);
constexpr Routes kLayoutRoutes = kSlicingRoutes | kTransposingRoutes | routes(Route::Offset);

// These routes, for calls with numbers too. Without it, such calls are strided or scattered.
constexpr Routes with_numbers(Routes chosen) { return chosen | chosen << kRouteCount; }

constexpr Routes kFlatWithNumbers = with_numbers(routes(Route::Flat));

// Some routes for a common dtype and each operand's, outputs first.
template <Routes Chosen, class Common, class... Stored>
struct Mixed {
  // `Entry<Body>::address()` is what the table keeps.
  template <template <class> class Entry, class Op>
  static void add_to(Table& table) {
    using Sig = Signature<Op, Common, Stored...>;
    constexpr Routes kPacked =
        routes(Route::Offset, Route::Broadcast, Route::Strided, Route::Gapped, Route::Narrow);
    constexpr Routes kUnused =
        (Sig::kWidth == 1 ? kPacked : 0) | (Sig::kWidth < kSkewedWidth ? routes(Route::Skewed) : 0);
    static_for<0, kRouteCount>([&](auto i) {
      constexpr Route kRoute = Route(i.value);
      if constexpr (routes(kRoute) & Chosen & ~kUnused) {
        Key key{dtype_of<Common>, {dtype_of<Stored>...}};
        table.add(key, kRoute, Entry<BodyOf<kRoute, Sig>>::address());
        if constexpr (always_asks_for_numbers(kRoute) || (routes(kRoute) << kRouteCount & Chosen)) {
          key.has_numbers = true;
          table.add(key, kRoute, Entry<BodyOf<kRoute, Sig, true>>::address());
        }
      }
    });
  }
};

// Some routes for each of these common dtypes that the functor supports, with no operand cast.
template <Routes Chosen, class... Common>
struct Uniform {
  template <template <class> class Entry, class Op>
  static void add_to(Table& table) {
    (add_one<Entry, Op, Common>(table, std::make_index_sequence<Op::kOperands>{}), ...);
  }

 private:
  template <template <class> class Entry, class Op, class T, size_t... K>
  static void add_one([[maybe_unused]] Table& table, std::index_sequence<K...>) {
    if constexpr (Op::template kSupports<T>) {
      Mixed<Chosen, T, typename Typed<Op, T>::template Own<K>...>::template add_to<Entry, Op>(
          table);
    }
  }
};

// Untyped kernels for these common dtypes. Calls of those never wait for a compiler.
template <class... Common>
struct Untyped {
  template <template <class> class Entry, class Op>
  static void add_to(Table& table) {
    (add_one<Entry, Op, Common>(table), ...);
  }

 private:
  template <template <class> class Entry, class Op, class T>
  static void add_one([[maybe_unused]] Table& table) {
    if constexpr (Op::template kSupports<T>) {
      using Value =
          std::conditional_t<untyped_dtype(dtype_of<T>) == DType::Int32, int32_t, Compute<T>>;
      add_as<Entry, Op, Value>(table, std::make_index_sequence<Op::kOperands>{});
    }
  }

  template <template <class> class Entry, class Op, class T, size_t... K>
  static void add_as(Table& table, std::index_sequence<K...>) {
    using Own = Mixed<routes(Route::Untyped), T, typename Typed<Op, T>::template Own<K>...>;
    Own::template add_to<Entry, Op>(table);
  }
};

template <class... Parts>
struct Ahead {
  template <template <class> class Entry, class Op>
  static void add_to(Table& table) {
    (Parts::template add_to<Entry, Op>(table), ...);
  }
};

// Every layout of each dtype, and every mix of them.
template <class... Common>
using Complete = Ahead<Uniform<kLayoutRoutes, Common...>, Untyped<Common...>>;

// Lists of pairs whose first is updated: of these dtypes, or of float with a 16-bit float.
template <class... Common>
using Lists = Ahead<Uniform<routes(Route::Batched), Common...>,
                    Mixed<routes(Route::Batched), float, float, float, BFloat16>,
                    Mixed<routes(Route::Batched), float, float, float, Half>,
                    Mixed<routes(Route::Batched), float, BFloat16, BFloat16, float>,
                    Mixed<routes(Route::Batched), float, Half, Half, float>>;

template <template <class...> class Part>
using ForAllDTypes = Part<Bool, uint8_t, int8_t, int16_t, int32_t, int64_t, Half, BFloat16, float,
                          double, Complex<float>, Complex<double>>;

// What a functor gets unless ADD2_BUILT_IN says otherwise: all, so that it needs no compiler.
template <class Op>
struct BuiltFor : ForAllDTypes<Complete> {
  static constexpr const char* kSource = "";  // See Table.
};

}  // namespace add2::cuda
