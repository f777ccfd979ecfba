// The choices of math.h for at::vec, in fewer instructions than its comparisons and blends take.
#pragma once

#include <opwright/vector_casts.h>

namespace opwright::math {

template <typename Real>
using Vector = at::vec::Vectorized<Real>;

template <typename Real>
C10_ALWAYS_INLINE auto lanes_of(Vector<Real> x) {
  return same_bits<Native<Real, Vector<Real>::size()>>(x);
}

template <typename Real>
C10_ALWAYS_INLINE Vector<Real> maximum(Vector<Real> first, Vector<Real> second) {
  const auto x = lanes_of(first), y = lanes_of(second), larger = x <= y ? y : x;
  return same_bits<Vector<Real>>(y == y ? larger : y);  // which costs nothing for a constant `y`
}

template <typename Real>
C10_ALWAYS_INLINE Vector<Real> minimum(Vector<Real> first, Vector<Real> second) {
  const auto x = lanes_of(first), y = lanes_of(second), smaller = x >= y ? y : x;
  return same_bits<Vector<Real>>(y == y ? smaller : y);
}

template <typename Real>
C10_ALWAYS_INLINE Vector<Real> clamp(Vector<Real> x, Vector<Real> low, Vector<Real> high) {
  return math::minimum(math::maximum(x, low), high);
}

C10_ALWAYS_INLINE bool any_lane(bool condition) { return condition; }

template <typename Real>
C10_ALWAYS_INLINE bool any_lane(Vector<Real> condition) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_movepi32_mask(same_bits<__m512i>(condition)) != 0;
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_movemask_ps(same_bits<__m256>(condition)) != 0;
#else
  const Vector<Real> none(0);
  return std::memcmp(&condition, &none, sizeof(none)) != 0;
#endif
}

#if defined(CPU_CAPABILITY_AVX512)
// A blend would first have to turn the condition into a mask.
template <typename Real>
C10_ALWAYS_INLINE Vector<Real> where(Vector<Real> condition, Vector<Real> x, Vector<Real> y) {
  constexpr int kFirstPicksSecondOrThird = 0xca;
  return same_bits<Vector<Real>>(
      _mm512_ternarylogic_epi32(same_bits<__m512i>(condition), same_bits<__m512i>(x),
                                same_bits<__m512i>(y), kFirstPicksSecondOrThird));
}
#endif

}  // namespace opwright::math
