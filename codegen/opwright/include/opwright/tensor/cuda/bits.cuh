// The functions of bits.h for the packs of a tensor formula on a GPU.
#pragma once

#include <opwright/tensor/cuda/packs.cuh>

namespace opwright::math {

template <typename From, typename Real, int kCount>
OPWRIGHT_INLINE auto bits_of(Pack<Real, kCount> x) {
  return Pack<int64_t, kCount>::made([&](int lane) { return math::bits_of<From>(x[lane]); });
}

template <typename To, typename Real, int kCount>
OPWRIGHT_INLINE auto from_bits(Pack<int64_t, kCount> x) {
  return Pack<Real, kCount>::made([&](int lane) { return math::from_bits<To, Real>(x[lane]); });
}

template <typename Real, int kCount>
OPWRIGHT_INLINE auto round_to_float4(Pack<Real, kCount> x) {
  return x.made([&](int lane) { return math::round_to_float4(x[lane]); });
}

template <typename Usual, typename Real, int kCount>
OPWRIGHT_INLINE auto round_as_chosen(Pack<Real, kCount> x, c10::ScalarType dtype) {
  return x.made([&](int lane) { return math::round_as_chosen<Usual>(x[lane], dtype); });
}

}  // namespace opwright::math
