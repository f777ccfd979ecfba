// Moves the adjacent elements of one thread, where a formula takes them as float32 and the tensor
// holds a narrower float.
#pragma once

#include <opwright/cuda_convert.cuh>

namespace opwright::cuda {

inline constexpr int kMixedWidth = 8;

#define OPWRIGHT_MIXED_TYPES c10::BFloat16, c10::Half, c10::Float8_e4m3fn, c10::Float8_e5m2, float

// The dtypes that a tensor may have, if the formula takes it as T.
template <typename T, bool kMixes>
inline constexpr uint64_t kMixedDTypes =
    kMixes && std::is_same_v<T, float> ? kDTypeBits<OPWRIGHT_MIXED_TYPES> : kDTypeBits<T>;

template <typename T, typename Visitor>
OPWRIGHT_INLINE auto visit_mixed(c10::ScalarType dtype, const Visitor& visitor) {
  if constexpr (std::is_same_v<T, float>) {
    return visit_among<OPWRIGHT_MIXED_TYPES>(dtype, visitor);
  } else {
    return visitor(T{});
  }
}

#undef OPWRIGHT_MIXED_TYPES

struct Stretch {
  int64_t start, left;
  bool is_whole;  // whether all its elements exist, and are aligned
};

// Without `data`, each lane is `number`.
template <typename T>
OPWRIGHT_INLINE auto read_mixed(const char* data, c10::ScalarType dtype, Stretch own,
                                bool is_repeated, Compute<T> number) {
  if (data && own.is_whole && !is_repeated) {
    return visit_mixed<T>(dtype, [&](auto zero) {
      using Stored = decltype(zero);
      const auto bits = Bits<Stored, kMixedWidth>::read(data + own.start * sizeof(Stored));
      return unpacked<Compute<T>, Stored, kMixedWidth>(bits);
    });
  }
  const int64_t bytes = visit_mixed<T>(dtype, [](auto zero) { return sizeof(zero); });
  Aligned<Compute<T>, kMixedWidth> values;
  number = data && is_repeated ? load<T>(data, dtype) : number;
  OPWRIGHT_UNROLL
  for (int lane = 0; lane < kMixedWidth; ++lane) {
    const bool is_stored = data && !is_repeated && lane < own.left;
    values.items[lane] = is_stored ? load<T>(data + (own.start + lane) * bytes, dtype) : number;
  }
  return values;
}

template <typename T>
OPWRIGHT_INLINE void write_mixed(char* data, c10::ScalarType dtype, Stretch own,
                                 const Aligned<Compute<T>, kMixedWidth>& values) {
  if (data && own.is_whole) {
    return visit_mixed<T>(dtype, [&](auto zero) {
      converted<decltype(zero)>(values.items).write(data + own.start * sizeof(zero));
    });
  }
  const int64_t bytes = visit_mixed<T>(dtype, [](auto zero) { return sizeof(zero); });
  OPWRIGHT_UNROLL
  for (int lane = 0; lane < kMixedWidth; ++lane) {
    if (data && lane < own.left) {
      store<T>(data + (own.start + lane) * bytes, dtype, values.items[lane]);
    }
  }
}

}  // namespace opwright::cuda
