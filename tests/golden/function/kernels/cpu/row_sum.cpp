#include <ATen/ops/sum.h>

namespace kernels {

template <typename T>
void row_sum(const at::Tensor& x, at::Tensor& out) {
  at::sum_out(out, x, -1);
}

}  // namespace kernels
