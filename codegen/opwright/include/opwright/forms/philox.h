// What random numbers and stochastic rounding share on all devices. base/random.py has the same.
#pragma once

#include <opwright/casts.h>

namespace opwright::math {

// Philox4x32-10 (Salmon et al., 2011). Its counter is a position over 4 in 64 bits, then a stream,
// and then 0. A position takes the word that its lowest two bits name.
namespace philox {
inline constexpr uint32_t kFirstFactor = 0xD2511F53, kSecondFactor = 0xCD9E8D57;
inline constexpr uint32_t kFirstStep = 0x9E3779B9, kSecondStep = 0xBB67AE85;
inline constexpr int kRounds = 10;
}  // namespace philox

// The values of a dtype. Each binade has so many `steps`. A dtype with none is not narrow.
struct FloatGrid {
  float steps, least_normal, largest;
};

OPWRIGHT_INLINE constexpr FloatGrid grid_of(c10::ScalarType dtype) {
  using S = c10::ScalarType;
  return dtype == S::BFloat16          ? FloatGrid{0x1p7f, 0x1p-126f, 0x1.fep127f}
         : dtype == S::Half            ? FloatGrid{0x1p10f, 0x1p-14f, 65504}
         : dtype == S::Float           ? FloatGrid{0x1p23f, 0x1p-126f, 0x1.fffffep127f}
         : dtype == S::Float8_e4m3fn   ? FloatGrid{8, 0x1p-6f, 448}
         : dtype == S::Float8_e4m3fnuz ? FloatGrid{8, 0x1p-7f, 240}
         : dtype == S::Float8_e5m2     ? FloatGrid{4, 0x1p-14f, 57344}
         : dtype == S::Float8_e5m2fnuz ? FloatGrid{4, 0x1p-15f, 57344}
         : dtype == S::Float8_e8m0fnu  ? FloatGrid{1, 0x1p-127f, 0x1p127f}
                                       : FloatGrid{1, 1, -1};
}

// The neighbour of `x` that is further from zero if `number` is below the share of the step that
// `x` has covered, and else the other. Every operation is exact. `binade` is `x` with only the bits
// of its exponent. What lies beyond the grid is left to the `cast` that follows.
template <typename V>
OPWRIGHT_INLINE V on_grid(V x, V binade, V number, FloatGrid grid) {
  const V size = math::abs(x), power = math::maximum(binade, V(grid.least_normal));
  const V steps = size / power * V(grid.steps), below = floor(steps);
  const V taken = below + where(number < steps - below, V(1), V(0));
  return where(size <= V(grid.largest), copysign(taken * V(1 / grid.steps) * power, x), x);
}

}  // namespace opwright::math
