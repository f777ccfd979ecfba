// `cast` in a formula: a value is rounded as a tensor of some dtype would hold it, but keeps its
// type.
#pragma once

#include <opwright/bits.h>

namespace opwright::math {

// vector_casts.h has it.
template <typename To, typename V>
C10_ALWAYS_INLINE V vector_round_to(V x);

template <typename To, typename T>
OPWRIGHT_INLINE T round_to(T x) {
  if constexpr (kIsVector<T>) {
    return vector_round_to<To>(x);
  } else {
    return cast<T>(cast<To>(x));
  }
}

// For a dtype that only the call knows. It is `Usual`, or a float of 16 bits or more.
template <typename Usual, typename T>
OPWRIGHT_INLINE T round_like(T x, c10::ScalarType dtype) {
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

template <typename T>
C10_HOST_DEVICE __attribute__((noinline)) T round_to_float8(T x, c10::ScalarType dtype) {
  using S = c10::ScalarType;
  return dtype == S::Float8_e4m3fn     ? round_to<c10::Float8_e4m3fn>(x)
         : dtype == S::Float8_e5m2     ? round_to<c10::Float8_e5m2>(x)
         : dtype == S::Float8_e4m3fnuz ? round_to<c10::Float8_e4m3fnuz>(x)
         : dtype == S::Float8_e5m2fnuz ? round_to<c10::Float8_e5m2fnuz>(x)
                                       : round_to<c10::Float8_e8m0fnu>(x);
}

// For a `DataType` attribute, which may name any float.
template <typename Usual, typename T>
OPWRIGHT_INLINE T round_as_chosen(T x, c10::ScalarType dtype) {
  using S = c10::ScalarType;
  const bool is_wide =
      dtype == S::BFloat16 || dtype == S::Half || dtype == S::Float || dtype == S::Double;
  return is_wide ? round_like<Usual>(x, dtype) : round_to_float8(x, dtype);
}

// The low bits of an int64. `sign` is the highest of them, or 0 for an unsigned dtype.
template <typename T>
OPWRIGHT_INLINE T low_bits(T x, int64_t mask, int64_t sign) {
  return ((x & T(mask)) ^ T(sign)) - T(sign);
}

template <typename To, typename T>
OPWRIGHT_INLINE T wrap_to(T x) {
  constexpr uint64_t kMask = ~uint64_t{0} >> (64 - 8 * sizeof(To));
  return sizeof(To) == 8 ? x : low_bits(x, kMask, std::is_signed_v<To> ? kMask / 2 + 1 : 0);
}

template <typename T>
OPWRIGHT_INLINE T wrap_like(T x, c10::ScalarType dtype) {
  using S = c10::ScalarType;
  const int64_t mask = dtype == S::Char || dtype == S::Byte      ? 0xff
                       : dtype == S::Short || dtype == S::UInt16 ? 0xffff
                       : dtype == S::Int || dtype == S::UInt32   ? 0xffffffff
                                                                 : -1;
  const bool has_sign = dtype == S::Char || dtype == S::Short || dtype == S::Int;
  return low_bits(x, mask, has_sign ? mask / 2 + 1 : 0);
}

}  // namespace opwright::math
