// Converts adjacent elements on a GPU, two at a time where it has an instruction for that.
#pragma once

#include <opwright/casts.h>
#include <opwright/cuda_access.cuh>
#include <opwright/cuda_launch.cuh>

// For older GPUs, these headers convert more slowly than torch's do.
#if defined(__CUDACC__) && (!defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890)
#define OPWRIGHT_HAS_FLOAT8
#include <cuda_fp8.h>
#endif
#if defined(__CUDACC__) && (!defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800)
#define OPWRIGHT_HAS_HALF_PAIRS
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace opwright::cuda {

template <typename To, typename From>
struct Conversion {
  OPWRIGHT_INLINE static To one(From value) {
    // As in torch, a float becomes a short integer by way of a longer one.
    constexpr bool kIsShort =
        std::is_integral_v<To> && sizeof(To) <= 2 && !std::is_same_v<To, bool> && !kIsComplex<From>;
    return cast<To>(cast<std::conditional_t<kIsShort, int64_t, From>>(value));
  }
};

template <typename To, typename From>
struct PairConversion {
  OPWRIGHT_INLINE static Aligned<To, 2> of(From a, From b) {
    return {{Conversion<To, From>::one(a), Conversion<To, From>::one(b)}};
  }
};

#ifdef OPWRIGHT_HAS_HALF_PAIRS
template <>
struct PairConversion<c10::BFloat16, float> {
  OPWRIGHT_INLINE static auto of(float a, float b) {
    return math::same_bits<Aligned<c10::BFloat16, 2>>(__floats2bfloat162_rn(a, b));
  }
};

template <>
struct PairConversion<c10::Half, float> {
  OPWRIGHT_INLINE static auto of(float a, float b) {
    return math::same_bits<Aligned<c10::Half, 2>>(__floats2half2_rn(a, b));
  }
};
#endif

template <>
struct PairConversion<float, c10::BFloat16> {
  OPWRIGHT_INLINE static Aligned<float, 2> of_bits(uint32_t both) {
    return {{math::same_bits<float>(both << 16), math::same_bits<float>(both & 0xffff0000)}};
  }

  OPWRIGHT_INLINE static Aligned<float, 2> of(c10::BFloat16 a, c10::BFloat16 b) {
    return of_bits(a.x | uint32_t{b.x} << 16);
  }
};

#ifdef OPWRIGHT_HAS_FLOAT8
template <typename T>
struct Float8Pair {
  static constexpr bool kIsE4 = std::is_same_v<T, c10::Float8_e4m3fn>;
  static constexpr __nv_fp8_interpretation_t kFormat = kIsE4 ? __NV_E4M3 : __NV_E5M2;

  // The instruction saturates. Where torch does not, it gives the code after the largest.
  OPWRIGHT_INLINE static Aligned<T, 2> of(float a, float b) {
    const int step = T(1e30f).x - (kIsE4 ? 0x7e : 0x7b);
    const auto overflows = [](float x) { return kIsE4 ? fabsf(x) > 464 : fabsf(x) >= 61440; };
    const uint16_t bits = __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, kFormat);
    return math::same_bits<Aligned<T, 2>>(
        static_cast<uint16_t>(bits + step * (overflows(a) + 256 * overflows(b))));
  }

  OPWRIGHT_INLINE static Aligned<float, 2> of(T a, T b) {
    const __half2 halves(__nv_cvt_fp8x2_to_halfraw2(a.x | b.x << 8, kFormat));
    return math::same_bits<Aligned<float, 2>>(__half22float2(halves));
  }
};

template <>
struct PairConversion<c10::Float8_e4m3fn, float> : Float8Pair<c10::Float8_e4m3fn> {};
template <>
struct PairConversion<float, c10::Float8_e4m3fn> : Float8Pair<c10::Float8_e4m3fn> {};
template <>
struct PairConversion<c10::Float8_e5m2, float> : Float8Pair<c10::Float8_e5m2> {};
template <>
struct PairConversion<float, c10::Float8_e5m2> : Float8Pair<c10::Float8_e5m2> {};
#endif

template <typename To, typename From>
OPWRIGHT_INLINE To converted(From value) {
  return PairConversion<To, From>::of(value, value).items[0];
}

template <typename To, typename From, int kCount>
OPWRIGHT_INLINE Aligned<To, kCount> converted(const From (&values)[kCount]) {
  Aligned<To, 2> pairs[(kCount + 1) / 2];
  OPWRIGHT_UNROLL
  for (int at = 0; at < kCount; at += 2) {
    pairs[at / 2] = PairConversion<To, From>::of(values[at], values[at + (at + 1 < kCount)]);
  }
  Aligned<To, kCount> all;
  memcpy(static_cast<void*>(&all), pairs, sizeof(all));
  return all;
}

// The bits of so many elements. A compiler that knows their type takes them apart too early.
template <typename T, int kCount, int kBytes = sizeof(T) * kCount>
using Bits = std::conditional_t<kBytes % 4 == 0, Aligned<uint32_t, (kBytes + 3) / 4>,
                                Aligned<uint8_t, kBytes>>;

template <typename To, typename From, int kCount>
OPWRIGHT_INLINE Aligned<To, kCount> unpacked(const Bits<From, kCount>& bits) {
  if constexpr (std::is_same_v<To, float> && std::is_same_v<From, c10::BFloat16> &&
                kCount % 2 == 0) {
    Aligned<float, 2> pairs[kCount / 2];
    OPWRIGHT_UNROLL
    for (int at = 0; at < kCount / 2; ++at) {
      pairs[at] = PairConversion<To, From>::of_bits(bits.items[at]);
    }
    return math::same_bits<Aligned<To, kCount>>(pairs);
  } else {
    return converted<To>(math::same_bits<Aligned<From, kCount>>(bits).items);
  }
}

// `values`, rounded as a tensor of T would hold them.
template <typename T, typename Real, int kCount>
OPWRIGHT_INLINE Aligned<Real, kCount> all_rounded(const Real (&values)[kCount]) {
  return unpacked<Real, T, kCount>(math::same_bits<Bits<T, kCount>>(converted<T>(values)));
}

// Calls `visitor` with a zero of the type that `dtype` names, which is one of these.
template <typename T, typename... Others, typename Visitor>
OPWRIGHT_INLINE auto visit_among([[maybe_unused]] c10::ScalarType dtype, const Visitor& visitor) {
  if constexpr (sizeof...(Others) == 0) {
    return visitor(T{});
  } else if constexpr ((std::is_same_v<T, Others> || ...)) {
    return visit_among<Others...>(dtype, visitor);
  } else {
    return dtype == kDType<T> ? visitor(T{}) : visit_among<Others...>(dtype, visitor);
  }
}

template <typename... T>
inline constexpr uint64_t kDTypeBits = ((uint64_t{1} << static_cast<int>(kDType<T>)) | ...);

}  // namespace opwright::cuda

namespace opwright::math {

#define OPWRIGHT_ROUND_TO(T)                              \
  template <>                                             \
  OPWRIGHT_INLINE float round_to<T, float>(float x) {     \
    return cuda::converted<float>(cuda::converted<T>(x)); \
  }
OPWRIGHT_ROUND_TO(c10::BFloat16)
OPWRIGHT_ROUND_TO(c10::Float8_e4m3fn)
OPWRIGHT_ROUND_TO(c10::Float8_e5m2)
#undef OPWRIGHT_ROUND_TO

}  // namespace opwright::math
