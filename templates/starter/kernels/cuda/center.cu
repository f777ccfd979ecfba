#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>

namespace kernels {

constexpr int kWarp = 32;

// Each block is one warp, and takes a row at a time.
template <typename T>
__global__ void center_rows(const T* source, T* target, int64_t rows, int64_t size) {
  using Real = at::opmath_type<T>;
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const int64_t first = row * size + threadIdx.x, end = (row + 1) * size;
    Real total = 0;
    for (int64_t i = first; i < end; i += kWarp) {
      total += Real(source[i]);
    }
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      total += __shfl_xor_sync(0xffffffff, total, distance);
    }
    for (int64_t i = first; i < end; i += kWarp) {
      target[i] = T(Real(source[i]) - total / size);
    }
  }
}

// `x` is contiguous, `out` is allocated, and their device is the current one.
template <typename T>
void center(const at::Tensor& x, at::Tensor& out) {
  if (x.numel() == 0) {
    return;
  }
  const int64_t size = x.size(-1), rows = x.numel() / size;
  center_rows<<<std::min<int64_t>(rows, 65535), kWarp, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.const_data_ptr<T>(), out.mutable_data_ptr<T>(), rows, size);
}

}  // namespace kernels
