#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

namespace kernels {

// `x` is contiguous, and `out` is allocated.
template <typename T>
void center(const at::Tensor& x, at::Tensor& out) {
  using Real = at::opmath_type<T>;
  if (x.numel() == 0) {
    return;
  }
  const int64_t size = x.size(-1);
  const T* source = x.const_data_ptr<T>();
  T* target = out.mutable_data_ptr<T>();
  at::parallel_for(0, x.numel() / size, 1 + 32768 / size, [&](int64_t begin, int64_t end) {
    for (int64_t start = begin * size; start < end * size; start += size) {
      Real total = 0;
      for (int64_t i = start; i < start + size; ++i) {
        total += Real(source[i]);
      }
      for (int64_t i = start; i < start + size; ++i) {
        target[i] = T(Real(source[i]) - total / size);
      }
    }
  });
}

}  // namespace kernels
