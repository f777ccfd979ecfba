#include <ATen/core/Tensor.h>

namespace kernels {

template <typename T>
void ignores_strides(const at::Tensor& x, at::Tensor& out) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    out.mutable_data_ptr<T>()[i] = 2 * x.const_data_ptr<T>()[i];
  }
}

}  // namespace kernels
