// Loops over rows, a pair of SIMD registers at a time. Half types are widened as they are loaded.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <opwright/vector_math.h>

#include <new>
#include <vector>

#include "extents.h"
#include "totals.h"

namespace kernels {

// One register of a half type fills two of float32. Two also keep two sums in flight.
template <typename T>
using Vector = at::vec::VectorizedN<Acc<T>, 2>;

// So that no load or store of a register straddles two cache lines.
template <typename T>
struct LineAligned {
  using value_type = T;
  static constexpr std::align_val_t kLine{64};

  T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), kLine)); }
  void deallocate(T* data, size_t) { operator delete(data, kLine); }
  bool operator==(const LineAligned&) const { return true; }
  bool operator!=(const LineAligned&) const { return false; }
};

template <typename T>
using Scratch = std::vector<Acc<T>, LineAligned<Acc<T>>>;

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

template <typename T>
C10_ALWAYS_INLINE void store(T* target, const Vector<T>& value, int64_t count) {
  if constexpr (std::is_same_v<T, Acc<T>>) {
    constexpr int64_t kHalf = at::vec::Vectorized<T>::size();
    value[0].store(target, std::min(count, kHalf));
    if (count > kHalf) {
      value[1].store(target + kHalf, count - kHalf);
    }
  } else {
    at::vec::convert_from_float<T>(value[0], value[1]).store(target, count);
  }
}

// Asks for the element that lies `ahead` of each place, and that need not exist.
template <typename... T>
C10_ALWAYS_INLINE void prefetch(int64_t ahead, const T*... places) {
  (__builtin_prefetch(
       reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(places) + ahead * sizeof(T))),
   ...);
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
C10_ALWAYS_INLINE V exp_of(const V& x) {
  return {opwright::math::vector_exp(x[0]), opwright::math::vector_exp(x[1])};
}

template <typename V>
auto sum_of_lanes(const V& value) {
  return at::vec::vec_reduce_all<typename V::value_type>(std::plus<>(), value[0] + value[1]);
}

// The sum of `term(start, count)` over a row.
template <typename T, typename Term>
C10_ALWAYS_INLINE Acc<T> row_sum(int64_t size, const Term& term) {
  Total<Vector<T>> total;
  for_each_vector<T>(size, [&](int64_t i, auto n) { total += padded(term(i, n), n, 0); });
  return sum_of_lanes(total.value());
}

// Calls `body(first, end)` on torch's threads, for runs of rows that are worth a thread.
template <typename Body>
void for_each_run(Rows rows, const Body& body) {
  constexpr int64_t kElementsForAThread = 16384;
  at::parallel_for(0, rows.count, kElementsForAThread / (rows.size + 1) + 1, body);
}

}  // namespace kernels
