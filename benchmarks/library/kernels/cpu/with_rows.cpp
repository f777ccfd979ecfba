#include <ATen/core/Tensor.h>

namespace kernels {

template <typename T>
void with_rows(const at::Tensor& cache, const at::Tensor& rows, const at::Tensor& slots,
               at::Tensor& out) {
  if (!out.is_same(cache)) {
    out.copy_(cache);
  }
  out.index_copy_(0, slots, rows);
}

}  // namespace kernels
