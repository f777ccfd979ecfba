// Converts one at::vec vector from and to the adjacent elements of any real type.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <opwright/bits.h>

#include <array>
#include <cstring>

namespace opwright::math {

template <typename T, int kCount>
struct NativeOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};

// The compiler's own vector, which has the operators of any element type.
template <typename T, int kCount>
using Native = typename NativeOf<T, kCount>::type;

// Call it in each loop over vectors. g++ 12 may turn `flag ? a * b : c` in such a loop into an
// AVX-512 instruction whose mask is the flag itself, so that only the first lane is right. It
// leaves a loop with this statement alone.
C10_ALWAYS_INLINE void keep_branches() { asm volatile(""); }

template <typename V, typename T>
inline constexpr bool kIsHalfOf =
    std::is_same_v<typename V::value_type, float> &&
    (std::is_same_v<T, c10::Half> || std::is_same_v<T, c10::BFloat16>);

// The nearest bfloat16 is in the high half of each lane.
template <typename V>
C10_ALWAYS_INLINE auto bfloat16_bits(V x) {
  using Bits = Native<uint32_t, V::size()>;
#if defined(CPU_CAPABILITY_AVX512)
  const __m512i given = _mm512_castps_si512(x);
  const __mmask16 is_odd = _mm512_test_epi32_mask(given, _mm512_set1_epi32(0x10000));
  const __m512i half =
      _mm512_mask_blend_epi32(is_odd, _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
  return Bits(_mm512_mask_add_epi32(_mm512_set1_epi32(0x7fc00000),
                                    _mm512_cmp_ps_mask(x, x, _CMP_ORD_Q), given, half));
#else
  const auto values = same_bits<Native<float, V::size()>>(x);
  const Bits bits = same_bits<Bits>(x);
  return values == values ? bits + 0x7fff + (bits >> 16 & 1) : Bits{} + 0x7fc00000;
#endif
}

// Stores each lane of a vector of int32s as a narrower T, without its high bits.
template <typename T, typename Ints>
C10_ALWAYS_INLINE void store_low_bits(T* target, Ints values) {
  using Bits = std::conditional_t<sizeof(T) == 1, int8_t, int16_t>;
#if defined(CPU_CAPABILITY_AVX2)
  if constexpr (sizeof(T) == 1 && sizeof(Ints) == 32) {  // g++ would move them one by one
    const auto low = __m256i(values & 0xff);
    const __m128i words =
        _mm_packs_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    return _mm_storel_epi64(reinterpret_cast<__m128i*>(target), _mm_packus_epi16(words, words));
  }
#elif defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(T) == 1 && sizeof(Ints) == 64) {
    return _mm_storeu_si128(reinterpret_cast<__m128i*>(target),
                            _mm512_cvtepi32_epi8(__m512i(values)));
  }
#endif
  const auto narrow = __builtin_convertvector(values, Native<Bits, sizeof(Ints) / 4>);
  std::memcpy(static_cast<void*>(target), &narrow, sizeof(narrow));
}

template <typename Ints>
C10_ALWAYS_INLINE bool any_above(Ints values, int32_t limit) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_cmpgt_epi32_mask(__m512i(values), _mm512_set1_epi32(limit)) != 0;
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_movemask_epi8(__m256i(values > limit)) != 0;
#else
  const Ints is_above = values > limit, none = {};
  return std::memcmp(&is_above, &none, sizeof(Ints)) != 0;
#endif
}

// The two usual 8-bit floats. A `magnitude` is the code of a value without its sign bit.
template <typename V, typename T>
struct Float8 {
  static constexpr bool kIsE4 = std::is_same_v<T, c10::Float8_e4m3fn>;
  static constexpr bool kApplies = std::is_same_v<typename V::value_type, float> &&
                                   (kIsE4 || std::is_same_v<T, c10::Float8_e5m2>);
  static constexpr int kDigits = kIsE4 ? 3 : 2, kBias = kIsE4 ? 7 : 15;
  static constexpr int kLargest = kIsE4 ? 0x7e : 0x7b;
  static constexpr int kDropped = 23 - kDigits, kRebias = (127 - kBias) << 23;
  static constexpr float kSubnormalStep = 1.0f / (1 << (kBias - 1 + kDigits));
  using Ints = Native<int32_t, V::size()>;
  using Reals = Native<float, V::size()>;

  C10_ALWAYS_INLINE static V load(const T* source) {
    int32_t codes[V::size()];
    for (int lane = 0; lane < V::size(); ++lane) {
      codes[lane] = source[lane].x;
    }
    const Ints code = same_bits<Ints>(codes), magnitude = code & 0x7f;
    const Ints small = Ints(__builtin_convertvector(magnitude, Reals) * kSubnormalStep);
    const Ints finite = magnitude < (1 << kDigits) ? small : (magnitude << kDropped) + kRebias;
    return same_bits<V>((magnitude > kLargest ? finite | 0x7f800000 : finite) | code >> 7 << 31);
  }

