// exp for at::vec. Its own is a library call, which takes most of the time of a sigmoid or softmax.
#pragma once

#include <opwright/vector_casts.h>

namespace opwright::math {

// Right to an ulp or two, with denormals, infinities and NaN.
template <typename V>
C10_ALWAYS_INLINE V vector_exp(V x) {
  if constexpr (!std::is_same_v<typename V::value_type, float>) {
    return x.exp();
  } else {
    using at::vec::fmadd;
    x = at::vec::clamp(x, V(-104.0f), V(89.0f));
    // x is n ln 2 + rest. Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    const V magic(12582912.0f + 2 * 127), shifted = fmadd(x, V(1.44269504f), magic),
                                          n = shifted - magic;
    // ln 2 in two parts, of which the first times n is exact.
    const V rest = fmadd(n, V(2.12194440e-4f), fmadd(n, V(-0.693359375f), x)), square = rest * rest;
    // A minimax fit. It goes in pairs of terms, which halves the chain of dependent steps.
    V series = fmadd(square, V(0.00138706458f), fmadd(rest, V(0.00836625881f), V(0.0416674353f)));
    series = fmadd(series, square, fmadd(rest, V(0.166665465f), V(0.49999997f)));
    // A product that underflows is slow on some processors, and a masked score would be one.
#if defined(CPU_CAPABILITY_AVX512)
    const __mmask16 is_above = _mm512_cmp_ps_mask(x, V(-104.0f), _CMP_NLE_UQ);
    return _mm512_maskz_scalef_ps(is_above, fmadd(series, square, rest) + V(1.0f), n);
#else
    // 2^n in two factors, since it may be out of range where the result is not.
    const auto both = same_bits<Native<uint32_t, V::size()> >(shifted), half = both >> 1 << 23;
    const V first = same_bits<V>(half), second = same_bits<V>((both << 23) - half);
    return fmadd(fmadd(series, square, rest), first, first) * (second & (x > V(-104.0f)));
#endif
  }
}

}  // namespace opwright::math
