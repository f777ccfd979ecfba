// pow. It computes in doubles, so a result that a float can hold, such as 10^3, comes out exact.
#pragma once

#include <opwright/x86/logarithms.h>

namespace opwright::math::x86 {

using Doubles = Native<double, kLanes / 2>;

// Calls `function` on each half of the lanes as doubles, and rounds the results.
template <typename Function, typename... Arguments>
C10_ALWAYS_INLINE Reals in_doubles(const Function& function, Arguments... x) {
#if defined(CPU_CAPABILITY_AVX512)
  const Doubles low = function(_mm512_cvtps_pd(_mm512_castps512_ps256(x))...);
  const Doubles high = function(_mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1))...);
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(low)), _mm512_cvtpd_ps(high), 1);
#else
  const Doubles low = function(_mm256_cvtps_pd(_mm256_castps256_ps128(x))...);
  const Doubles high = function(_mm256_cvtps_pd(_mm256_extractf128_ps(x, 1))...);
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
#endif
}

template <typename... Terms>
C10_ALWAYS_INLINE Doubles polynomial(Doubles x, double highest, Terms... terms) {
  Doubles total = OPWRIGHT_X86(set1_pd)(highest);
  ((total = OPWRIGHT_X86(fmadd_pd)(total, x, OPWRIGHT_X86(set1_pd)(terms))), ...);
  return total;
}

// (2^n (1 + rest))^y, for the parts of a Split.
OPWRIGHT_SHORT Doubles positive_pow(Doubles n, Doubles rest, Doubles y) {
  const Doubles ratio = rest / (rest + 2);
  const Doubles series = polynomial(ratio * ratio, 0.3407342892536, 0.4116725107944, 0.577083587499,
                                    0.961796673345, 2.88539008179);
  Doubles exponent = y * OPWRIGHT_X86(fmadd_pd)(ratio, series, n);
  exponent = OPWRIGHT_X86(min_pd)(Doubles{} + 200, OPWRIGHT_X86(max_pd)(Doubles{} - 200, exponent));
  const Doubles shifted = exponent + (0x1.8p52 + 1023);
  const auto power = Doubles(Native<int64_t, kLanes / 2>(shifted) << 52);
  return power * polynomial(exponent - (shifted - (0x1.8p52 + 1023)), 0.0001535336987643,
                            0.001339887522394, 0.009618437330497, 0.05550332468373, 0.2402264791383,
                            0.6931472028571, 1.0);
}

// Right to 0.6 ulps.
OPWRIGHT_CALLED Reals pow(Reals x, Reals y) {
  y = at_most(at_least(y, -kLargest), kLargest);  // so that (-1)^inf is 1
  const auto [n, rest] = split(abs(x));
  const Reals size = in_doubles(positive_pow, n, rest, y);
  // An exponent beyond the range of int32 is even, and so is what the conversion gives for it.
  const Ints is_whole = trunc(y) == y, odd_bit = Ints(OPWRIGHT_X86(cvttps_epi32)(y)) << 31;
  const Reals result = nan_where(~is_whole & is_positive_and_finite(-x),
                                 negated_by(size, Ints(x) & odd_bit & is_whole));
  return ((y == 0) | (x == 1)) ? spread(1) : result;
}

// Unlike sqrt, pow treats -0 and -inf as it does 0 and inf.
C10_ALWAYS_INLINE Reals for_a_root(Reals x) { return x == -kEndless ? -x : x + 0.0f; }

// x^(halves / 2), by squaring and at most one root.
C10_ALWAYS_INLINE Reals by_squaring(Reals x, int halves) {
  const unsigned count = std::abs(halves);
  const auto of_doubles = [=](Doubles factor, Doubles total) __attribute__((always_inline)) {
    for (unsigned left = count / 2; left; left /= 2, factor *= factor) {
      total = left % 2 ? total * factor : total;
    }
    return halves < 0 ? 1 / total : total;
  };
  x = count % 2 ? for_a_root(x) : x;
  return in_doubles(of_doubles, x, count % 2 ? sqrt(x) : spread(1));
}

C10_ALWAYS_INLINE bool is_few_halves(float y) { return std::abs(y) <= 64 && int(2 * y) == 2 * y; }

OPWRIGHT_CALLED Reals rarer_pow(Reals x, float y) {
  return is_few_halves(y) ? by_squaring(x, int(2 * y)) : pow(x, spread(y));
}

// For an exponent that is the same throughout a call, so that each jump is predicted. Right to 2
// ulps, or to 4 for the exponents 5, 6 and -3.
OPWRIGHT_SHORT Reals pow(Reals x, float y) {
  // Comparing floats would take longer than most of these powers do.
  const auto is = [y](float usual) { return same_bits<int32_t>(y) == same_bits<int32_t>(usual); };
  const Reals square = x * x;
  // clang-format off
  if (is(2)) return square;
  if (is(3)) return square * x;
  if (is(-1)) return 1 / x;
  if (is(-2)) return (1 / x) * (1 / x);
  if (is(1)) return x;
  if (is(4)) return square * square;
  if (is(5)) return square * x * square;
  if (is(6)) return square * square * square;
  if (is(0.5f)) return sqrt(for_a_root(x));
  if (is(-0.5f)) return 1 / sqrt(for_a_root(x));
  if (is(1.5f)) return abs(x) * sqrt(for_a_root(x));
  if (is(-3)) return 1 / x / square;
  // clang-format on
  const bool unrolls = __builtin_constant_p(y) && is_few_halves(y);
  return unrolls ? by_squaring(x, int(2 * y)) : rarer_pow(x, y);
}

}  // namespace opwright::math::x86
