// Runs a formula on a GPU: one kernel for dense operands, and one for all others.
#pragma once

#include <opwright/math.h>
#include <opwright/cuda_access.cuh>
#include <opwright/cuda_launch.cuh>

#include <utility>

namespace opwright::cuda {

template <typename Formula, typename Outputs = typename Formula::Outputs,
          typename Inputs = typename Formula::Inputs,
          typename OutputIndices = decltype(indices(Outputs{})),
          typename InputIndices = decltype(indices(Inputs{}))>
struct Launcher;

template <typename Formula, typename... Out, typename... In, size_t... O, size_t... I>
struct Launcher<Formula, Types<Out...>, Types<In...>, std::index_sequence<O...>,
                std::index_sequence<I...>> {
  using Real = typename Formula::Real;
  static constexpr c10::ScalarType kDTypes[] = {kDType<Out>..., kDType<In>...};
  static constexpr int kFirstInput = sizeof...(Out);
  static constexpr int kOperands = sizeof...(Out) + sizeof...(In);
  // The widest operand moves 128 bits at a time.
  static constexpr int kWidth = 16 / std::max({sizeof(Out)..., sizeof(In)...});

  // Operands are picked by a constant index, which keeps them in registers.
  template <size_t kIndex, typename T>
  struct Item {
    T value;
  };
  template <template <typename> class Of>
  struct PerInput : Item<I, Of<In>>... {};
  template <template <typename> class Of>
  struct PerOutput : Item<O, Of<Out>>... {};
  template <size_t kIndex, typename T>
  OPWRIGHT_INLINE static T& at(Item<kIndex, T>& item) {
    return item.value;
  }
  template <size_t kIndex, typename T>
  OPWRIGHT_INLINE static const T& at(const Item<kIndex, T>& item) {
    return item.value;
  }

  struct Arguments {
    Formula formula;
    char* data[kOperands];
    PerInput<Compute> numbers;

    explicit Arguments(const Operands& operands) : formula(operands.attributes) {
      std::copy_n(operands.data, kOperands, data);
      ((at<I>(numbers) = number_as<Compute<In>>(operands.numbers[kFirstInput + I])), ...);
    }
  };

  template <typename T>
  using Packed = Pack<T, kWidth>;

  // Each thread takes kWidth adjacent elements, at a 64-bit offset.
  struct Dense {
    Arguments arguments;
    int64_t numel;
    bool aligned;

    template <typename T>
    OPWRIGHT_INLINE void move(const T* source, T* target, int64_t left) const {
      if (aligned && left >= kWidth) {
        *reinterpret_cast<Packed<T>*>(target) = *reinterpret_cast<const Packed<T>*>(source);
        return;
      }
      OPWRIGHT_UNROLL
      for (int lane = 0; lane < kWidth; ++lane) {
        if (lane < left) {
          target[lane] = source[lane];
        }
      }
    }

    template <typename T>
    OPWRIGHT_INLINE T* element(int operand, int64_t index) const {
      return reinterpret_cast<T*>(arguments.data[operand]) + index;
    }

    OPWRIGHT_INLINE void operator()(int64_t thread) const {
      const auto& data = arguments.data;
      const int64_t start = thread * kWidth;
      const int64_t left = numel - start;
      PerInput<Packed> inputs{};
      PerOutput<Packed> outputs;
      ((data[kFirstInput + I] ? move(element<In>(kFirstInput + I, start), at<I>(inputs).items, left)
                              : void()),
       ...);
      OPWRIGHT_UNROLL
      for (int lane = 0; lane < kWidth; ++lane) {
        if (lane < left) {
          PerOutput<Compute> results;
          arguments.formula.template apply<Real, bool>(
              (data[kFirstInput + I] ? cast<Compute<In>>(at<I>(inputs).items[lane])
                                     : at<I>(arguments.numbers))...,
              at<O>(results)...);
          ((at<O>(outputs).items[lane] = cast<Out>(at<O>(results))), ...);
        }
      }
      ((data[O] ? move(at<O>(outputs).items, element<Out>(O, start), left) : void()), ...);
    }
  };

  // Each thread takes one element of operands with any strides and dtypes.
  struct Strided {
    Arguments arguments;
    Strides<kOperands> strides;
    c10::ScalarType dtypes[kOperands];

    OPWRIGHT_INLINE void operator()(int64_t thread) const {
      const auto& data = arguments.data;
      uint32_t offsets[kOperands] = {};
      strides.add_offsets(static_cast<uint32_t>(thread), offsets);
      PerOutput<Compute> results;
      arguments.formula.template apply<Real, bool>(
          (data[kFirstInput + I]
               ? load<In>(data[kFirstInput + I] + offsets[kFirstInput + I], dtypes[kFirstInput + I])
               : at<I>(arguments.numbers))...,
          at<O>(results)...);
      ((data[O] ? store<Out>(data[O] + offsets[O], dtypes[O], at<O>(results)) : void()), ...);
    }
  };

  template <typename T>
  static bool is_aligned(const char* data) {
    return reinterpret_cast<uintptr_t>(data) % sizeof(Packed<T>) == 0;
  }

  static void run(const Launch& call) {
    const Arguments arguments(call.operands);
    if (call.dense) {
      const bool aligned = (is_aligned<Out>(arguments.data[O]) && ...) &&
                           (is_aligned<In>(arguments.data[kFirstInput + I]) && ...);
      launch(Dense{arguments, call.numel, aligned}, (call.numel + kWidth - 1) / kWidth,
             call.stream);
    } else {
      Strided body{arguments, Strides<kOperands>(call), {}};
      std::copy_n(call.dtypes, kOperands, body.dtypes);
      launch(body, call.numel, call.stream);
    }
  }
};

template <typename Formula>
constexpr Kernel kernel() {
  return {kDType<typename Formula::Element>, Launcher<Formula>::kDTypes, nullptr,
          &Launcher<Formula>::run, nullptr};
}

}  // namespace opwright::cuda