  // False if a lane is NaN or too large, since what it then becomes depends on torch's version.
  C10_ALWAYS_INLINE static bool store(T* target, V x) {
    constexpr int32_t kLimit = (kLargest << kDropped) + kRebias, kLeastNormal = kRebias + (1 << 23);
    const Ints bits = same_bits<Ints>(x), size = bits & 0x7fffffff, own = bits & 0x7f800000;
    if (C10_UNLIKELY(any_above(size, kLimit))) {
      return false;
    }
    // The last bit of the shifter is worth one step, so the sum is rounded to steps. Its low byte
    // starts with the magnitudes below this power of two, and ends as the whole magnitude.
    const Ints power = own > kLeastNormal ? own : Ints{} + kLeastNormal;
    const Ints shifter =
        power + (power >> kDropped) + ((kDropped << 23) - (kLeastNormal >> kDropped));
    store_low_bits(target, Ints(Reals(size) + Reals(shifter)) | (bits >> 24 & 0x80));
    return true;
  }
};

// float8_e8m0fnu, which is the exponent of a float. Its least value is a denormal.
template <typename V>
struct Float8<V, c10::Float8_e8m0fnu> {
  static constexpr bool kApplies = std::is_same_v<typename V::value_type, float>;
  static constexpr int32_t kHalf = 1 << 22;
  using Ints = Native<int32_t, V::size()>;

  C10_ALWAYS_INLINE static V load(const c10::Float8_e8m0fnu* source) {
    int32_t codes[V::size()];
    for (int lane = 0; lane < V::size(); ++lane) {
      codes[lane] = source[lane].x;
    }
    const Ints code = same_bits<Ints>(codes);
    return same_bits<V>(code << 23 | (((code == 0) | (code == 255)) & kHalf));
  }

  C10_ALWAYS_INLINE static bool store(c10::Float8_e8m0fnu* target, V x) {
    const Ints given = same_bits<Ints>(x) & 0x7fffffff, most = Ints{} + 0x7f800000;
    const Ints size = given < most ? given : most;
    store_low_bits(target, size > kHalf ? (size + kHalf) >> 23 : Ints{});
    return true;
  }
};

template <typename V, typename T>
C10_ALWAYS_INLINE V load_as(const T* source) {
  using Real = typename V::value_type;
  V values;
  if constexpr (std::is_same_v<T, Real>) {
    values = V::loadu(source);
  } else if constexpr (kIsHalfOf<V, T>) {
    at::vec::load_to_float(source, values);
  } else if constexpr (Float8<V, T>::kApplies) {
    values = Float8<V, T>::load(source);
  } else {
    Real lanes[V::size()];
    for (int lane = 0; lane < V::size(); ++lane) {
      lanes[lane] = cast<Real>(source[lane]);
    }
    values = V::loadu(lanes);
  }
  return values;
}

// False if this processor has no instructions for it.
template <typename T, typename V>
C10_ALWAYS_INLINE bool store_halves(T* target, V x) {
#if defined(CPU_CAPABILITY_AVX512)
  __m256i halves;
  if constexpr (std::is_same_v<T, c10::Half>) {
    halves = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  } else {
    const Native<int16_t, 32> odd{1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    halves =
        _mm512_castsi512_si256(_mm512_permutexvar_epi16(__m512i(odd), __m512i(bfloat16_bits(x))));
  }
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(target), halves);
  return true;
#elif defined(CPU_CAPABILITY_AVX2)
  __m128i halves;
  if constexpr (std::is_same_v<T, c10::Half>) {
    halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  } else {
    const auto bits = same_bits<__m256i>(bfloat16_bits(x) >> 16);
    halves = _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
  }
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target), halves);
  return true;
#else
  return false;
#endif
}

template <typename T, typename V>
C10_ALWAYS_INLINE void store_as(T* target, V x) {
  using Real = typename V::value_type;
  if constexpr (std::is_same_v<T, Real>) {
    return x.store(target);
  } else if constexpr (kIsHalfOf<V, T>) {
    if (store_halves(target, x)) {
      return;
    }
  } else if constexpr (Float8<V, T>::kApplies) {
    if (Float8<V, T>::store(target, x)) {
      return;
    }
  }
  if constexpr (std::is_integral_v<T> && sizeof(T) <= 2 && !std::is_same_v<T, bool>) {
    // As in torch, a float becomes a short integer by way of a longer one.
    const auto values = same_bits<Native<Real, V::size()>>(x);
    store_low_bits(target, __builtin_convertvector(values, Native<int32_t, V::size()>));
  } else {
    Real lanes[V::size()];
    x.store(lanes);
    for (int lane = 0; lane < V::size(); ++lane) {
      target[lane] = cast<T>(lanes[lane]);
    }
  }
}

template <typename To, typename V>
C10_ALWAYS_INLINE V vector_round_to(V x) {
  if constexpr (std::is_same_v<To, double> || std::is_same_v<To, typename V::value_type>) {
    return x;
  } else if constexpr (kIsHalfOf<V, To> && std::is_same_v<To, c10::BFloat16>) {
    return same_bits<V>(bfloat16_bits(x) & 0xffff0000);
  } else {
    To rounded[V::size()];
    store_as(rounded, x);
    return load_as<V>(rounded);
  }
}

}  // namespace opwright::math
