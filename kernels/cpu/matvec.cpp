// A few rows times a transposed matrix, as in decoding. It reads the matrix once, at the speed of
// memory.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include "vectors.h"

namespace kernels {

// Several rows of the matrix at a time keep more loads in flight, and share those of `x`.
template <typename T, int kRows>
void dot_rows(const T* x, const T* matrix, int64_t size, T* out) {
  Vector<T> totals[kRows];
  std::fill_n(totals, kRows, Vector<T>(0));
  for_each_vector<T>(size, [&](int64_t i, auto n) {
    const Vector<T> values = padded(load(x + i, n), n, 0);
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      const Vector<T> weights = padded(load(matrix + row * size + i, n), n, 0);
      __builtin_prefetch(matrix + (row + kRows) * size + i);
      totals[row] = {at::vec::fmadd(values[0], weights[0], totals[row][0]),
                     at::vec::fmadd(values[1], weights[1], totals[row][1])};
    }
  });
  for (int row = 0; row < kRows; ++row) {
    out[row] = T(sum_of_lanes(totals[row]));
  }
}

template <typename T>
void matvec(const at::Tensor& x, const at::Tensor& matrix, at::Tensor& out) {
  constexpr int kRows = 4;
  constexpr int64_t kElementsForAThread = 16384;
  const int64_t rows = c10::multiply_integers(x.sizes().slice(0, x.dim() - 1));
  const int64_t count = matrix.size(0), size = matrix.size(1);
  const T *values = x.const_data_ptr<T>(), *weights = matrix.const_data_ptr<T>();
  T* const results = out.mutable_data_ptr<T>();
  at::parallel_for(0, count, kElementsForAThread / (size + 1) + 1, [=](int64_t first, int64_t end) {
    for (int64_t at = first; at < end;) {
      const bool is_whole = at + kRows <= end;
      for (int64_t row = 0; row < rows; ++row) {
        (is_whole ? dot_rows<T, kRows> : dot_rows<T, 1>)(values + row * size, weights + at * size,
                                                         size, results + row * count + at);
      }
      at += is_whole ? kRows : 1;
    }
  });
}

}  // namespace kernels
