// The functions of bits.h for the vectors of a tensor formula on the CPU.
#pragma once

#include <opwright/tensor/integers.h>

namespace opwright::math {

template <typename From, typename Real>
C10_ALWAYS_INLINE tensor::Ints<Real> bits_of(tensor::Floats<Real> x) {
  using Ints = tensor::Ints<Real>;
  using Part = typename Ints::Part;
  if constexpr (std::is_same_v<From, Real>) {
    return same_bits<Ints>(x);
  } else if constexpr (std::is_same_v<From, Float4>) {
    using Reals = Native<Real, tensor::kLanes<Real>>;
    return same_bits<Ints>(Float4::code<Real, Part>(same_bits<Reals>(x)));
  } else if constexpr (std::is_same_v<From, c10::BFloat16> && sizeof(Real) == 4) {
    return same_bits<Ints>(same_bits<typename Ints::Unsigned>(x) >> 16);
  } else {
    std::array<From, tensor::kLanes<Real>> elements;
    store_as(elements.data(), x);
    return Ints::load(same_bits<std::array<BitsOf<From>, tensor::kLanes<Real>>>(elements).data());
  }
}

template <typename To, typename Real, typename Int>
C10_ALWAYS_INLINE tensor::Floats<Real> from_bits(const tensor::Integers<Real, Int>& given) {
  using Floats = tensor::Floats<Real>;
  const tensor::Ints<Real> bits(given);
  if constexpr (std::is_same_v<To, Real>) {
    return same_bits<Floats>(bits);
  } else if constexpr (std::is_same_v<To, Float4>) {
#if defined(CPU_CAPABILITY_AVX512)
    if constexpr (sizeof(Real) == 4) {
      const __m512 values =
          _mm512_setr_ps(0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0f, -0.5, -1, -1.5, -2, -3, -4, -6);
      return _mm512_permutexvar_ps(__m512i(bits.parts[0]), values);
    }
#elif defined(CPU_CAPABILITY_AVX2)
    if constexpr (sizeof(Real) == 4) {
      const __m256 sizes = _mm256_setr_ps(0, 0.5, 1, 1.5, 2, 3, 4, 6);
      return _mm256_or_ps(_mm256_permutevar8x32_ps(sizes, __m256i(bits.parts[0])),
                          __m256(bits.parts[0] >> 3 << 31));
    }
#endif
    return same_bits<Floats>(Float4::value<Real, Native<Real, Floats::size()>>(bits.parts[0]));
  } else {
    std::array<BitsOf<To>, Floats::size()> elements;
    bits.store(elements.data());
    return load_as<Floats>(same_bits<std::array<To, Floats::size()>>(elements).data());
  }
}

}  // namespace opwright::math
