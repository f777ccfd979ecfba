#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAStream.h>

namespace kernels {

template <typename T>
__global__ void sum_rows(const T* x, T* out, int64_t size, bool reverse) {
  T total = 0;
  for (int64_t step = 0; step < size; ++step) {
    const int64_t i = blockIdx.x * size + (reverse ? size - 1 - step : step);
    out[i] = total += x[i];
  }
}

template <typename T>
void running_sum(const at::Tensor& x, bool reverse, at::Tensor& out) {
  if (x.numel() > 0) {
    sum_rows<<<x.numel() / x.size(-1), 1, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.const_data_ptr<T>(), out.mutable_data_ptr<T>(), x.size(-1), reverse);
  }
}

}  // namespace kernels
