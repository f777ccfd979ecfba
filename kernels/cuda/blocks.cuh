// The only code here that needs a GPU. Tests swap this header for one that runs on the host.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <cub/block/block_reduce.cuh>

namespace kernels {

// The threads that share one row. Each of them must reach every `reduce`.
struct Block {
  static constexpr int kThreads = 256;

  __device__ int thread() const { return threadIdx.x; }

  // Every thread gets the result.
  template <typename Real, typename Combine>
  __device__ Real reduce(Real value, Combine combine) const {
    using Reduce = cub::BlockReduce<Real, kThreads>;
    __shared__ typename Reduce::TempStorage storage;
    __shared__ Real shared;
    const Real total = Reduce(storage).Reduce(value, combine);
    if (threadIdx.x == 0) {
      shared = total;
    }
    __syncthreads();
    const Real result = shared;
    __syncthreads();  // the next call reuses the memory
    return result;
  }
};

template <typename Body>
__global__ void __launch_bounds__(Block::kThreads) run_blocks(int64_t count, Body body) {
  for (int64_t index = blockIdx.x; index < count; index += gridDim.x) {
    body(Block(), index);
  }
}

template <typename Body>
__global__ void __launch_bounds__(Block::kThreads) run_threads(int64_t count, Body body) {
  const int64_t step = int64_t{gridDim.x} * Block::kThreads;
  for (int64_t i = int64_t{blockIdx.x} * Block::kThreads + threadIdx.x; i < count; i += step) {
    body(i);
  }
}

template <typename Body>
void launch(void (*kernel)(int64_t, Body), int64_t blocks, int64_t count, const Body& body) {
  if (count > 0) {
    const auto grid = static_cast<unsigned>(std::min<int64_t>(blocks, 1 << 30));
    kernel<<<grid, Block::kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(count, body);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
}

// Calls `body(block, index)` on all threads of a block, for each index.
template <typename Body>
void for_each_block(int64_t count, const Body& body) {
  launch(run_blocks<Body>, count, count, body);
}

// Calls `body(index)` on one thread, for each index.
template <typename Body>
void for_each_thread(int64_t count, const Body& body) {
  launch(run_threads<Body>, (count + Block::kThreads - 1) / Block::kThreads, count, body);
}

}  // namespace kernels
