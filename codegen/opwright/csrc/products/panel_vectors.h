// The vectors of floats in which panels.cpp multiplies, for each instruction set. They come by
// reference, since their callers serve both sets. A `count` may be more than the lanes.
#pragma once

#include <c10/core/ScalarType.h>
#include <immintrin.h>

#include <algorithm>
#include <cstring>

#define OPWRIGHT_AVX2 __attribute__((target("avx2,fma,f16c")))
#define OPWRIGHT_AVX512 __attribute__((target("avx512bw,avx512vl")))

namespace opwright::panels {

struct Avx512 {
  using Vector = __m512;
  static constexpr int64_t kLanes = 16, kVectorsAPanel = 4;
  // The terms and the elements of a block that takes half of the L2 cache.
  static constexpr int64_t kTerms = 384, kBlock = kTerms * 320;

  static __mmask16 first_lanes(int64_t count) { return (1 << std::min(count, kLanes)) - 1; }

  template <c10::ScalarType kDtype>
  OPWRIGHT_AVX512 static void load(Vector& vector, const void* first, int64_t count) {
    if constexpr (kDtype == c10::kFloat) {
      vector = _mm512_maskz_loadu_ps(first_lanes(count), first);
    } else {
      const __m256i halves = _mm256_maskz_loadu_epi16(first_lanes(count), first);
      vector = kDtype == c10::kHalf
                   ? _mm512_cvtph_ps(halves)
                   : _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
    }
  }

  OPWRIGHT_AVX512 static void store(void* first, int64_t count, const Vector& vector) {
    _mm512_mask_storeu_ps(first, first_lanes(count), vector);
  }

  OPWRIGHT_AVX512 static void add_product(Vector& sum, float factor, const float* aligned) {
    sum = _mm512_fmadd_ps(_mm512_set1_ps(factor), _mm512_load_ps(aligned), sum);
  }
};

struct Avx2 {
  using Vector = __m256;
  static constexpr int64_t kLanes = 8, kVectorsAPanel = 2;
  static constexpr int64_t kTerms = 512, kBlock = kTerms * 128;

  template <c10::ScalarType kDtype>
  OPWRIGHT_AVX2 static void load(Vector& vector, const void* first, int64_t count) {
    Vector padded;
    if (C10_UNLIKELY(count < kLanes)) {
      padded = Vector{};
      first = std::memcpy(&padded, first, count * (kDtype == c10::kFloat ? 4 : 2));
    }
    if constexpr (kDtype == c10::kFloat) {
      vector = _mm256_loadu_ps(static_cast<const float*>(first));
    } else {
      const __m128i halves = _mm_loadu_si128(static_cast<const __m128i*>(first));
      vector = kDtype == c10::kHalf
                   ? _mm256_cvtph_ps(halves)
                   : _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
    }
  }

  OPWRIGHT_AVX2 static void store(void* first, int64_t count, const Vector& vector) {
    if (C10_LIKELY(count >= kLanes)) {
      return _mm256_storeu_ps(static_cast<float*>(first), vector);
    }
    const Vector own = vector;  // so that the caller's can stay in a register
    std::memcpy(first, &own, count * sizeof(float));
  }

  OPWRIGHT_AVX2 static void add_product(Vector& sum, float factor, const float* aligned) {
    sum = _mm256_fmadd_ps(_mm256_set1_ps(factor), _mm256_load_ps(aligned), sum);
  }
};

}  // namespace opwright::panels
