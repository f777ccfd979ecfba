// The values of a tensor formula on a GPU: the few adjacent elements that one thread holds.
// These headers give the names that the CPU's do, so that a pass reads the same on both devices.
#pragma once

#include <opwright/cuda_convert.cuh>

namespace opwright::tensor {

// Even half-precision elements then move 128 bits at a time.
template <typename Real>
inline constexpr int kLanes = sizeof(Real) == 4 ? 8 : 2;

template <typename T, int kCount>
struct Pack {
  using value_type = T;

  T lanes[kCount];

  Pack() = default;
  OPWRIGHT_INLINE explicit Pack(T value) : Pack(made([=](int) { return value; })) {}

  template <typename Function>
  OPWRIGHT_INLINE static Pack made(const Function& of_lane) {
    Pack pack;
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kCount; ++lane) {
      pack.lanes[lane] = of_lane(lane);
    }
    return pack;
  }

  // `first`, `first + 1` and so on.
  OPWRIGHT_INLINE static Pack from(T first) {
    return made([=](int lane) { return first + lane; });
  }

  template <typename Real>
  OPWRIGHT_INLINE static Pack truncated(const Pack<Real, kCount>& x) {
    return made([&](int lane) { return static_cast<T>(x[lane]); });
  }

  OPWRIGHT_INLINE T operator[](int lane) const { return lanes[lane]; }
  OPWRIGHT_INLINE Pack operator~() const { return *this ^ Pack(-1); }

#define OPWRIGHT_OPERATOR(symbol, Result, Operand)                                       \
  OPWRIGHT_INLINE Pack<Result, kCount> operator symbol(const Pack& y) const {            \
    return Pack<Result, kCount>::made(                                                   \
        [&](int lane) { return Result(Operand(lanes[lane]) symbol Operand(y[lane])); }); \
  }
  OPWRIGHT_OPERATOR(+, T, math::Wrapping<T>)
  OPWRIGHT_OPERATOR(-, T, math::Wrapping<T>)
  OPWRIGHT_OPERATOR(*, T, math::Wrapping<T>)
  OPWRIGHT_OPERATOR(/, T, T)
  OPWRIGHT_OPERATOR(&, T, T)
  OPWRIGHT_OPERATOR(|, T, T)
  OPWRIGHT_OPERATOR(^, T, T)
  OPWRIGHT_OPERATOR(==, bool, T)
  OPWRIGHT_OPERATOR(!=, bool, T)
  OPWRIGHT_OPERATOR(<, bool, T)
  OPWRIGHT_OPERATOR(<=, bool, T)
  OPWRIGHT_OPERATOR(>, bool, T)
  OPWRIGHT_OPERATOR(>=, bool, T)
#undef OPWRIGHT_OPERATOR
};

template <typename Real>
using Floats = Pack<Real, kLanes<Real>>;
template <typename Real>
using Bools = Pack<bool, kLanes<Real>>;
template <typename Real>
using Longs = Pack<int64_t, kLanes<Real>>;

template <int kCount, typename Real = std::conditional_t<kCount == kLanes<float>, float, double>>
OPWRIGHT_INLINE Floats<Real> to_floats(const Pack<int64_t, kCount>& x) {
  return Floats<Real>::made([&](int lane) { return static_cast<Real>(x[lane]); });
}

// Only the lane with this number, if there is one.
template <typename Real>
OPWRIGHT_INLINE Bools<Real> only_lane(int64_t number) {
  const int own = static_cast<uint64_t>(number) < kLanes<Real> ? static_cast<int>(number) : -1;
  return Bools<Real>::made([=](int lane) { return lane == own; });
}

// The lanes below this number, or else the others.
template <typename Real, bool kIsBelow = true>
OPWRIGHT_INLINE Bools<Real> lanes_before(int64_t number) {
  const int own = number < 0 ? 0 : number > kLanes<Real> ? kLanes<Real> : static_cast<int>(number);
  return Bools<Real>::made([=](int lane) { return (lane < own) == kIsBelow; });
}

template <typename Real>
OPWRIGHT_INLINE Bools<Real> lanes_from(int64_t number) {
  return lanes_before<Real, false>(number);
}

// The lanes that a step of a loop works on: all of them, in aligned memory, or the first few.
struct Whole {
  // A turn takes two adjacent packs if one of its lines has bytes.
  enum Step { kAlone, kFirstOfTwo, kSecondOfTwo } step = kAlone;

  OPWRIGHT_INLINE bool has(int) const { return true; }
};
struct Some {
  int64_t count;
  OPWRIGHT_INLINE bool has(int lane) const { return lane < count; }
};
// At most one, where the threads of a warp take adjacent elements in one step.
struct InOrder : Some {};
// The first lane of the team's first thread.
enum First { kFirst };

// `x`, with `filler` in the lanes that are not in use.
template <typename T, int kCount, typename Lanes>
OPWRIGHT_INLINE Pack<T, kCount> padded(const Pack<T, kCount>& x, Lanes lanes,
                                       typename Pack<T, kCount>::value_type filler) {
  return x.made([&](int lane) { return lanes.has(lane) ? x[lane] : filler; });
}

}  // namespace opwright::tensor

