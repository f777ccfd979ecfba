// The only code that needs a GPU. Tests swap this header for one that runs on the host.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace opwright::cuda {

inline constexpr int kBlockSize = 256;

// Without the second bound, ptxas spills a few registers if that lets one more block fit.
template <typename Body>
__global__ void __launch_bounds__(kBlockSize, 1)
    run_threads(const __grid_constant__ Body body, int64_t threads) {
  const int64_t thread = int64_t{blockIdx.x} * kBlockSize + threadIdx.x;
  if (thread < threads) {
    body(thread);
  }
}

// Calls `body(thread)` for each thread. The runtime has made the tensors' device current.
template <typename Body>
void launch(const Body& body, int64_t threads, void* stream) {
  const auto blocks = static_cast<unsigned>((threads + kBlockSize - 1) / kBlockSize);
  run_threads<<<blocks, kBlockSize, 0, static_cast<cudaStream_t>(stream)>>>(body, threads);
  if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA kernel launch failed: ") +
                             cudaGetErrorString(status));
  }
}

}  // namespace opwright::cuda
