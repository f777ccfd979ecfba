// Runs a formula over rows of adjacent elements on the CPU. The runtime deals with other strides,
// and threads.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <opwright/look_ahead.h>
#include <opwright/math.h>
#include <opwright/vector_casts.h>
#include <opwright/vector_math.h>
#include <opwright/vector_skips.h>

#include <algorithm>
#include <cstring>
#include <tuple>
#include <utility>

namespace opwright::cpu {

// One element at a time. The compiler vectorises such loops over integers by itself.
template <typename Real>
struct ScalarLanes {
  using Float = Real;
  using Bool = bool;
  template <typename T>
  using Step = Compute<T>;
  static constexpr int64_t kWidth = 1;

  template <typename T>
  static Step<T> splat(const Number& number) {
    return number_as<Compute<T>>(number);
  }

  template <typename T>
  OPWRIGHT_INLINE static Step<T> repeat(const T* source) {
    return load(source);
  }

  OPWRIGHT_INLINE static void look_ahead(const void*) {}

  template <typename T>
  OPWRIGHT_INLINE static Step<T> load(const T* source) {
    return cast<Compute<T>>(*source);
  }

  template <typename T>
  OPWRIGHT_INLINE static void store(T* target, Step<T> value) {
    *target = cast<T>(value);
  }

  template <typename Function, typename... Operands>
  OPWRIGHT_INLINE static void apply(const Function& function, Operands&&... operands) {
    function(operands...);
  }
};

// Two SIMD registers of float or double at a time, which is one register of a half type.
template <typename Real>
struct VectorLanes {
  using Float = at::vec::Vectorized<Real>;
  using Bool = Float;
  struct Pair {
    Float low, high;
  };
  template <typename T>
  using Step = Pair;
  static constexpr int64_t kHalf = Float::size(), kWidth = 2 * kHalf;

  template <typename T>
  static Pair splat(const Number& number) {
    const Float value = std::is_same_v<T, bool> ? math::mask<Float>(number_as<bool>(number))
                                                : Float(number_as<Real>(number));
    return {value, value};
  }

  template <typename T>
  OPWRIGHT_INLINE static Pair repeat(const T* source) {
    const Float value(cast<Real>(*source));
    const Float lanes = std::is_same_v<T, bool> ? value != Float(0) : value;
    return {lanes, lanes};
  }

  template <typename T>
  OPWRIGHT_INLINE static void look_ahead(const T* place) {
    for (size_t line = 0; line < kWidth * sizeof(T); line += 64) {
      math::look_ahead(reinterpret_cast<const char*>(place) + line, math::kElementwiseLookAhead);
    }
  }

  template <typename T>
  OPWRIGHT_INLINE static Pair load(const T* source) {
    if constexpr (std::is_same_v<T, bool>) {
      Real lanes[kWidth];
      for (int64_t lane = 0; lane < kWidth; ++lane) {
        lanes[lane] = reinterpret_cast<const uint8_t*>(source)[lane];
      }
      return {Float::loadu(lanes) != Float(0), Float::loadu(lanes + kHalf) != Float(0)};
    } else if constexpr (std::is_same_v<T, Real>) {
      return {Float::loadu(source), Float::loadu(source + kHalf)};
    } else {
      Pair wide;
      at::vec::load_to_float(source, wide.low);
      at::vec::load_to_float(source + kHalf, wide.high);
      return wide;
    }
  }

  template <typename T>
  OPWRIGHT_INLINE static void store(T* target, const Pair& value) {
    if constexpr (std::is_same_v<T, bool>) {
      std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t> lanes[kWidth];
      value.low.store(lanes);
      value.high.store(lanes + kHalf);
      for (int64_t lane = 0; lane < kWidth; ++lane) {
        reinterpret_cast<uint8_t*>(target)[lane] = lanes[lane] & 1;
      }
    } else if constexpr (std::is_same_v<T, Real>) {
      value.low.store(target);
      value.high.store(target + kHalf);
    } else {
      at::vec::convert_from_float<T>(value.low, value.high).store(target);
    }
  }