namespace opwright::math {

using tensor::Pack;

template <typename T, int kCount>
OPWRIGHT_INLINE auto where(Pack<bool, kCount> test, Pack<T, kCount> x, Pack<T, kCount> y) {
  return x.made([&](int lane) { return test[lane] ? x[lane] : y[lane]; });
}

template <int kCount>
OPWRIGHT_INLINE bool any_lane(Pack<bool, kCount> test) {
  bool found = false;
  OPWRIGHT_UNROLL
  for (const bool lane : test.lanes) {
    found |= lane;
  }
  return found;
}

// The larger or the smaller, or a NaN. From sm_80, that is one instruction for floats.
template <bool kIsMax, typename T>
OPWRIGHT_INLINE T extreme(T x, T y) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, float>) {
    float result;
    if constexpr (kIsMax) {
      asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(y));
    } else {
      asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(y));
    }
    return result;
  }
#endif
  return kIsMax ? math::maximum(x, y) : math::minimum(x, y);
}

template <typename T, int kCount>
OPWRIGHT_INLINE auto maximum(Pack<T, kCount> x, Pack<T, kCount> y) {
  return x.made([&](int lane) { return extreme<true>(x[lane], y[lane]); });
}

template <typename T, int kCount>
OPWRIGHT_INLINE auto minimum(Pack<T, kCount> x, Pack<T, kCount> y) {
  return x.made([&](int lane) { return extreme<false>(x[lane], y[lane]); });
}

template <typename T, int kCount>
OPWRIGHT_INLINE auto clamp(Pack<T, kCount> x, Pack<T, kCount> low, Pack<T, kCount> high) {
  return minimum(maximum(x, low), high);
}

template <typename To, typename T, int kCount>
OPWRIGHT_INLINE auto round_to(Pack<T, kCount> x) {
  const auto rounded = cuda::all_rounded<To>(x.lanes);
  return x.made([&](int lane) { return rounded.items[lane]; });
}

template <typename Usual, typename T, int kCount>
OPWRIGHT_INLINE auto round_like(Pack<T, kCount> x, c10::ScalarType dtype) {
  if constexpr (!std::is_integral_v<Usual>) {
    if (C10_LIKELY(dtype == kDType<Usual>)) {
      return round_to<Usual>(x);
    }
  }
  return dtype == c10::ScalarType::BFloat16 ? round_to<c10::BFloat16>(x)
         : dtype == c10::ScalarType::Half   ? round_to<c10::Half>(x)
         : dtype == c10::ScalarType::Float  ? round_to<float>(x)
                                            : x;
}

template <typename To, int kCount>
OPWRIGHT_INLINE auto wrap_to(Pack<int64_t, kCount> x) {
  return x.made([&](int lane) { return math::wrap_to<To>(x[lane]); });
}

template <int kCount>
OPWRIGHT_INLINE auto wrap_like(Pack<int64_t, kCount> x, c10::ScalarType dtype) {
  return x.made([&](int lane) { return math::wrap_like(x[lane], dtype); });
}

#define OPWRIGHT_UNARY(name)                                      \
  template <typename T, int kCount>                               \
  OPWRIGHT_INLINE auto name(Pack<T, kCount> x) {                  \
    return x.made([&](int lane) { return math::name(x[lane]); }); \
  }

#define OPWRIGHT_BINARY(name)                                              \
  template <typename T, int kCount>                                        \
  OPWRIGHT_INLINE auto name(Pack<T, kCount> x, Pack<T, kCount> y) {        \
    return x.made([&](int lane) { return math::name(x[lane], y[lane]); }); \
  }

// clang-format off
OPWRIGHT_UNARY(abs) OPWRIGHT_UNARY(acos) OPWRIGHT_UNARY(acosh) OPWRIGHT_UNARY(asin)
OPWRIGHT_UNARY(asinh) OPWRIGHT_UNARY(atan) OPWRIGHT_UNARY(atanh) OPWRIGHT_UNARY(ceil)
OPWRIGHT_UNARY(cos) OPWRIGHT_UNARY(cosh) OPWRIGHT_UNARY(erf) OPWRIGHT_UNARY(erfc)
OPWRIGHT_UNARY(exp) OPWRIGHT_UNARY(exp2) OPWRIGHT_UNARY(expm1) OPWRIGHT_UNARY(floor)
OPWRIGHT_UNARY(log) OPWRIGHT_UNARY(log10) OPWRIGHT_UNARY(log1p) OPWRIGHT_UNARY(log2)
OPWRIGHT_UNARY(negative) OPWRIGHT_UNARY(relu) OPWRIGHT_UNARY(round) OPWRIGHT_UNARY(rsqrt)
OPWRIGHT_UNARY(sigmoid) OPWRIGHT_UNARY(sign) OPWRIGHT_UNARY(sin) OPWRIGHT_UNARY(sinh)
OPWRIGHT_UNARY(sqrt) OPWRIGHT_UNARY(tan) OPWRIGHT_UNARY(tanh) OPWRIGHT_UNARY(trunc)
OPWRIGHT_UNARY(one_plus_erf)
OPWRIGHT_BINARY(atan2) OPWRIGHT_BINARY(copysign) OPWRIGHT_BINARY(floor_divide)
OPWRIGHT_BINARY(fmod) OPWRIGHT_BINARY(hypot)
OPWRIGHT_BINARY(pow) OPWRIGHT_BINARY(remainder) OPWRIGHT_BINARY(shift_left)
OPWRIGHT_BINARY(shift_right) OPWRIGHT_UNARY(logical_not)
// clang-format on

#undef OPWRIGHT_UNARY
#undef OPWRIGHT_BINARY

}  // namespace opwright::math
