// Registers a hand-written function template. Only generated code includes this.
#pragma once

#include <ATen/core/Tensor.h>
#include <opwright/abi.h>

#include <limits>
#include <optional>
#include <string>
#include <vector>

#ifdef __CUDACC__
#include <c10/cuda/CUDAException.h>
#endif

namespace opwright {

// An overload that takes this makes a function's name known, whatever else is missing.
struct NoKernel;

// The first of these signatures that is defined, or else the last.
template <template <typename, typename> class IsDefined, typename First, typename... Others>
struct FirstDefined
    : std::conditional_t<IsDefined<First, void>::value, FirstDefined<IsDefined, First>,
                         FirstDefined<IsDefined, Others...>> {};
template <template <typename, typename> class IsDefined, typename Last>
struct FirstDefined<IsDefined, Last> : IsDefined<Last, void> {
  using Signature = Last;
};

// The op's arguments, and then its outputs.
struct Values {
  void* const* pointers;

  template <typename T>
  T& get(size_t index) const {
    return *static_cast<T*>(pointers[index]);
  }
};

template <typename T, void (*kCall)(Values)>
constexpr Kernel function_kernel() {
  return {c10::CppTypeToScalarType<T>::value, nullptr, nullptr, nullptr, [](void* const* pointers) {
            kCall(Values{pointers});
#ifdef __CUDACC__
            C10_CUDA_KERNEL_LAUNCH_CHECK();
#endif
          }};
}

}  // namespace opwright
