// Launches the stages of a tensor formula.
#pragma once

#include <opwright/tensor/cuda/grid.cuh>

#include <initializer_list>

namespace opwright::tensor {

template <int kNumber>
struct Stage {};

template <int kCount>
struct Grids {
  Grid each[kCount];
};

template <typename Formula, int... kNumbers>
__global__ void __launch_bounds__(cuda::kBlockSize, 1)
    run_stages(const __grid_constant__ Formula formula,
               const __grid_constant__ Grids<sizeof...(kNumbers)> grids) {
  int at = 0;
  (formula.stage(Stage<kNumbers>{}, grids.each[at++]), ...);
}

// Stages that share a launch do not depend on each other, and have the teams of the first.
template <int... kNumbers, typename Formula, typename... Others>
void launch_stages(const Device& device, const Formula& formula, const Grid& first,
                   const Others&... others) {
  const int64_t teams = std::max({first.teams, others.teams...});
  const auto blocks = static_cast<unsigned>((teams - 1) / first.teams_a_block + 1);
  if (teams > 0) {
    cuda::launch_kernel(run_stages<Formula, kNumbers...>,
                        {dim3(blocks, static_cast<unsigned>(device.samples)),
                         dim3(first.team_size, first.teams_a_block), first.reserved_bytes},
                        device.stream, formula, Grids<sizeof...(kNumbers)>{{first, others...}});
  }
}

// `passes` says of each phase whether it has a pass to run.
template <int... kNumbers, typename Formula, typename... Others>
void launch_phases(const Device& device, const Formula& formula, std::initializer_list<bool> passes,
                   const Grid& first, const Others&... others) {
  if (!first.is_split) {
    return launch_stages<kNumbers...>(device, formula, first, others...);
  }
  int phase = 0;
  for (const bool has_pass : passes) {
    launch_stages<kNumbers...>(device, formula, first.in_phase(phase++, has_pass), others...);
  }
}

}  // namespace opwright::tensor
