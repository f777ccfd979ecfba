// How the elements of any dtype become the lanes of a vector, and back.
#pragma once

#include <opwright/tensor/abi.h>
#include <opwright/tensor/bits.h>

#define OPWRIGHT_STEP __attribute__((always_inline))

namespace opwright::tensor {

// Reads from 1 to 8 bytes, in pieces that may overlap. The other bytes of the word are zeros.
C10_ALWAYS_INLINE uint64_t load_bytes(const char* source, int64_t count) {
  const auto piece = [source](auto bits, int64_t at) OPWRIGHT_STEP {
    std::memcpy(&bits, source + at, sizeof(bits));
    return uint64_t{bits} << 8 * at;
  };
  return count >= 4   ? piece(uint32_t{}, 0) | piece(uint32_t{}, count - 4)
         : count >= 2 ? piece(uint16_t{}, 0) | piece(uint16_t{}, count - 2)
                      : piece(uint8_t{}, 0);
}

// Copies the first `count` of `kCount` elements, and touches no memory beyond them. A load gets
// zeros for the others.
template <int kCount, bool kIsLoad, typename T>
C10_ALWAYS_INLINE void copy_some(T* target, const T* source, int64_t count) {
  constexpr int kBytes = kCount * sizeof(T);
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (kBytes == 64 || kBytes == 32) {
    const uint64_t mask = ~uint64_t{0} >> (64 - count * sizeof(T));
    if constexpr (kBytes == 64 && kIsLoad) {
      return _mm512_storeu_si512(target, _mm512_maskz_loadu_epi8(mask, source));
    } else if constexpr (kBytes == 64) {
      return _mm512_mask_storeu_epi8(target, mask, _mm512_loadu_si512(source));
    } else if constexpr (kIsLoad) {
      return _mm256_storeu_epi8(target, _mm256_maskz_loadu_epi8(mask, source));
    } else {
      return _mm256_mask_storeu_epi8(target, mask, _mm256_loadu_epi8(source));
    }
  }
#elif defined(CPU_CAPABILITY_AVX2)
  if constexpr (kBytes % 32 == 0 && sizeof(T) >= 4 && kIsLoad) {
    for (int word = 0; word < kBytes / 4; word += 8) {
      const __m256i mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(count * sizeof(T) / 4 - word),
                                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
      _mm256_storeu_ps(reinterpret_cast<float*>(target) + word,
                       _mm256_maskload_ps(reinterpret_cast<const float*>(source) + word, mask));
    }
    return;
  }
#endif
  // These stay in registers. A load of what was just stored in parts would stall.
  if constexpr (kIsLoad && (kBytes == 8 || kBytes == 16) &&
                __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) {
    const auto first = reinterpret_cast<const char*>(source);
    const int64_t bytes = count * sizeof(T);
    const Native<uint64_t, 2> words{load_bytes(first, std::min<int64_t>(bytes, 8)),
                                    kBytes > 8 && bytes > 8 ? load_bytes(first + 8, bytes - 8) : 0};
    std::memcpy(static_cast<void*>(target), &words, kBytes);
    return;
  }
  if (count == kCount) {
    std::memcpy(static_cast<void*>(target), source, kBytes);
    return;
  }
  if constexpr (kIsLoad) {
    std::memset(static_cast<void*>(target), 0, kBytes);
  }
#pragma GCC unroll 4
  for (int part = kCount / 2; part > 0; part /= 2) {
    if (const int64_t done = count & -(2 * part); count & part) {
      std::memcpy(static_cast<void*>(target + done), source + done, part * sizeof(T));
    }
  }
}

template <typename Real, typename T>
struct Elements {
  static constexpr bool kIsBool = std::is_same_v<T, bool>;
  static constexpr bool kIsInteger = std::is_integral_v<T> && !kIsBool;
  using Value =
      std::conditional_t<kIsInteger, std::conditional_t<kFitsWord<T>, Ints<Real>, Longs<Real>>,
                         Floats<Real>>;
  using Lane = typename Value::value_type;

