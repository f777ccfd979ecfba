// Runs a formula over adjacent elements on the CPU. The runtime deals with strides and threads.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <opwright/math.h>
#include <opwright/vector_exp.h>

#include <tuple>
#include <utility>

namespace opwright::cpu {

// One element at a time. The compiler vectorises such loops over integers by itself.
template <typename Real>
struct ScalarLanes {
  using Float = Real;
  using Bool = bool;
  template <typename T>
  using Value = Compute<T>;
  static constexpr int64_t kWidth = 1;

  template <typename T>
  static Value<T> splat(const Number& number) {
    return number_as<Compute<T>>(number);
  }

  template <typename T>
  OPWRIGHT_INLINE static Value<T> load(const T* source, int64_t) {
    return cast<Compute<T>>(*source);
  }

  template <typename T>
  OPWRIGHT_INLINE static void store(T* target, Value<T> value, int64_t) {
    *target = cast<T>(value);
  }
};

// One SIMD register of float or double at a time.
template <typename Real>
struct VectorLanes {
  using Float = at::vec::Vectorized<Real>;
  using Bool = Float;
  template <typename T>
  using Value = Float;
  static constexpr int64_t kWidth = Float::size();

  template <typename T>
  static Float splat(const Number& number) {
    if constexpr (std::is_same_v<T, bool>) {
      return math::mask<Bool>(number_as<bool>(number));
    } else {
      return Float(number_as<Real>(number));
    }
  }

  template <typename T>
  OPWRIGHT_INLINE static Float load(const T* source, int64_t count) {
    if constexpr (std::is_same_v<T, bool>) {
      Real lanes[kWidth] = {};
      for (int64_t lane = 0; lane < count; ++lane) {
        lanes[lane] = reinterpret_cast<const uint8_t*>(source)[lane];
      }
      return Float::loadu(lanes) != Float(0);
    } else if constexpr (std::is_same_v<T, Real>) {
      return Float::loadu(source, count);
    } else if (Float wide; count == kWidth) {
      at::vec::load_to_float(source, wide);  // half a register, with no detour through memory
      return wide;
    } else {
      return at::vec::convert<Real>(at::vec::Vectorized<T>::loadu(source, count));
    }
  }

  template <typename T>
  OPWRIGHT_INLINE static void store(T* target, Float value, int64_t count) {
    if constexpr (std::is_same_v<T, bool>) {
      std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t> lanes[kWidth];
      value.store(lanes);
      for (int64_t lane = 0; lane < count; ++lane) {
        reinterpret_cast<uint8_t*>(target)[lane] = lanes[lane] & 1;
      }
    } else if constexpr (std::is_same_v<T, Real>) {
      value.store(target, count);
    } else {
      at::vec::convert<T>(value).store(target, count);
    }
  }
};

template <typename Formula, typename Outputs = typename Formula::Outputs,
          typename Inputs = typename Formula::Inputs>
struct Loop;

template <typename Formula, typename... Out, typename... In>
struct Loop<Formula, Types<Out...>, Types<In...>> {
  using Real = typename Formula::Real;
  using Lanes = std::conditional_t<Formula::kVectorisable && sizeof(typename Formula::Element) >= 2,
                                   VectorLanes<Real>, ScalarLanes<Real>>;
  template <typename T>
  using Value = typename Lanes::template Value<T>;

  static constexpr c10::ScalarType kDTypes[] = {kDType<Out>..., kDType<In>...};
  static constexpr size_t kFirstInput = sizeof...(Out);

  static void run(const Operands& operands, int64_t count) {
    run(operands, count, std::index_sequence_for<Out...>{}, std::index_sequence_for<In...>{});
  }

  template <size_t... O, size_t... I>
  static void run(const Operands& operands, int64_t count, std::index_sequence<O...>,
                  std::index_sequence<I...>) {
    // Local copies, so that the compiler knows that no store changes them.
    const Formula formula(operands.attributes);
    char* const data[] = {operands.data[O]..., operands.data[kFirstInput + I]...};
    const std::tuple<Value<In>...> numbers{
        Lanes::template splat<In>(operands.numbers[kFirstInput + I])...};

    const auto step = [&](int64_t start, int64_t width) __attribute__((always_inline)) {
      std::tuple<Value<Out>...> results;
      formula.template apply<typename Lanes::Float, typename Lanes::Bool>(
          (data[kFirstInput + I]
               ? Lanes::load(reinterpret_cast<const In*>(data[kFirstInput + I]) + start, width)
               : std::get<I>(numbers))...,
          std::get<O>(results)...);
      ((data[O] ? Lanes::store(reinterpret_cast<Out*>(data[O]) + start, std::get<O>(results), width)
                : void()),
       ...);
    };

    int64_t start = 0;
    for (; start + Lanes::kWidth <= count; start += Lanes::kWidth) {
      step(start, Lanes::kWidth);
    }
    if constexpr (Lanes::kWidth > 1) {
      if (start < count) {
        step(start, count - start);
      }
    }
  }
};

template <typename Formula>
constexpr Kernel kernel() {
  return {kDType<typename Formula::Element>, Loop<Formula>::kDTypes, &Loop<Formula>::run, nullptr,
          nullptr};
}

}  // namespace opwright::cpu