  template <typename Function, typename... Operands>
  OPWRIGHT_INLINE static void apply(const Function& function, Operands&&... operands) {
    math::keep_branches();
    function(operands.low...);
    function(operands.high...);
  }
};

template <typename Formula, typename Outputs = typename Formula::Outputs,
          typename Inputs = typename Formula::Inputs,
          typename OutputIndices = decltype(indices(Outputs{})),
          typename InputIndices = decltype(indices(Inputs{}))>
struct Loop;

template <typename Formula, typename... Out, typename... In, size_t... O, size_t... I>
struct Loop<Formula, Types<Out...>, Types<In...>, std::index_sequence<O...>,
            std::index_sequence<I...>> {
  using Real = typename Formula::Real;
  using Lanes = std::conditional_t<Formula::kVectorisable && sizeof(typename Formula::Element) >= 2,
                                   VectorLanes<Real>, ScalarLanes<Real>>;
  template <typename T>
  using Step = typename Lanes::template Step<T>;

  static constexpr c10::ScalarType kDTypes[] = {kDType<Out>..., kDType<In>...};
  static constexpr size_t kSizes[] = {sizeof(Out)..., sizeof(In)...};
  static constexpr size_t kFirstInput = sizeof...(Out), kOperands = std::size(kSizes);

  // The columns are a multiple of the lanes' width. Only this function has the formula's code.
  __attribute__((noinline, noclone)) static void run_whole(const Operands& operands, Block block) {
    // Local copies, so that the compiler knows that no store changes them.
    const Formula formula(operands.attributes);
    std::tuple<Step<In>...> fixed{Lanes::template splat<In>(operands.numbers[kFirstInput + I])...};
    char* data[] = {operands.data[O]..., operands.data[kFirstInput + I]...};
    const bool repeats[] = {(block.repeated >> (kFirstInput + I) & 1) != 0 ...};
    const bool is_read[] = {(data[kFirstInput + I] && !repeats[I])...};
    // Less is likely to be in the cache already, where asking for it again only takes time.
    const bool is_large = block.rows * block.columns * kSizes[0] >= (1 << 20);
    [[maybe_unused]] math::Stretch stretch;
    while (true) {
      const std::tuple<const In*...> sources{reinterpret_cast<const In*>(data[kFirstInput + I])...};
      ((repeats[I] ? void(std::get<I>(fixed) = Lanes::repeat(std::get<I>(sources))) : void()), ...);
      const auto steps = [&](int64_t start, int64_t end,
                             auto... any_lane) __attribute__((always_inline)) {
        const auto apply = [&](auto&... values) __attribute__((always_inline)) {
          formula.template apply<typename Lanes::Float, typename Lanes::Bool>(values...,
                                                                              any_lane...);
        };
        for (; start < end; start += Lanes::kWidth) {
          if (is_large) {
            ((is_read[I] ? Lanes::look_ahead(std::get<I>(sources) + start) : void()), ...);
            ((data[O] ? Lanes::look_ahead(reinterpret_cast<Out*>(data[O]) + start) : void()), ...);
          }
          const std::tuple<Step<In>...> inputs{(C10_LIKELY(is_read[I])
                                                    ? Lanes::load(std::get<I>(sources) + start)
                                                    : std::get<I>(fixed))...};
          std::tuple<Step<Out>...> results;
          Lanes::apply(apply, std::get<I>(inputs)..., std::get<O>(results)...);
          ((sizeof...(O) == 1 || C10_LIKELY(data[O] != nullptr)
                ? Lanes::store(reinterpret_cast<Out*>(data[O]) + start, std::get<O>(results))
                : void()),
           ...);
        }
      };
      if constexpr (!math::kCanSkip<Formula>) {
        steps(0, block.columns);
      } else if constexpr (Lanes::kWidth == 1) {
        steps(0, block.columns, math::Skipper{stretch.skips});
      } else {
        for (int64_t start = 0, end; start < block.columns; start = end) {
          end = std::min(block.columns, start + stretch.left);
          stretch.has_tests ? steps(start, end, math::Skipper{stretch.skips}) : steps(start, end);
          stretch.advance(end - start, Lanes::kHalf);
        }
      }
      if (--block.rows == 0) {
        return;
      }
      ((data[O] += block.row_strides[O]), ...);
      ((data[kFirstInput + I] += block.row_strides[kFirstInput + I]), ...);
    }
  }

  // The last few elements of a row go through buffers of a whole step.
  static void run_rest(const Operands& operands, const Block& block, int64_t row, int64_t start) {
    alignas(64) char buffers[kOperands][Lanes::kWidth * sizeof(Real)] = {};
    char *data[kOperands] = {}, *places[kOperands] = {};
    const int64_t count = block.columns - start;
    for (size_t i = 0; i < kOperands; ++i) {
      if (operands.data[i] == nullptr) {
        continue;
      }
      data[i] = operands.data[i] + (row > 0 ? row * block.row_strides[i] : 0);
      if ((block.repeated >> i & 1) == 0) {
        places[i] = std::exchange(data[i], buffers[i]) + start * kSizes[i];
        std::memcpy(data[i], places[i], i < kFirstInput ? 0 : count * kSizes[i]);
      }
    }
    run_whole({data, operands.numbers, operands.attributes},
              {Lanes::kWidth, 1, nullptr, block.repeated});
    ((data[O] ? void(std::memcpy(places[O], data[O], count * kSizes[O])) : void()), ...);
  }

  static void run(const Operands& operands, const Block& block) {
    const int64_t whole = block.columns - block.columns % Lanes::kWidth;
    if (whole > 0) {
      run_whole(operands, {whole, block.rows, block.row_strides, block.repeated});
    }
    if constexpr (Lanes::kWidth > 1) {
      for (int64_t row = 0; whole < block.columns && row < block.rows; ++row) {
        run_rest(operands, block, row, whole);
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