  template <typename From>
  C10_ALWAYS_INLINE static Value load(const From* source) {
    if constexpr (kIsInteger) {
      return Value::load(source);
    } else if constexpr (std::is_same_v<From, bool>) {
      const Ints<Real> bytes = Ints<Real>::load(reinterpret_cast<const uint8_t*>(source));
      return bytes != Ints<Real>(0);
    } else {
      const Value value = math::load_as<Value>(source);
      return kIsBool ? value != Value(0) : value;
    }
  }

  template <typename To>
  C10_ALWAYS_INLINE static void store(To* target, const Floats<Real>& value) {
    math::store_as(target, kIsBool ? value & Floats<Real>(1) : value);
  }

  template <typename To, typename Int>
  C10_ALWAYS_INLINE static void store(To* target, const Integers<Real, Int>& value) {
    value.store(target);
  }

  template <typename From>
  C10_ALWAYS_INLINE static Value load_some(const From* source, int64_t count) {
    From elements[kLanes<Real>];
    copy_some<kLanes<Real>, true>(elements, source, count);
    return load(elements);
  }

  template <typename To, typename V>
  C10_ALWAYS_INLINE static void store_some(To* target, int64_t count, const V& value) {
    To elements[kLanes<Real>];
    store(elements, value);
    copy_some<kLanes<Real>, false>(target, elements, count);
  }

  // Each lane comes from `place(lane)`. The vector is built in a register, and converted once.
  template <typename From, typename Place, int... kLane>
  C10_ALWAYS_INLINE static Value load_each(const Place& place,
                                           std::integer_sequence<int, kLane...>) {
    using Bits = std::conditional_t<
        sizeof(From) == 1, int8_t,
        std::conditional_t<sizeof(From) == 2, int16_t,
                           std::conditional_t<sizeof(From) == 4, float, double>>>;
    const Native<Bits, kLanes<Real>> bits{
        same_bits<Bits>(*reinterpret_cast<const From*>(place(kLane)))...};
    return load(same_bits<std::array<From, kLanes<Real>>>(bits).data());
  }

  template <typename From = T, typename Place>
  C10_ALWAYS_INLINE static Value load_each(const Place& place) {
    return load_each<From>(place, std::make_integer_sequence<int, kLanes<Real>>());
  }

  template <typename From = T>
  C10_ALWAYS_INLINE static Value load_spaced(const char* first, int64_t stride) {
    return load_each<From>([=](int lane) OPWRIGHT_STEP { return first + lane * stride; });
  }

  template <typename V>
  C10_ALWAYS_INLINE static void store_spaced(char* first, int64_t stride, const V& value) {
    T elements[kLanes<Real>];
    store(elements, value);
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      *reinterpret_cast<T*>(first + lane * stride) = elements[lane];
    }
  }

  C10_ALWAYS_INLINE static Lane one(const Axis& axis, char* place) {
    if (C10_LIKELY(!axis.convert)) {
      return cast<Lane>(*reinterpret_cast<const T*>(place));
    }
    Lane value;
    read(&value, axis, place, 1);
    return value;
  }

  // These two serve any stride and any dtype.
  __attribute__((noinline)) static void read(Lane* lanes, const Axis& axis, char* first,
                                             int64_t count) {
    if (axis.convert) {
      return axis.convert({lanes, sizeof(Lane), kDType<Lane>}, {first, axis.stride, axis.dtype},
                          count);
    }
    for (int64_t lane = 0; lane < count; ++lane) {
      lanes[lane] = cast<Lane>(*reinterpret_cast<const T*>(first + lane * axis.stride));
    }
  }

  __attribute__((noinline)) static void write(Lane* lanes, const Axis& axis, char* first,
                                              int64_t count) {
    if (axis.convert) {
      return axis.convert({first, axis.stride, axis.dtype}, {lanes, sizeof(Lane), kDType<Lane>},
                          count);
    }
    for (int64_t lane = 0; lane < count; ++lane) {
      *reinterpret_cast<T*>(first + lane * axis.stride) = cast<T>(lanes[lane]);
    }
  }
};

}  // namespace opwright::tensor
