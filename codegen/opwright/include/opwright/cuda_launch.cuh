// Launches kernels. It avoids `<<<>>>`, so that a C++ compiler can build it for the tests'
// emulator.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

// A lambda that is called out of line finds what it captures in local memory.
#define OPWRIGHT_BODY __attribute__((always_inline))

#ifdef __CUDA_ARCH__
#define OPWRIGHT_UNROLL _Pragma("unroll")
#define OPWRIGHT_ONE_COPY _Pragma("unroll 1")
#else
#define OPWRIGHT_UNROLL
#define OPWRIGHT_ONE_COPY
#endif

namespace opwright::cuda {

inline constexpr int kBlockSize = 256;
// A block has 48 KB without asking, and at least 64 KB if it asks. These leave room for the shared
// memory that a kernel declares.
inline constexpr int kUnaskedSharedBytes = 44 << 10, kMostSharedBytes = 60 << 10;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    cudaGetLastError();  // or torch would blame its next op
    throw std::runtime_error(std::string("a CUDA call failed: ") + cudaGetErrorString(status));
  }
}

struct Shape {
  dim3 blocks, threads;
  int shared_bytes = 0;
};

// The runtime has made the tensors' device current.
template <typename... Arguments>
void launch_kernel(void (*kernel)(Arguments...), const Shape& shape, void* stream,
                   const Arguments&... arguments) {
  if (shape.shared_bytes > kUnaskedSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kMostSharedBytes));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = shape.blocks;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Without the second bound, ptxas spills a few registers if that lets one more block fit.
template <typename Body>
__global__ void __launch_bounds__(kBlockSize, 1)
    run_threads(const __grid_constant__ Body body, int64_t threads) {
  const int64_t thread = int64_t{blockIdx.x} * kBlockSize + threadIdx.x;
  if (thread < threads) {
    body(thread);
  }
}

// Calls `body(thread)` for each thread.
template <typename Body>
void launch(const Body& body, int64_t threads, void* stream) {
  if (const auto blocks = static_cast<unsigned>((threads + kBlockSize - 1) / kBlockSize)) {
    launch_kernel(run_threads<Body>, {blocks, kBlockSize}, stream, body, threads);
  }
}

}  // namespace opwright::cuda
