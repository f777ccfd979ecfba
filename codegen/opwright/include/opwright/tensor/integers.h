// Vectors of integers, with as many lanes as a vector of floats has.
#pragma once

#include <opwright/tensor/lanes.h>

namespace opwright::tensor {

// Loads adjacent integers of at most 32 bits. g++ would move short ones one by one.
template <int kCount, typename T>
C10_ALWAYS_INLINE Native<int32_t, kCount> load_words(const T* source) {
  using Words = Native<int32_t, kCount>;
  Native<T, kCount> given;
  std::memcpy(&given, source, sizeof(given));
  constexpr bool kIsSigned = std::is_signed_v<T>;
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (kCount == 16 && sizeof(T) == 1) {
    return Words(kIsSigned ? _mm512_cvtepi8_epi32(__m128i(given))
                           : _mm512_cvtepu8_epi32(__m128i(given)));
  } else if constexpr (kCount == 16 && sizeof(T) == 2) {
    return Words(kIsSigned ? _mm512_cvtepi16_epi32(__m256i(given))
                           : _mm512_cvtepu16_epi32(__m256i(given)));
  }
#elif defined(CPU_CAPABILITY_AVX2)
  if constexpr (kCount == 8 && sizeof(T) == 1) {
    const __m128i bytes = _mm_cvtsi64_si128(same_bits<int64_t>(given));
    return Words(kIsSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
  } else if constexpr (kCount == 8 && sizeof(T) == 2) {
    return Words(kIsSigned ? _mm256_cvtepi16_epi32(__m128i(given))
                           : _mm256_cvtepu16_epi32(__m128i(given)));
  }
#endif
  return __builtin_convertvector(given, Words);
}

template <typename T>
inline constexpr bool kFitsWord = std::is_integral_v<T> && sizeof(T) + !std::is_signed_v<T> <= 4;

template <typename Real, typename Int>
struct Integers;

template <typename Real>
using Longs = Integers<Real, int64_t>;

// For values that are known to fit 32 bits. Beside doubles, a narrower lane would gain nothing.
template <typename Real>
using Ints = Integers<Real, std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>>;

template <typename Real, typename Int>
struct RealOf<Integers<Real, Int>> {
  using type = Real;
};

template <typename Real>
C10_ALWAYS_INLINE bool any_lane(Floats<Real> condition) {
  using Words = Native<int32_t, sizeof(condition) / 4>;
  return math::any_above(same_bits<Words>(condition) & 1, 0);
}

template <typename Real, typename Int>
struct Integers {
  using value_type = Int;
  static constexpr int kParts = sizeof(Int) / sizeof(Real), kPartLanes = kLanes<Real> / kParts;
  using Part = Native<Int, kPartLanes>;
  using Unsigned = Native<std::make_unsigned_t<Int>, kPartLanes>;

  Part parts[kParts];

  Integers() = default;
  C10_ALWAYS_INLINE explicit Integers(int64_t value) {
    for (Part& part : parts) {
      part = Part{} + static_cast<Int>(value);
    }
  }

  // Widens, or keeps the low bits.
  template <typename Other>
  C10_ALWAYS_INLINE explicit Integers(const Integers<Real, Other>& x) {
    using Words = Native<int32_t, kLanes<Real>>;
    if constexpr (kParts == 1) {
      parts[0] = shuffled<EverySecond<0>>(Words(x.parts[0]), Words(x.parts[1]));
    } else {
      parts[0] = Part(shuffled<Interleaved<0>>(x.parts[0], x.parts[0] >> 31));
      parts[1] = Part(shuffled<Interleaved<1>>(x.parts[0], x.parts[0] >> 31));
    }
  }

  // `first`, `first + 1` and so on.
  C10_ALWAYS_INLINE static Integers from(int64_t first) {
    static constexpr Int kSteps[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return Integers(first) + load(kSteps);
  }

  C10_ALWAYS_INLINE static Integers truncated(Floats<Real> x) {
    if constexpr (kParts == 2) {
      if (C10_LIKELY(!any_lane(math::logical_not(x.abs() < Floats<Real>(0x1p31f))))) {
        const auto words = __builtin_convertvector(math::lanes_of(x), typename Ints<Real>::Part);
        return Integers(same_bits<Ints<Real>>(words));
      }
    }
    Real lanes[kLanes<Real>];
    x.store(lanes);
    return load(lanes);
  }

  template <typename T>
  C10_ALWAYS_INLINE static Integers load(const T* source) {
    if constexpr (kFitsWord<T> && sizeof(Real) == 4) {
      return Integers(same_bits<Ints<Real>>(load_words<kLanes<Real>>(source)));
    } else {
      Int lanes[kLanes<Real>];
      for (int lane = 0; lane < kLanes<Real>; ++lane) {
        lanes[lane] = static_cast<Int>(source[lane]);
      }
      return same_bits<Integers>(lanes);
    }
  }

  template <typename T>
  C10_ALWAYS_INLINE void store(T* target) const {
    if constexpr (kFitsWord<T> && kParts == 2) {
      Ints<Real>(*this).store(target);
    } else if constexpr (kFitsWord<T> && sizeof(T) < 4 && sizeof(Int) == 4) {
      math::store_low_bits(target, parts[0]);
    } else {
      Int lanes[kLanes<Real>];
      std::memcpy(lanes, parts, sizeof(lanes));
      for (int lane = 0; lane < kLanes<Real>; ++lane) {
        target[lane] = static_cast<T>(lanes[lane]);
      }
    }
  }

  C10_ALWAYS_INLINE int64_t operator[](int lane) const {
    return parts[lane / kPartLanes][lane % kPartLanes];
  }

  template <typename Function>
  C10_ALWAYS_INLINE static Integers by_part(const Integers& x, const Integers& y,
                                            const Function& function) {
    Integers result;
    for (int part = 0; part < kParts; ++part) {
      result.parts[part] = function(x.parts[part], y.parts[part]);
    }
    return result;
  }

  template <typename Function>
  C10_ALWAYS_INLINE static Integers by_lane(const Integers& x, const Integers& y,
                                            const Function& function) {
    Int left[kLanes<Real>], right[kLanes<Real>];
    x.store(left);
    y.store(right);
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      left[lane] = function(left[lane], right[lane]);
    }
    return load(left);
  }

  // These lanes, which have all bits set or none, as a condition.
  C10_ALWAYS_INLINE Floats<Real> as_condition() const {
    return same_bits<Floats<Real>>(Ints<Real>(*this));
  }

  // What math.h asks of a vector.
  C10_ALWAYS_INLINE static Integers blendv(const Integers& x, const Integers& y,
                                           Floats<Real> takes_y) {
    return x ^ ((x ^ y) & Integers(same_bits<Ints<Real>>(takes_y)));
  }
  C10_ALWAYS_INLINE Integers neg() const { return Integers(0) - *this; }
  C10_ALWAYS_INLINE Integers abs() const { return blendv(*this, neg(), *this < Integers(0)); }
  C10_ALWAYS_INLINE Integers operator~() const { return *this ^ Integers(-1); }
  Integers pow(const Integers& exponent) const { return by_lane(*this, exponent, math::pow<Int>); }

#define OPWRIGHT_BY_PART(symbol, Result, finish)                                          \
  friend C10_ALWAYS_INLINE Result operator symbol(const Integers& x, const Integers& y) { \
    return by_part(x, y, [](Part a, Part b) { return Part(a symbol b); }) finish;         \
  }
  OPWRIGHT_BY_PART(+, Integers, )
  OPWRIGHT_BY_PART(-, Integers, )
  OPWRIGHT_BY_PART(*, Integers, )
  OPWRIGHT_BY_PART(&, Integers, )
  OPWRIGHT_BY_PART(|, Integers, )
  OPWRIGHT_BY_PART(^, Integers, )
  OPWRIGHT_BY_PART(==, Floats<Real>, .as_condition())
  OPWRIGHT_BY_PART(!=, Floats<Real>, .as_condition())
  OPWRIGHT_BY_PART(<, Floats<Real>, .as_condition())
  OPWRIGHT_BY_PART(<=, Floats<Real>, .as_condition())
  OPWRIGHT_BY_PART(>, Floats<Real>, .as_condition())
  OPWRIGHT_BY_PART(>=, Floats<Real>, .as_condition())
#undef OPWRIGHT_BY_PART
};

template <typename Real>
C10_ALWAYS_INLINE bool are_zero(const Longs<Real>& x) {
  const auto is_set = (x.parts[0] | x.parts[Longs<Real>::kParts - 1]) != 0;
  return !any_lane(same_bits<Floats<Real>>(is_set));
}

// Each lane takes the one that its number names.
template <typename Real>
C10_ALWAYS_INLINE Floats<Real> permuted(Floats<Real> x, const Ints<Real>& numbers) {
  const auto given = same_bits<Native<Real, kLanes<Real>>>(x);
#ifdef __clang__
  auto result = given;
  for (int lane = 0; lane < kLanes<Real>; ++lane) {
    result[lane] = given[numbers[lane]];
  }
  return same_bits<Floats<Real>>(result);
#else
  return same_bits<Floats<Real>>(__builtin_shuffle(given, numbers.parts[0]));
#endif
}

template <typename Real, typename Int>
C10_ALWAYS_INLINE Floats<Real> to_floats(const Integers<Real, Int>& x) {
  if constexpr (sizeof(Real) == 4) {  // AVX2 converts no wider integers
    if (const Ints<Real> low(x); sizeof(Int) == 4 || !any_lane(Integers<Real, Int>(low) != x)) {
      using Reals = Native<Real, kLanes<Real>>;
      return same_bits<Floats<Real>>(__builtin_convertvector(low.parts[0], Reals));
    }
  }
  Real lanes[kLanes<Real>];
  x.store(lanes);
  return Floats<Real>::loadu(lanes);
}

}  // namespace opwright::tensor

namespace opwright::math {

template <typename Real, typename Int, typename V = tensor::Integers<Real, Int>>
C10_ALWAYS_INLINE V minimum(tensor::Integers<Real, Int> x, tensor::Integers<Real, Int> y) {
  return V::by_part(x, y, [](auto a, auto b) { return a < b ? a : b; });
}

template <typename Real, typename Int, typename V = tensor::Integers<Real, Int>>
C10_ALWAYS_INLINE V maximum(tensor::Integers<Real, Int> x, tensor::Integers<Real, Int> y) {
  return V::by_part(x, y, [](auto a, auto b) { return a > b ? a : b; });
}

template <typename Real, typename Int, typename V = tensor::Integers<Real, Int>>
C10_ALWAYS_INLINE V shift_left(tensor::Integers<Real, Int> x, tensor::Integers<Real, Int> count) {
  using Part = typename V::Part;
  constexpr int kTop = 8 * sizeof(Int) - 1;
  return V::by_part(x, count, [](Part a, Part b) {
    return typename V::Unsigned(b) <= kTop ? a << (b & kTop) : Part{};
  });
}

template <typename Real, typename Int, typename V = tensor::Integers<Real, Int>>
C10_ALWAYS_INLINE V shift_right(tensor::Integers<Real, Int> x, tensor::Integers<Real, Int> count) {
  using Part = typename V::Part;
  constexpr int kTop = 8 * sizeof(Int) - 1;
  return V::by_part(x, count, [](Part a, Part b) {
    return a >> (typename V::Unsigned(b) <= kTop ? b : Part{} + kTop);
  });
}

template <typename Real>
C10_ALWAYS_INLINE auto shift_right(tensor::Integers<Real, int32_t> x, tensor::Longs<Real> count) {
  const tensor::Longs<Real> top(31), zero(0);
  return shift_right(x, decltype(x)(where((count < zero) | (count > top), top, count)));
}

}  // namespace opwright::math
