// `bitcast` in a formula, and the 4-bit float, for scalars on any device. tensor/bits.h and
// tensor/cuda/bits.cuh have the versions for vectors.
#pragma once

#include <opwright/math.h>

#include <cstring>

namespace opwright::math {

template <typename To, typename From>
OPWRIGHT_INLINE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// The integer that holds the bits of a T.
template <typename T>
using BitsOf =
    std::conditional_t<(sizeof(T) > 2), std::conditional_t<sizeof(T) == 4, int32_t, int64_t>,
                       std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;

// float4_e2m1fn: a sign, and a code for 0, 0.5, 1, 1.5, 2, 3, 4 or 6. `Reals` and `Ints` are both
// scalars, or both the compiler's vectors, whose lanes have the type and the width of Real.
struct Float4 {
  template <typename Real>
  struct Format {
    using Int = BitsOf<Real>;
    static constexpr int kDigits = std::numeric_limits<Real>::digits - 1;
    static constexpr int kToSign = 8 * sizeof(Real) - 4;
    static constexpr Int kSize = std::numeric_limits<Int>::max(), kOctave = Int{1} << kDigits;
    static constexpr Int kInfinite = kSize & -kOctave, kOne = kInfinite / 2 & -kOctave;
  };

  // The code of the nearest one. NaN has none, and gets that of 6, as it does on NVIDIA's GPUs.
  template <typename Real, typename Ints, typename Reals>
  OPWRIGHT_INLINE static Ints code(Reals x) {
    using F = Format<Real>;
    const Ints six = Ints{} + (F::kOne + 5 * (F::kOctave / 2)), one = Ints{} + F::kOne;
    const Ints bits = same_bits<Ints>(x), given = bits & F::kSize, size = given < six ? given : six;
    const Ints power = (size > one ? size : one) & F::kInfinite;
    // The last bit of the shifter is worth one step, so the sum is rounded to steps. Its low bits
    // start with the steps that this power of two skips, and end as the code.
    const Ints shifter = power + (power >> (F::kDigits - 1)) +
                         ((F::kDigits - 1) * F::kOctave - (F::kOne >> (F::kDigits - 1)));
    const Ints sum = same_bits<Ints>(same_bits<Reals>(size) + same_bits<Reals>(shifter));
    return (sum & 7) | (given > F::kInfinite ? Ints{} : bits >> F::kToSign & 8);
  }

  // The value of the low four bits.
  template <typename Real, typename Reals, typename Ints>
  OPWRIGHT_INLINE static Reals value(Ints code) {
    using F = Format<Real>;
    const Ints size = code & 7, half = Ints{} + (F::kOne - F::kOctave);
    const Ints bits = size < 2 ? -size & half : (size << (F::kDigits - 1)) + half;
    return same_bits<Reals>(bits | (-(code & 8) << F::kToSign & ~F::kSize));
  }

  // NaN stays NaN.
  template <typename Real, typename Ints, typename Reals>
  OPWRIGHT_INLINE static Reals nearest(Reals x) {
    using F = Format<Real>;
    const Ints bits = same_bits<Ints>(x), one = Ints{} + F::kOne;
    const Reals given = same_bits<Reals>(Ints(bits & F::kSize)), six = Reals{} + Real(6);
    const Ints size = same_bits<Ints>(Reals(given > six ? six : given));
    const Ints power = (given > Real(1) ? size : one) & F::kInfinite;
    const Reals shifter = same_bits<Reals>(Ints(power + (F::kDigits - 1) * F::kOctave));
    const Reals rounded = (same_bits<Reals>(size) + shifter) - shifter;
    return same_bits<Reals>(Ints(same_bits<Ints>(rounded) | (bits & ~F::kSize)));
  }
};

template <typename T>
OPWRIGHT_INLINE T round_to_float4(T x) {
  if constexpr (kIsVector<T>) {
    using Real = typename T::value_type;
    typedef Real Reals __attribute__((vector_size(sizeof(T))));
    typedef BitsOf<Real> Ints __attribute__((vector_size(sizeof(T))));
    return same_bits<T>(Float4::nearest<Real, Ints>(same_bits<Reals>(x)));
  } else {
    return Float4::nearest<T, BitsOf<T>>(x);
  }
}

// The bits that `x` has in a tensor of From.
template <typename From, typename Real>
OPWRIGHT_INLINE int64_t bits_of(Real x) {
  if constexpr (std::is_same_v<From, Float4>) {
    return Float4::code<Real, BitsOf<Real>>(x);
  } else if constexpr (std::is_same_v<From, c10::BFloat16>) {  // its own rounding has one NaN
    return same_bits<uint32_t>(static_cast<float>(x)) >> 16;
  } else {
    return same_bits<BitsOf<From>>(cast<From>(x));
  }
}

// The value of the To that has the low bits of `bits`.
template <typename To, typename Real>
OPWRIGHT_INLINE Real from_bits(int64_t bits) {
  if constexpr (std::is_same_v<To, Float4>) {
    return Float4::value<Real, Real>(static_cast<BitsOf<Real>>(bits));
  } else {
    return cast<Real>(same_bits<To>(static_cast<BitsOf<To>>(bits)));
  }
}

}  // namespace opwright::math
