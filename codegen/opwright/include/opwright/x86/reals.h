// One register of floats with AVX2 or AVX-512, and the steps that the functions here share.
//
// Those functions rely on a fused multiply-add, and their polynomials are minimax fits. Each lane's
// result depends on that lane alone. An error bound holds for denormals too.
#pragma once

#include <opwright/vector_casts.h>

#include <limits>

#if defined(CPU_CAPABILITY_AVX512)
#define OPWRIGHT_X86(name) _mm512_##name
#else
#define OPWRIGHT_X86(name) _mm256_##name
#endif

// The compiler inlines such a function until a formula grows large, and from then on calls it.
#define OPWRIGHT_SHORT __attribute__((const)) static inline
// For a function so long that a call costs little beside it. It is compiled once for a library.
#define OPWRIGHT_CALLED __attribute__((noinline, const, unused)) static

namespace opwright::math::x86 {

inline constexpr int kLanes = at::vec::Vectorized<float>::size();
using Reals = Native<float, kLanes>;
// A comparison gives these too, with all bits of a lane set or none.
using Ints = Native<int32_t, kLanes>;

inline constexpr float kEndless = std::numeric_limits<float>::infinity();
inline constexpr float kLargest = std::numeric_limits<float>::max();
inline constexpr float kLn2 = 0.693147182f, kLog2E = 1.44269502f;
inline constexpr int32_t kSignBit = std::numeric_limits<int32_t>::min();
// Adding it rounds to an integer, and leaves that integer in the low bits.
inline constexpr float kRounder = 0x1.8p23f;

C10_ALWAYS_INLINE Reals spread(Reals x) { return x; }
C10_ALWAYS_INLINE Reals spread(float x) { return OPWRIGHT_X86(set1_ps)(x); }

template <typename Y, typename Z>
C10_ALWAYS_INLINE Reals fma(Reals x, Y y, Z z) {
  return OPWRIGHT_X86(fmadd_ps)(x, spread(y), spread(z));
}

// The highest term comes first.
template <typename... Terms>
C10_ALWAYS_INLINE Reals polynomial(Reals x, float highest, Terms... terms) {
  Reals total = spread(highest);
  ((total = fma(total, x, terms)), ...);
  return total;
}

// These two keep a NaN in `x`.
C10_ALWAYS_INLINE Reals at_most(Reals x, float limit) {
  return OPWRIGHT_X86(min_ps)(spread(limit), x);
}
C10_ALWAYS_INLINE Reals at_least(Reals x, float limit) {
  return OPWRIGHT_X86(max_ps)(spread(limit), x);
}

C10_ALWAYS_INLINE Reals abs(Reals x) { return Reals(Ints(x) & ~kSignBit); }
C10_ALWAYS_INLINE Reals sqrt(Reals x) { return OPWRIGHT_X86(sqrt_ps)(x); }
C10_ALWAYS_INLINE Reals to_reals(Ints x) { return __builtin_convertvector(x, Reals); }

C10_ALWAYS_INLINE Reals trunc(Reals x) {
  return same_bits<Reals>(same_bits<at::vec::Vectorized<float>>(x).trunc());
}

// `x`, negated in the lanes where `signs` has its sign bit set.
template <typename Signs>
C10_ALWAYS_INLINE Reals negated_by(Reals x, Signs signs) {
  return Reals(Ints(x) ^ (Ints(signs) & kSignBit));
}

C10_ALWAYS_INLINE Reals nan_where(Ints condition, Reals x) { return Reals(Ints(x) | condition); }

// The float whose exponent field is the low byte of `biased`, and which has no fraction.
template <typename Bits>
C10_ALWAYS_INLINE Reals power_of_two(Bits biased) {
  return Reals(Ints(biased) << 23);
}

C10_ALWAYS_INLINE bool any(Ints condition) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_movepi32_mask(__m512i(condition)) != 0;
#else
  return _mm256_movemask_ps(__m256(condition)) != 0;
#endif
}

}  // namespace opwright::math::x86
