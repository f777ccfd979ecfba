// Random numbers and stochastic rounding on the CPU.
#pragma once

#include <opwright/forms/philox.h>
#include <opwright/tensor/division.h>

namespace opwright::math {
namespace philox {

// Each 128 bits of a vector hold one block, so that one multiplication serves a whole round.
template <int kBlocks>
using Pairs = Native<uint64_t, 2 * kBlocks>;
template <int kBlocks>
using Words = Native<uint32_t, 4 * kBlocks>;

template <int kBlocks>
C10_ALWAYS_INLINE Pairs<kBlocks> repeated(uint64_t even, uint64_t odd) {
  Pairs<kBlocks> pairs;
  for (int lane = 0; lane < 2 * kBlocks; ++lane) {
    pairs[lane] = lane % 2 ? odd : even;
  }
  return pairs;
}

// Of the low words. g++ would multiply all 64 bits.
template <typename V>
C10_ALWAYS_INLINE V products(V x, V y) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(V) == 16) {
    return V(_mm_mul_epu32(__m128i(x), __m128i(y)));
  } else if constexpr (sizeof(V) == 32) {
    return V(_mm256_mul_epu32(__m256i(x), __m256i(y)));
  }
#endif
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(V) == 64) {
    return V(_mm512_mul_epu32(__m512i(x), __m512i(y)));
  }
#endif
  return (x & 0xffffffff) * y;
}

struct ReversedWords {
  static constexpr int source(int lane, int) { return lane ^ 3; }
};

template <int kBlocks>
C10_ALWAYS_INLINE Words<kBlocks> blocks(Pairs<kBlocks> counters, uint64_t key) {
  auto keys = Words<kBlocks>(repeated<kBlocks>(uint32_t(key), key >> 32));
#pragma GCC unroll 10
  for (int round = 0; round < kRounds; ++round) {
    const auto made =
        Words<kBlocks>(products(counters, repeated<kBlocks>(kFirstFactor, kSecondFactor)));
    Pairs<kBlocks> others = counters >> 32 ^ Pairs<kBlocks>(keys);
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
    asm("" : "+v"(others));  // or g++ puts both of the xors after the multiplication
#endif
    counters = Pairs<kBlocks>(tensor::shuffled<ReversedWords>(made, made)) ^ others;
    keys += Words<kBlocks>(repeated<kBlocks>(kFirstStep, kSecondStep));
  }
  return Words<kBlocks>(counters);
}

// The words of the blocks from number `first` on.
template <int kBlocks>
C10_ALWAYS_INLINE Words<kBlocks> run(uint64_t key, uint64_t stream, uint64_t first) {
  Pairs<kBlocks> rest;
  for (int lane = 0; lane < 2 * kBlocks; ++lane) {
    rest[lane] = lane % 2 ? stream : lane / 2;
  }
  return blocks<kBlocks>(((Pairs<kBlocks>{} + first) & repeated<kBlocks>(-1, 0)) + rest, key);
}

template <typename Real>
C10_ALWAYS_INLINE bool count_from(const tensor::Longs<Real>& positions, int64_t first) {
  const auto off = positions ^ tensor::Longs<Real>::from(first);
  const auto any = off.parts[0] | off.parts[off.kParts - 1];
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_test_epi64_mask(__m512i(any), __m512i(any)) == 0;
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_testz_si256(__m256i(any), __m256i(any));
#else
  return tensor::folded(any, [](auto x, auto y) { return x | y; })[0] == 0;
#endif
}

// For positions that do not start a block, or that lie apart.
template <int kBlocks, typename Real>
__attribute__((noinline)) Words<kBlocks> anywhere(uint64_t key, uint64_t stream,
                                                  tensor::Longs<Real> positions) {
  Words<kBlocks> words{};
  if (const int64_t first = positions[0]; count_from(positions, first)) {
    const Words<kBlocks> both[] = {run<kBlocks>(key, stream, first >> 2),
                                   run<kBlocks>(key, stream, (first >> 2) + kBlocks)};
#ifdef __clang__
    std::memcpy(&words, reinterpret_cast<const uint32_t*>(both) + (first & 3), sizeof(words));
    return words;
#else  // a load across two stores would stall
    for (int lane = 0; lane < 4 * kBlocks; ++lane) {
      words[lane] = lane;
    }
    return __builtin_shuffle(both[0], both[1], words + uint32_t(first & 3));
#endif
  }
  for (int lane = 0; lane < tensor::kLanes<Real>; lane += kBlocks) {
    auto counters = repeated<kBlocks>(0, stream);
    for (int block = 0; block < kBlocks; ++block) {
      counters[2 * block] = positions[lane + block] >> 2;
    }
    const Words<kBlocks> made = blocks<kBlocks>(counters, key);
    for (int block = 0; block < kBlocks; ++block) {
      words[lane + block] = made[4 * block + (positions[lane + block] & 3)];
    }
  }
  return words;
}

}  // namespace philox

// A multiple of 2^-24 in [0, 1) for each position. The key and the stream are alike in all lanes.
template <typename Real>
C10_ALWAYS_INLINE tensor::Floats<Real> random_uniform(const tensor::Longs<Real>& key,
                                                      const tensor::Longs<Real>& stream,
                                                      const tensor::Longs<Real>& positions) {
  constexpr int kLanes = tensor::kLanes<Real>, kBlocks = (kLanes + 3) / 4;
  const int64_t block = positions[0] >> 2;
  const auto words = C10_LIKELY(philox::count_from(positions, 4 * block))
                         ? philox::run<kBlocks>(key[0], stream[0], block)
                         : philox::anywhere<kBlocks>(key[0], stream[0], positions);
  const auto high = words >> 8;
  Native<int32_t, kLanes> own;
  std::memcpy(&own, &high, sizeof(own));
  const auto numbers = __builtin_convertvector(own, Native<Real, kLanes>);
  return same_bits<tensor::Floats<Real>>(numbers * Real(0x1p-24));
}

// `at // run * gap`, where the last two are alike in all lanes. One division serves most vectors.
template <typename Real>
C10_ALWAYS_INLINE tensor::Longs<Real> skipped(const tensor::Longs<Real>& at,
                                              const tensor::Longs<Real>& run,
                                              const tensor::Longs<Real>& gap) {
  if (gap[0] == 0) {
    return gap;
  }
  const int64_t first = at[0];
  const bool is_one_run =
      philox::count_from(at, first) && first % run[0] + tensor::kLanes<Real> <= run[0];
  return is_one_run ? tensor::Longs<Real>(first / run[0] * gap[0]) : floor_divide(at, run) * gap;
}

template <typename Real>
C10_ALWAYS_INLINE tensor::Floats<Real> rounded_at_random(tensor::Floats<Real> x,
                                                         tensor::Floats<Real> number,
                                                         FloatGrid grid) {
  const tensor::Floats<Real> exponent(std::numeric_limits<Real>::infinity());
  return on_grid(x, x & exponent, number, grid);
}

}  // namespace opwright::math
