// Runs the stages of a tensor formula on a GPU.
#pragma once

#include <opwright/forms/positions.cuh>
#include <opwright/forms/random.cuh>
#include <opwright/forms/ranking.cuh>
#include <opwright/forms/scans.cuh>
#include <opwright/tensor/cuda/orders.cuh>
#include <opwright/tensor/cuda/partials.cuh>
#include <opwright/tensor/cuda/scatter.cuh>

#include <cstdio>

namespace opwright::tensor {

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

template <typename... Tensors>
const DeviceOperand* what_they_take(Types<Tensors...>) {
  static constexpr DeviceOperand kEach[] = {Tensors::kTakes...};
  return kEach;
}

template <typename Formula>
Kernel kernel() {
  Kernel made{kDType<typename Formula::Element>, dtypes_of(typename Formula::Operands{})};
  made.run_on_device = [](const TensorCall& call, const Device& device) {
    Formula(call).run(device);
  };
  made.device_operands = what_they_take(typename Formula::Tensors{});
  return made;
}

}  // namespace opwright::tensor
