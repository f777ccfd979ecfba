// sin, cos, tan and their inverses.
#pragma once

#include <opwright/x86/reals.h>

namespace opwright::math::x86 {

inline constexpr float kHalfPi = 1.57079637f, kHalfPiLow = -4.37113883e-8f;

// An angle as whole quarter turns and a rest, with the sine and the cosine of that rest.
struct Angle {
  Ints quarters;
  Reals sine, cosine;
};

// For a `size` from 0 to 2^20.
C10_ALWAYS_INLINE Angle reduced(Reals size) {
  const Reals shifted = fma(size, 0.636619747f, kRounder), n = shifted - kRounder;
  const Reals rest = fma(n, 1.71512451e-15f, fma(n, -kHalfPiLow, fma(n, -kHalfPi, size))),
              square = rest * rest;
  return {
      Ints(shifted),
      fma(rest * square, polynomial(square, -0.000194710607f, 0.00833182596f, -0.166666493f), rest),
      polynomial(square, 2.43770992e-05f, -0.00138867972f, 0.0416666344f, -0.5f, 1.0f)};
}

// A larger angle needs more digits of pi, so its lane takes the value of torch's function.
template <auto kFunction>
__attribute__((noinline, cold, const)) Reals mended(Reals x, Reals usual) {
  const auto exact = (same_bits<at::vec::Vectorized<float>>(x).*kFunction)();
  return abs(x) > 0x1p20f ? same_bits<Reals>(exact) : usual;
}

template <auto kFunction>
C10_ALWAYS_INLINE Reals for_any_angle(Reals x, Reals usual) {
  return C10_UNLIKELY(any(abs(x) > 0x1p20f)) ? mended<kFunction>(x, usual) : usual;
}

// These two are right to 2 ulps, and never beyond 1.
OPWRIGHT_SHORT Reals sin(Reals x) {
  const auto [quarters, sine, cosine] = reduced(abs(x));
  const Reals usual = negated_by(quarters << 31 < 0 ? cosine : sine, quarters << 30 ^ Ints(x));
  return for_any_angle<&at::vec::Vectorized<float>::sin>(x, usual);
}

OPWRIGHT_SHORT Reals cos(Reals x) {
  const auto [quarters, sine, cosine] = reduced(abs(x));
  const Reals usual = negated_by(quarters << 31 < 0 ? sine : cosine, (quarters + 1) << 30);
  return for_any_angle<&at::vec::Vectorized<float>::cos>(x, usual);
}

// Right to 4 ulps.
OPWRIGHT_CALLED Reals tan(Reals x) {
  const auto [quarters, sine, cosine] = reduced(abs(x));
  const Ints odd_bit = quarters << 31;
  const Reals size = (odd_bit < 0 ? cosine : sine) / (odd_bit < 0 ? sine : cosine);
  return for_any_angle<&at::vec::Vectorized<float>::tan>(x, negated_by(size, odd_bit ^ Ints(x)));
}

// For an `x` from 0 to 1.
C10_ALWAYS_INLINE Reals small_atan(Reals x) {
  const Reals square = x * x;
  return fma(x * square,
             polynomial(square, 0.00292035984f, -0.0163665209f, 0.0432094261f, -0.0755199343f,
                        0.106658928f, -0.142110243f, 0.199937686f, -0.333331525f),
             x);
}

// These two are right to 3 ulps.
OPWRIGHT_CALLED Reals atan(Reals x) {
  const Reals size = abs(x), angle = small_atan(size > 1 ? 1 / size : size);
  return negated_by(size > 1 ? kHalfPi - angle : angle, x);
}

OPWRIGHT_CALLED Reals atan2(Reals y, Reals x) {
  const Reals rise = abs(y), run = abs(x);
  const Ints is_steep = rise > run;
  const Reals ratio = (is_steep ? run : rise) / (is_steep ? rise : run);
  // The quotient of two zeros or of two infinities is NaN.
  Reals angle = small_atan(rise == run ? (run == 0 ? run : spread(1)) : ratio);
  angle = is_steep ? kHalfPi - angle : angle;
  return negated_by(Ints(x) < 0 ? 2 * kHalfPi - angle : angle, y);
}

// asin(size) up to a `size` of 0.5, and from there on acos(size) / 2.
C10_ALWAYS_INLINE Reals folded_asin(Reals size) {
  const Reals square = size > 0.5f ? fma(size, -0.5f, 0.5f) : size * size;
  const Reals x = size > 0.5f ? sqrt(square) : size;
  return fma(
      x * square,
      polynomial(square, 0.042157013f, 0.0241855029f, 0.0454690196f, 0.0749531016f, 0.166667521f),
      x);
}

// These two are right to 3 ulps.
OPWRIGHT_CALLED Reals asin(Reals x) {
  const Reals size = abs(x), angle = folded_asin(size);
  return negated_by(size > 0.5f ? fma(angle, -2.0f, kHalfPi) : angle, x);
}

OPWRIGHT_CALLED Reals acos(Reals x) {
  const Reals size = abs(x), angle = negated_by(folded_asin(size), x);
  return size > 0.5f ? fma(angle, 2.0f, x < 0 ? spread(2 * kHalfPi) : spread(0)) : kHalfPi - angle;
}

}  // namespace opwright::math::x86
