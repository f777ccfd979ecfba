// The functions of the formula language, for scalars on any device and for at::vec vectors.
// On vectors, a condition is a vector whose lanes have all bits set or none.
#pragma once

#include <opwright/dtypes.h>
#include <opwright/integer.h>

#include <cmath>
#include <limits>
#include <stdexcept>

namespace opwright::math {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

template <typename T>
inline constexpr bool kIsVector = !std::is_arithmetic_v<T> && !kIsComplex<T>;

// Conditions

template <typename Bool, typename T>
OPWRIGHT_INLINE T where(Bool condition, T x, T y) {
  if constexpr (kIsVector<T>) {
    return T::blendv(y, x, condition);
  } else {
    return condition ? x : y;
  }
}

template <typename Bool>
OPWRIGHT_INLINE Bool logical_not(Bool x) {
  return x == Bool(0);
}

// The `any_lane` of a formula that skips no branch, as on a GPU. vector_skips.h has the other one.
struct EveryBranch {
  template <typename Bool>
  OPWRIGHT_INLINE bool operator()(const Bool&) const {
    return true;
  }
};

// The same truth value in every lane.
template <typename Bool>
OPWRIGHT_INLINE Bool mask(bool value) {
  return Bool(value) != Bool(0);
}

// Functions that at::vec and <cmath> both have. x86/functions.h replaces most of them for floats.

#define OPWRIGHT_UNARY(name)      \
  template <typename T>           \
  OPWRIGHT_INLINE T name(T x) {   \
    if constexpr (kIsVector<T>) { \
      return x.name();            \
    } else {                      \
      return std::name(x);        \
    }                             \
  }

#define OPWRIGHT_BINARY(name)        \
  template <typename T>              \
  OPWRIGHT_INLINE T name(T x, T y) { \
    if constexpr (kIsVector<T>) {    \
      return x.name(y);              \
    } else {                         \
      return std::name(x, y);        \
    }                                \
  }

OPWRIGHT_UNARY(acos)
OPWRIGHT_UNARY(asin)
OPWRIGHT_UNARY(atan)
OPWRIGHT_UNARY(atanh)
OPWRIGHT_UNARY(ceil)
OPWRIGHT_UNARY(erfc)
OPWRIGHT_UNARY(exp2)
OPWRIGHT_UNARY(expm1)
OPWRIGHT_UNARY(floor)
OPWRIGHT_UNARY(log)
OPWRIGHT_UNARY(log10)
OPWRIGHT_UNARY(log1p)
OPWRIGHT_UNARY(log2)
OPWRIGHT_UNARY(sqrt)
OPWRIGHT_UNARY(trunc)
OPWRIGHT_BINARY(atan2)
OPWRIGHT_BINARY(copysign)
OPWRIGHT_BINARY(hypot)

// at::vec's versions of these overflow early, so each lane goes through <cmath>.
#define OPWRIGHT_BY_LANE(name)                                                   \
  template <typename T>                                                          \
  OPWRIGHT_INLINE T name(T x) {                                                  \
    if constexpr (kIsVector<T>) {                                                \
      return x.map([](typename T::value_type lane) { return std::name(lane); }); \
    } else {                                                                     \
      return std::name(x);                                                       \
    }                                                                            \
  }

OPWRIGHT_BY_LANE(acosh)
OPWRIGHT_BY_LANE(asinh)

// vector_exp.h and vector_math.h have their own versions of these.
#define OPWRIGHT_OWN(name)                \
  template <typename V>                   \
  C10_ALWAYS_INLINE V vector_##name(V x); \
  template <typename T>                   \
  OPWRIGHT_INLINE T name(T x) {           \
    if constexpr (kIsVector<T>) {         \
      return vector_##name(x);            \
    } else {                              \
      return std::name(x);                \
    }                                     \
  }

OPWRIGHT_OWN(cos)
OPWRIGHT_OWN(cosh)
OPWRIGHT_OWN(erf)
OPWRIGHT_OWN(exp)
OPWRIGHT_OWN(sin)
OPWRIGHT_OWN(sinh)
OPWRIGHT_OWN(tan)
OPWRIGHT_OWN(tanh)

#undef OPWRIGHT_UNARY
#undef OPWRIGHT_BINARY
#undef OPWRIGHT_BY_LANE
#undef OPWRIGHT_OWN

// Arithmetic

template <typename T, bool = std::is_integral_v<T> && std::is_signed_v<T>>
struct WrappingOf {
  using type = std::conditional_t<std::is_integral_v<T> && sizeof(T) < 4, uint32_t, T>;
};

template <typename T>
struct WrappingOf<T, true> : WrappingOf<std::make_unsigned_t<T>> {};

// The type in which T wraps around when it overflows. nvcc has no `-fwrapv` for device code.
template <typename T>
using Wrapping = typename WrappingOf<T>::type;

#define OPWRIGHT_WRAPPING(name, symbol)             \
  template <typename T>                             \
  OPWRIGHT_INLINE T name(T x, T y) {                \
    return T(Wrapping<T>(x) symbol Wrapping<T>(y)); \
  }
OPWRIGHT_WRAPPING(add, +)
OPWRIGHT_WRAPPING(subtract, -)
OPWRIGHT_WRAPPING(multiply, *)
#undef OPWRIGHT_WRAPPING

template <typename T>
OPWRIGHT_INLINE T negative(T x) {
  if constexpr (kIsVector<T>) {
    return x.neg();  // at::vec's unary minus is 0 - x, which loses the sign of zero
  } else {
    return T(-Wrapping<T>(x));
  }
}

template <typename T>
OPWRIGHT_INLINE auto abs(T x) {
  if constexpr (kIsVector<T>) {
    return x.abs();
  } else if constexpr (std::is_unsigned_v<T>) {
    return x;
  } else if constexpr (std::is_integral_v<T>) {
    return x < 0 ? math::negative(x) : x;
  } else {
    return std::abs(x);
  }
}

template <typename T>
OPWRIGHT_INLINE T sign(T x) {
  if constexpr (kIsComplex<T>) {
    return x == T(0) ? T(0) : x / math::abs(x);
  } else if constexpr (std::is_unsigned_v<T>) {
    return T(x != 0);
  } else {
    return where(x > T(0), T(1), where(x < T(0), T(-1), T(0)));
  }
}

template <typename T>
OPWRIGHT_INLINE T maximum(T x, T y) {
  return where((x > y) | (x != x), x, y);
}

template <typename T>
OPWRIGHT_INLINE T minimum(T x, T y) {
  return where((x < y) | (x != x), x, y);
}

template <typename T>
OPWRIGHT_INLINE T clamp(T x, T low, T high) {
  return math::minimum(math::maximum(x, low), high);
}

template <typename T>
OPWRIGHT_INLINE T relu(T x) {
  return where(x < T(0), T(0), x);
}

// Halves go to the even neighbour.
template <typename T>
OPWRIGHT_INLINE T round(T x) {
  if constexpr (kIsVector<T>) {
    return x.round();
  } else {
    return std::nearbyint(x);
  }
}

template <typename T>
OPWRIGHT_INLINE T rsqrt(T x) {
  return T(1) / math::sqrt(x);
}

template <typename V>
C10_ALWAYS_INLINE V vector_sigmoid(V x);

template <typename T>
OPWRIGHT_INLINE T sigmoid(T x) {
  if constexpr (kIsVector<T>) {
    return vector_sigmoid(x);
  } else {
    return T(1) / (T(1) + math::exp(negative(x)));
  }
}

template <typename T>
OPWRIGHT_INLINE T one_plus_erf(T x) {
  return T(1) + math::erf(x);
}

// Marks an exponent that attributes alone decide. x86/functions.h makes use of that.
template <typename T>
OPWRIGHT_INLINE T uniform(T x) {
  return x;
}

template <typename T>
OPWRIGHT_INLINE T pow(T base, T exponent) {
  if constexpr (kIsVector<T>) {
    return base.pow(exponent);
  } else if constexpr (std::is_integral_v<T>) {
    if constexpr (std::is_signed_v<T>) {
      if (exponent < 0) {
        return base == 1 || base == -1 ? T(exponent % 2 ? base : 1) : T(0);
      }
    }
    uint64_t result = 1;
    for (uint64_t factor = base; exponent; exponent >>= 1, factor *= factor) {
      result *= exponent & 1 ? factor : 1;
    }
    return T(result);
  } else {
    return std::pow(base, exponent);
  }
}

// Division

// Whether the machine can divide by `y`. As in torch, only the CPU reports a zero.
template <typename T>
OPWRIGHT_INLINE bool is_safe_divisor(T y) {
#ifndef __CUDA_ARCH__
  if (y == 0) {
    throw std::runtime_error("ZeroDivisionError: integer division by zero");
  }
#endif
  return std::is_unsigned_v<T> || y != T(-1);  // the lowest integer over -1 traps
}

template <typename V>
C10_ALWAYS_INLINE V vector_fmod(V x, V y);

template <typename T>
OPWRIGHT_INLINE T fmod(T x, T y) {
  if constexpr (kIsVector<T>) {
    return vector_fmod(x, y);
  } else if constexpr (std::is_integral_v<T>) {
    return is_safe_divisor(y) ? T(x % y) : T(0);
  } else {
    return std::fmod(x, y);
  }
}

// Whether truncating division, which left `rest`, rounded up.
template <typename T>
OPWRIGHT_INLINE auto rounded_up(T rest, T y) {
  if constexpr (std::is_unsigned_v<T>) {
    return false;
  } else {
    return (rest != T(0)) & ((rest < T(0)) ^ (y < T(0)));
  }
}

template <typename T>
OPWRIGHT_INLINE T remainder(T x, T y) {
  const T rest = math::fmod(x, y);
  return where(rounded_up(rest, y), T(rest + y), rest);
}

template <typename T>
OPWRIGHT_INLINE T floor_divide(T x, T y) {
  const T rest = math::fmod(x, y);
  const T excess = where(rounded_up(rest, y), T(1), T(0));
  if constexpr (std::is_integral_v<T>) {
    return is_safe_divisor(y) ? T(x / y - excess) : negative(x);
  } else {
    // floor(x / y) is one too high where the quotient rounds up to an integer, as for 1 // 0.1.
    const T quotient = (x - rest) / y - excess;
    const T low = math::floor(quotient);
    const T nearest = where(quotient - low > T(0.5), low + T(1), low);
    return where(y == T(0), x / y, where(quotient == T(0), math::copysign(T(0), x / y), nearest));
  }
}

// Shifts: a count that is negative, or the width or more, shifts every bit out.

template <typename T>
OPWRIGHT_INLINE T shift_left(T x, T count) {
  return uint64_t(count) < 8 * sizeof(T) ? T(uint64_t(x) << count) : T(0);
}

template <typename T>
OPWRIGHT_INLINE T shift_right(T x, T count) {
  constexpr uint64_t kTop = 8 * sizeof(T) - 1;
  return uint64_t(count) <= kTop ? T(x >> count) : T(x >> kTop >> 1);
}

// Complex numbers

template <typename T>
OPWRIGHT_INLINE T real(c10::complex<T> x) {
  return x.real();
}

template <typename T>
OPWRIGHT_INLINE T imag(c10::complex<T> x) {
  return x.imag();
}

template <typename T>
OPWRIGHT_INLINE c10::complex<T> conj(c10::complex<T> x) {
  return {x.real(), -x.imag()};
}

}  // namespace opwright::math
