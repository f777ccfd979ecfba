// tanh, erf and sigmoid for at::vec, inline. Its own call a library, and its erf has no correct
// digit near 0. The polynomials are minimax fits over the ranges that they serve.
#pragma once

#include <opwright/vector_exp.h>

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

}  // namespace opwright::math
