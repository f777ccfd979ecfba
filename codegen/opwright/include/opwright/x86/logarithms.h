// The relatives of log.
#pragma once

#include <opwright/x86/reals.h>

namespace opwright::math::x86 {

inline constexpr int32_t kRootOfHalf = 0x3f3504f3, kFractionBits = 0x7fffff;

// A number as 2^n (1 + rest), where 1 + rest is between the roots of a half and of two.
// For 0, infinity, NaN and a negative number, `n` is the logarithm and `rest` is some finite
// number.
struct Split {
  Reals n, rest;
};

C10_ALWAYS_INLINE Ints is_positive_and_finite(Reals x) {
  return Ints(x) + (1 << 23) > (1 << 23);  // the bits of infinity wrap around
}

C10_ALWAYS_INLINE Split split(Reals x) {
  const Ints is_denormal = x < 0x1p-126f;
  const Ints bits = (is_denormal ? Ints(x * 0x1p23f) - (23 << 23) : Ints(x)) - kRootOfHalf;
  const Reals special = nan_where(x < 0, (x - 1) * kEndless);
  return {is_positive_and_finite(x) ? to_reals(bits >> 23) : special,
          Reals((bits & kFractionBits) + kRootOfHalf) - 1};
}

// (log(1 + rest) - rest) / rest^2, for the `rest` of a Split.
C10_ALWAYS_INLINE Reals log_series(Reals rest) {
  // The terms go in pairs, which halves the chain of dependent steps.
  const Reals square = rest * rest;
  Reals total = fma(square, -0.0762339756f, fma(rest, 0.129087865f, -0.132446274f));
  total = fma(square, total, fma(rest, 0.141811773f, -0.166087642f));
  total = fma(square, total, fma(rest, 0.200020015f, -0.250016004f));
  return fma(square, total, fma(rest, 0.333333254f, -0.499999881f));
}

// Right to 2 ulps, and exact for a power of 2.
OPWRIGHT_SHORT Reals log2(Reals x) {
  const auto [n, rest] = split(x);
  const Reals small = rest * fma(rest * kLog2E, log_series(rest), 1.925963e-8f);
  return n + fma(rest, kLog2E, small);
}

// Right to 2 ulps, and exact for a power of 10.
OPWRIGHT_SHORT Reals log10(Reals x) {
  // Each constant has two parts. Those of log10(2) have one sign, since `n` may be infinite.
  constexpr float kOfE = 0.434294492f, kOfELow = -1.010305e-8f;
  constexpr float kOfTwo = 0.301025391f, kOfTwoLow = 4.60503898e-6f;
  const auto [n, rest] = split(x);
  const Reals small = fma(rest, fma(rest * kOfE, log_series(rest), kOfELow), n * kOfTwoLow);
  return fma(n, kOfTwo, fma(rest, kOfE, small));
}

// log(1 + x) for a finite `x` above -1. It scales `x` itself, since 1 + x has lost digits.
C10_ALWAYS_INLINE Reals finite_log1p(Reals x) {
  const Ints minus_n = (kRootOfHalf + kFractionBits - Ints(x + 1)) & ~kFractionBits;
  // 2^-n may be out of range, but four times as much is not.
  const Reals rest = Reals(Ints(x) + minus_n) - fma(Reals(Ints(spread(4)) + minus_n), -0.25f, 1.0f);
  return fma(to_reals(minus_n), -kLn2 / (1 << 23), fma(rest * rest, log_series(rest), rest));
}

// Right to 2 ulps.
OPWRIGHT_SHORT Reals log1p(Reals x) {
  return is_positive_and_finite(x + 1) ? finite_log1p(x) : nan_where(x < -1, x * kEndless);
}

// From here on, asinh and acosh are log(2 x).
inline constexpr float kFar = 0x1p30f;

// These three are right to 3 ulps.
OPWRIGHT_CALLED Reals asinh(Reals x) {
  const Reals size = abs(x), near = fma(size, size / (1 + sqrt(fma(size, size, 1.0f))), size);
  const Reals total =
      finite_log1p(size > kFar ? size : near) + (size > kFar ? spread(kLn2) : spread(0));
  return size < kEndless ? negated_by(total, x) : x;
}

OPWRIGHT_CALLED Reals acosh(Reals x) {
  const Reals excess = x - 1, near = excess + sqrt(fma(excess, excess, excess + excess));
  const Reals total = finite_log1p(x > kFar ? x : near) + (x > kFar ? spread(kLn2) : spread(0));
  return nan_where(x < 1, x < kEndless ? total : x);
}

OPWRIGHT_CALLED Reals atanh(Reals x) {
  const Reals size = abs(x);
  return negated_by(0.5f * log1p((size + size) / (1 - size)), x);
}

}  // namespace opwright::math::x86
