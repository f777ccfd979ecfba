// The relatives of exp.
#pragma once

#include <opwright/x86/reals.h>

namespace opwright::math::x86 {

// ln 2 in two parts. The first times a small integer is exact.
inline constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// x * 2^n for an `x` near 1, where `shifted` is n + kRounder. From an n of -151 down it is 0.
C10_ALWAYS_INLINE Reals scaled(Reals x, Reals shifted) {
  // A product that underflows is slow on some processors, so those lanes multiply by 0.
  const Ints is_above = shifted > kRounder - 151;
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_scalef_ps(x * (is_above ? spread(1) : spread(0)), shifted - kRounder);
#else
  // 2^n in two factors, since it may be out of range where the result is not.
  const Ints both = Ints(shifted) + 2 * 127, first = both >> 1;
  return x * power_of_two(first) * Reals(Ints(power_of_two(both - first)) & is_above);
#endif
}

// exp(x) - 1, within ln 2 / 2 of zero.
C10_ALWAYS_INLINE Reals small_expm1(Reals x) {
  const Reals square = x * x,
              high = fma(square, 0.00138706458f, fma(x, 0.00836625881f, 0.0416674353f));
  return fma(square, fma(square, high, fma(x, 0.166665465f, 0.49999997f)), x);
}

// Right to an ulp, and exact for an integer.
OPWRIGHT_SHORT Reals exp2(Reals x) {
  x = at_most(at_least(x, -151), 129);
  const Reals shifted = x + kRounder;
  return scaled(polynomial(x - (shifted - kRounder), 0.000153293106f, 0.00133909704f,
                           0.00961849932f, 0.0555035956f, 0.240226477f, 0.693147182f, 1.0f),
                shifted);
}

// Right to 2 ulps.
OPWRIGHT_SHORT Reals expm1(Reals given) {
  const Reals x = at_most(at_least(given, -20), 89);
  // x is n ln 2 + rest. 2^n may overflow where the result does not, so it is halved at first.
  const Reals shifted = fma(x, kLog2E, kRounder + 126), n = shifted - (kRounder + 126);
  const Reals rest = fma(n, -kLn2Low, fma(n, -kLn2High, x)), power = power_of_two(shifted);
  const Reals half = fma(power, small_expm1(rest), power - 0.5f);
  return rest * rest == 0 ? x : half + half;  // which keeps a denormal's last bit, and -0
}

// sinh or cosh of a `size` that is not negative, by their rules for the sum n ln 2 + rest.
template <bool kIsSinh>
C10_ALWAYS_INLINE Reals hyperbolic(Reals size) {
  size = at_most(size, 89.5f);
  const Reals shifted = fma(size, kLog2E, kRounder + 125), n = shifted - (kRounder + 125);
  const Reals rest = fma(n, -kLn2Low, fma(n, -kLn2High, size)), square = rest * rest;
  const Reals odd =
      fma(rest * square, polynomial(square, 0.000199741044f, 0.00833317544f, 0.166666672f), rest);
  const Reals even = square * polynomial(square, 0.00139354263f, 0.0416664593f, 0.5f);
  // 2^n and 2^-n, both over 4 so that the first is in range.
  const Reals up = power_of_two(shifted), down = power_of_two(kRounder + 125 - at_most(n, 64));
  const Reals own = kIsSinh ? up - down : up + down, other = kIsSinh ? up + down : up - down;
  const Reals half = own + fma(other, odd, own * even);
  return kIsSinh ? (square == 0 ? size : half + half) : half + half;
}

// Both are right to 3 ulps.
OPWRIGHT_CALLED Reals sinh(Reals x) { return negated_by(hyperbolic<true>(abs(x)), x); }
OPWRIGHT_CALLED Reals cosh(Reals x) { return hyperbolic<false>(abs(x)); }

// Right to 4 ulps.
OPWRIGHT_CALLED Reals erfc(Reals x) {
  const Reals size = at_most(abs(x), 10.25f), ratio = size / (size + 2);
  // erfc(size) * exp(size^2) * (size + 0.5), which stays between 0.5 and 0.65.
  const Reals level =
      fma(ratio,
          polynomial(ratio - 0.5f, -0.103132181f, -0.106756486f, 0.137190089f, 0.207793936f,
                     -0.232773602f, -0.3172566f, 0.814843297f, -0.739484489f, 0.276978403f),
          0.5f);
  // -size^2 is n ln 2 + rest. The square that goes into `rest` is never rounded.
  const Reals shifted = fma(size * size, -kLog2E, kRounder), n = shifted - kRounder;
  const Reals rest = fma(n, -kLn2Low, fma(-size, size, n * -kLn2High));
  const Reals factor = level / (size + 0.5f);
  const Reals tail = scaled(fma(factor, small_expm1(rest), factor), shifted);
  return x < 0 ? 2 - tail : tail;
}

// Within 2^-22 of 1 + erf(x), as that sum in floats is. It needs no branch for an `x` near 0.
OPWRIGHT_SHORT Reals one_plus_erf(Reals x) {
  // erfc(size) is 2^(size * slope). At the limit that is 2^-127, whose bits below come out as 0.
  const Reals size = at_most(abs(x), 7.051f);
  const Reals slope =
      polynomial(size, -4.53586217e-05f, 0.000445514539f, -0.00148949202f, -0.000774486049f,
                 0.0282534808f, -0.148481473f, -0.91841644f, -1.62790859f);
  const Reals shifted = fma(size, slope, kRounder + 127),
              rest = fma(size, slope, kRounder + 127 - shifted);
  const Reals tail =
      power_of_two(shifted) * polynomial(rest, 0.00132708973f, 0.00967136119f, 0.0555070788f,
                                         0.240222454f, 0.693147004f, 1.0f);
  return Ints(x) < 0 ? tail : 2 - tail;
}

}  // namespace opwright::math::x86
