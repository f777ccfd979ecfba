// Functions for at::vec on every processor; x86/ has more. Its own call a library, and its erf has
// no correct digit near 0. The polynomials are minimax fits over the ranges that they serve.
#pragma once

#include <opwright/vector_choices.h>
#include <opwright/vector_exp.h>

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
#include <opwright/x86/functions.h>
#endif

namespace opwright::math {

// The highest term comes first.
template <typename V, typename... Terms>
C10_ALWAYS_INLINE V polynomial(V x, float highest, Terms... terms) {
  V total(highest);
  ((total = at::vec::fmadd(total, x, V(terms))), ...);
  return total;
}

// 2^x, for a result that is a normal number.
template <typename V>
C10_ALWAYS_INLINE V moderate_exp2(V x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  const V magic(12582912.0f + 127), shifted = x + magic;
  const auto power = at::vec::cast<int32_t>(shifted) << at::vec::Vectorized<int32_t>(23);
  return at::vec::cast<float>(power) * polynomial(x - (shifted - magic), 0.00132764721f,
                                                  0.00967554153f, 0.0555071327f, 0.240221197f,
                                                  0.693146967f, 1.00000007f);
}

// Right to an ulp, with denormals, infinities and NaN.
C10_ALWAYS_INLINE at::vec::Vectorized<float> log(at::vec::Vectorized<float> given) {
  using V = at::vec::Vectorized<float>;
  using Reals = Native<float, V::size()>;
  using Ints = Native<int32_t, V::size()>;
  using at::vec::fmadd;
  constexpr float kEndless = std::numeric_limits<float>::infinity();
  constexpr int32_t kRootOfHalf = 0x3f3504f3;
  const Reals x = same_bits<Reals>(given);
  // x is 2^n (1 + rest), where 1 + rest is between the roots of a half and of two.
  const Ints bits = Ints(x < 0x1p-126f ? x * 0x1p23f : x) - kRootOfHalf;
  const Reals power = __builtin_convertvector(bits >> 23, Reals);
  const V n = same_bits<V>(x < 0x1p-126f ? power - 23 : power);
  const V rest = same_bits<V>((bits & 0x7fffff) + kRootOfHalf) - V(1.0f);
  const V series = polynomial(rest, -0.0763449302f, 0.127615756f, -0.131601831f, 0.142017582f,
                              -0.166233573f, 0.200012269f, -0.25000821f, 0.333333317f, -0.5f);
  // ln 2 in two parts, of which the first times n is exact.
  const V small = rest + fmadd(rest * rest, series, n * V(-2.12194440e-4f));
  const Reals usual = same_bits<Reals>(fmadd(n, V(0.693359375f), small));
  const Reals other =
      x == 0 ? Reals{} - kEndless : Reals{} + std::numeric_limits<float>::quiet_NaN();
  return same_bits<V>(x > 0 ? (x < kEndless ? usual : x) : other);
}

// Right to 3 ulps.
template <typename V>
C10_ALWAYS_INLINE V vector_erf(V x) {
  if constexpr (!std::is_same_v<typename V::value_type, float>) {
    return x.erf();
  } else {
    const V size = at::vec::clamp_max(x.abs(), V(4.0f));
    const V near = polynomial(x * x, -0.000619876751f, 0.00503139995f, -0.0267909917f, 0.112824439f,
                              -0.376125495f, 1.12837916f);
    const V log_of_rest = polynomial(size, 0.000228546981f, -0.00388908863f, 0.0301970326f,
                                     -0.146341298f, -0.923042469f, -1.62483209f, -0.00073733795f);
    const V far = (V(1.0f) - moderate_exp2(log_of_rest)) | (x & V(-0.0f));
    return V::blendv(x * near, far, size >= V(0.875f));
  }
}

// 1 + exp(-x) cannot underflow, so this needs less care than `vector_exp` takes.
template <typename V>
C10_ALWAYS_INLINE V vector_sigmoid(V x) {
  if constexpr (!std::is_same_v<typename V::value_type, float>) {
    return V(1) / (V(1) + x.neg().exp());
  } else {
    using at::vec::fmadd;
    x = at::vec::clamp(x, V(-89.0f), V(80.0f));
    // x is rest - n ln 2. The power is 2^(n - 1), which is in range, and the polynomial is doubled.
    const V magic(12582912.0f + 126), shifted = fmadd(x, V(-1.44269504f), magic),
                                      n = shifted - magic;
    const V rest = fmadd(n, V(-2.12194440e-4f), fmadd(n, V(0.693359375f), x));
    const auto power = at::vec::cast<int32_t>(shifted) << at::vec::Vectorized<int32_t>(23);
    const V doubled = polynomial(rest, 0.00276290749f, -0.0167374917f, 0.0833367817f, -0.333330408f,
                                 0.999999869f, -2.0f, 2.0f);
    return V(1.0f) / fmadd(doubled, at::vec::cast<float>(power), V(1.0f));
  }
}

// Right to 2 ulps.
template <typename V>
C10_ALWAYS_INLINE V vector_tanh(V x) {
  if constexpr (!std::is_same_v<typename V::value_type, float>) {
    return x.tanh();
  } else {
    const V size = at::vec::clamp_max(x.abs(), V(10.0f)), square = size * size;
    const V series = polynomial(square, -0.00571704023f, 0.0206505831f, -0.0537434969f,
                                0.133314913f, -0.333332839f);
    const V near = at::vec::fmadd(size * square, series, size);
    const V far = V(1.0f) - V(2.0f) / (moderate_exp2(size * V(2.88539008f)) + V(1.0f));
    return V::blendv(near, far, size >= V(0.625f)) | (x & V(-0.0f));
  }
}

// at::vec's sinh and cosh overflow where exp does, so the lanes beyond that go through <cmath>.
template <typename V, typename Real>
__attribute__((noinline)) V with_large_lanes(V x, V usual, Real (*function)(Real)) {
  const V is_large = x.abs() > V(sizeof(Real) == 4 ? 88 : 709);
  return any_lane(is_large) ? V::blendv(usual, x.map(function), is_large) : usual;
}

template <typename V>
C10_ALWAYS_INLINE V vector_sinh(V x) {
  return with_large_lanes<V, typename V::value_type>(x, x.sinh(), std::sinh);
}

template <typename V>
C10_ALWAYS_INLINE V vector_cosh(V x) {
  return with_large_lanes<V, typename V::value_type>(x, x.cosh(), std::cosh);
}

// at::vec's library picks one of three methods by the largest angle of a vector. So each range gets
// a call of its own, or a lane's last bit would depend on its neighbours.
template <typename V, typename Function>
__attribute__((noinline)) V by_range(V x, Function function) {
  constexpr bool kIsFloat = sizeof(typename V::value_type) == 4;
  const V is_small = x.abs() < V(kIsFloat ? 125 : 15),
          is_tame = x.abs() < V(kIsFloat ? 39e3 : 1e14);
  V result = function(x & is_small);
  if (any_lane(logical_not(is_small))) {
    result = V::blendv(function(x & is_tame), result, is_small);
  }
  return any_lane(logical_not(is_tame)) ? V::blendv(function(x), result, is_tame) : result;
}

template <typename V>
C10_ALWAYS_INLINE V vector_sin(V x) {
  return by_range(x, [](V angle) { return angle.sin(); });
}

template <typename V>
C10_ALWAYS_INLINE V vector_cos(V x) {
  return by_range(x, [](V angle) { return angle.cos(); });
}

template <typename V>
C10_ALWAYS_INLINE V vector_tan(V x) {
  return by_range(x, [](V angle) { return angle.tan(); });
}

template <typename V>
__attribute__((noinline)) V fmod_by_lane(V x, V y) {
  auto left = lanes_of(x);
  const auto right = lanes_of(y);
  for (int lane = 0; lane < V::size(); ++lane) {
    left[lane] = std::fmod(left[lane], right[lane]);
  }
  return same_bits<V>(left);
}

// Exact. at::vec's version is undefined for large quotients.
template <typename V>
C10_ALWAYS_INLINE V vector_fmod(V x, V y) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  using Limits = std::numeric_limits<typename V::value_type>;
  const V size = x.abs(), divisor = y.abs(), quotient = (size / divisor).trunc();
  // A quotient that keeps its last digit is right or one too high, and leaves an exact rest.
  if (C10_LIKELY(!any_lane((quotient >= V(2 / Limits::epsilon())) & (divisor > V(0))))) {
    const V rest =
        at::vec::fmadd(quotient, at::vec::clamp_max(divisor, V(Limits::max())).neg(), size);
    return (rest + (divisor & (rest < V(0)))) | (x & V(-0.0));
  }
#endif
  return fmod_by_lane(x, y);
}

}  // namespace opwright::math
