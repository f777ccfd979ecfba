// Loops over rows, a pair of SIMD registers at a time. Half types are widened as they are loaded.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

namespace kernels {

// The type that T is computed and summed in.
template <typename T>
using Acc = at::opmath_type<T>;

// One register of a half type fills two of float32. Two also keep two sums in flight.
template <typename T>
using Vector = at::vec::VectorizedN<Acc<T>, 2>;

template <typename T>
C10_ALWAYS_INLINE Vector<T> load(const T* source, int64_t count) {
  using Narrow = at::vec::Vectorized<T>;
  if constexpr (std::is_same_v<T, Acc<T>>) {
    constexpr int64_t kHalf = Narrow::size();
    return {Narrow::loadu(source, std::min(count, kHalf)),
            count > kHalf ? Narrow::loadu(source + kHalf, count - kHalf) : Narrow(0)};
  } else {
    const auto [low, high] = at::vec::convert_to_float<T>(Narrow::loadu(source, count));
    return {low, high};
  }
}

// Calls `body(start, count)`. Only the last call has less than a whole vector.
template <typename T, typename Body>
C10_ALWAYS_INLINE void for_each_vector(int64_t size, const Body& body) {
  constexpr int64_t kWidth = Vector<T>::size();
  int64_t start = 0;
  for (; start + kWidth <= size; start += kWidth) {
    body(start, std::integral_constant<int64_t, kWidth>());
  }
  if (start < size) {
    body(start, size - start);
  }
}

// `value` in its first `count` lanes, and `rest` in the others.
template <typename V>
C10_ALWAYS_INLINE V padded(const V& value, int64_t count, typename V::value_type rest) {
  return count == V::size() ? value : V::set(V(rest), value, count);
}

template <typename V>
auto sum_of_lanes(const V& value) {
  return at::vec::vec_reduce_all<typename V::value_type>(std::plus<>(), value[0] + value[1]);
}

}  // namespace kernels
