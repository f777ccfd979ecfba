// Runs the stages of a tensor formula on a GPU, each as one kernel.
#pragma once

#include <opwright/forms/positions.cuh>
#include <opwright/forms/random.cuh>
#include <opwright/forms/ranking.cuh>
#include <opwright/forms/scans.cuh>
#include <opwright/tensor/cuda/columns.cuh>
#include <opwright/tensor/cuda/scatter.cuh>

#include <cstdio>

namespace opwright::tensor {

template <int kNumber>
struct Stage {};

template <int kNumber, typename Formula>
__global__ void __launch_bounds__(cuda::kBlockSize, 1)
    run_stage(const __grid_constant__ Formula formula, const __grid_constant__ Grid grid) {
  if (team::number() < grid.teams) {
    formula.stage(Stage<kNumber>{}, grid);
  }
}

template <int kNumber, typename Formula>
void launch_stage(const Device& device, const Formula& formula, const Grid& grid) {
  // Teams that are larger than a warp have a block to themselves, since they wait at its barrier.
  const int together = grid.team_size > team::kWarp ? 1 : 4 * team::kWarp / grid.team_size;
  if (const auto blocks = static_cast<unsigned>((grid.teams + together - 1) / together)) {
    cuda::launch_kernel(run_stage<kNumber, Formula>, dim3(blocks, grid.tiles),
                        dim3(grid.team_size, together), device.stream, formula, grid);
  }
}

__device__ __attribute__((noinline)) inline void refuse_index(int64_t index, int64_t size,
                                                              const char* subject,
                                                              const char* axis) {
  printf("%s is %lld, which is out of range for axis `%s` of size %lld\n", subject,
         static_cast<long long>(index), axis, static_cast<long long>(size));
  CUDA_KERNEL_ASSERT(false && "an index is out of range");
}

template <typename Lanes, int kCount>
OPWRIGHT_DEVICE void check_index(Lanes lanes, const Pack<bool, kCount>& is_wrong,
                                 const Pack<int64_t, kCount>& index, int64_t size,
                                 const char* subject, const char* axis) {
  if constexpr (std::is_same_v<Lanes, First>) {
    check_index(Some{team::leads()}, is_wrong, index, size, subject, axis);
  } else {
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kCount; ++lane) {
      if (lanes.has(lane) && is_wrong[lane]) {
        refuse_index(index[lane], size, subject, axis);
      }
    }
  }
}

template <typename Formula>
Kernel kernel() {
  Kernel made{kDType<typename Formula::Element>, dtypes_of(typename Formula::Operands{})};
  made.run_on_device = [](const TensorCall& call, const Device& device) {
    Formula(call).run(device);
  };
  return made;
}

}  // namespace opwright::tensor
