// Random numbers and stochastic rounding on a GPU.
#pragma once

#include <opwright/forms/philox.h>

#include <opwright/tensor/cuda/packs.cuh>

namespace opwright::math {
namespace philox {

struct Block {
  uint32_t a, b, c, d;
};

OPWRIGHT_INLINE Block block(Block x, uint64_t key) {
  uint32_t first = key, second = key >> 32;
  OPWRIGHT_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const uint64_t of_a = uint64_t{kFirstFactor} * x.a, of_c = uint64_t{kSecondFactor} * x.c;
    x = {uint32_t(of_c >> 32) ^ x.b ^ first, uint32_t(of_c), uint32_t(of_a >> 32) ^ x.d ^ second,
         uint32_t(of_a)};
    first += kFirstStep;
    second += kSecondStep;
  }
  return x;
}

}  // namespace philox

// A multiple of 2^-24 in [0, 1) for each position. The key and the stream are alike in all lanes.
template <int kCount>
OPWRIGHT_INLINE auto random_uniform(const Pack<int64_t, kCount>& key,
                                    const Pack<int64_t, kCount>& stream,
                                    const Pack<int64_t, kCount>& positions) {
  using Real = std::conditional_t<kCount == tensor::kLanes<float>, float, double>;
  Pack<Real, kCount> numbers;
  philox::Block x{};
  OPWRIGHT_UNROLL
  for (int lane = 0; lane < kCount; ++lane) {
    const int64_t block = positions[lane] >> 2;
    if (lane == 0 || block != positions[lane - (lane > 0)] >> 2) {
      x = philox::block({uint32_t(block), uint32_t(block >> 32), uint32_t(stream[0]), 0}, key[0]);
    }
    const uint32_t at = positions[lane];
    const uint32_t word = at & 2 ? (at & 1 ? x.d : x.c) : (at & 1 ? x.b : x.a);
    numbers.lanes[lane] = Real(word >> 8) * Real(0x1p-24);
  }
  return numbers;
}

// `at // run * gap`, where the last two are alike in all lanes. One division serves most packs.
template <int kCount>
OPWRIGHT_INLINE auto skipped(const Pack<int64_t, kCount>& at, const Pack<int64_t, kCount>& run,
                             const Pack<int64_t, kCount>& gap) {
  if (gap[0] == 0) {
    return gap;
  }
  const int64_t first = at[0] / run[0];
  return at.made([&](int lane) {
    const bool is_near = uint64_t(at[lane] - first * run[0]) < uint64_t(run[0]);
    return (is_near ? first : at[lane] / run[0]) * gap[0];
  });
}

template <typename Real, int kCount>
OPWRIGHT_INLINE auto rounded_at_random(Pack<Real, kCount> x, Pack<Real, kCount> number,
                                       FloatGrid grid) {
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  constexpr auto kExponent = Bits(sizeof(Real) == 4 ? 0x7f800000 : 0x7ff0000000000000);
  return x.made([&](int lane) {
    Bits bits;
    Real binade;
    memcpy(&bits, &x.lanes[lane], sizeof(bits));
    bits &= kExponent;
    memcpy(&binade, &bits, sizeof(bits));
    return on_grid(x[lane], binade, number[lane], grid);
  });
}

}  // namespace opwright::math
