// How a CUDA thread finds, loads and stores its elements.
#pragma once

#include <cuda_runtime.h>
#include <opwright/dtypes.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace opwright::cuda {

// Adjacent elements that move in as few instructions as can be.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Aligned {
  T items[kCount];

  OPWRIGHT_INLINE static bool fits(const void* first) {
    return reinterpret_cast<uintptr_t>(first) % alignof(Aligned) == 0;
  }

  // A copy of the elements one by one would not always become one instruction.
  OPWRIGHT_INLINE static Aligned read(const void* first) {
    Aligned elements;
    const Words words = *static_cast<const Words*>(first);
    memcpy(static_cast<void*>(&elements), &words, sizeof(words));
    return elements;
  }

  OPWRIGHT_INLINE void write(void* first) const {
    Words words;
    memcpy(&words, this, sizeof(words));
    *static_cast<Words*>(first) = words;
  }

 private:
  static constexpr size_t kBytes = sizeof(T) * kCount;
  using Word = std::conditional_t<
      kBytes % 16 == 0, uint4,
      std::conditional_t<kBytes % 8 == 0, uint64_t,
                         std::conditional_t<kBytes % 4 == 0, uint32_t, uint8_t>>>;
  struct __attribute__((aligned(kBytes < 16 ? kBytes : 16), may_alias)) Words {
    Word words[kBytes / sizeof(Word)];
  };
};

// Divides by a fixed divisor with a multiply and a shift (Granlund and Montgomery, 1994).
// Both numbers are below 2^31.
struct Divider {
  uint32_t divisor = 1;
  uint32_t multiplier = 1;
  uint32_t shift = 0;

  Divider() = default;

  explicit Divider(uint32_t value) : divisor(value) {
    while ((uint64_t{1} << shift) < divisor) {
      ++shift;
    }
    multiplier = static_cast<uint32_t>((((uint64_t{1} << shift) - divisor) << 32) / divisor + 1);
  }

  OPWRIGHT_INLINE uint32_t divide(uint32_t value) const {
    return (static_cast<uint32_t>((uint64_t{value} * multiplier) >> 32) + value) >> shift;
  }
};

// Maps the index of a step, which is `width` elements of a row, to each operand's byte offset.
template <int kOperands>
struct Strides {
  // A kernel's parameters must fit in 4 KB.
  static constexpr int kMaxDims = std::min(25, 640 / (kOperands + 3));

  int ndim;
  Divider sizes[kMaxDims];
  uint32_t bytes[kMaxDims][kOperands];

  Strides(const Launch& launch, int width) : ndim(launch.ndim) {
    if (ndim > kMaxDims) {
      throw std::invalid_argument("the operands have too many strided dims; make them contiguous");
    }
    for (int dim = 0; dim < ndim; ++dim) {
      const int step = dim == 0 ? width : 1;
      sizes[dim] = Divider(static_cast<uint32_t>(launch.sizes[dim] / step));
      for (int operand = 0; operand < kOperands; ++operand) {
        bytes[dim][operand] =
            static_cast<uint32_t>(launch.strides[dim * kOperands + operand] * step);
      }
    }
  }

  OPWRIGHT_INLINE void add_offsets(uint32_t index, uint32_t (&offsets)[kOperands]) const {
    for (int dim = 0; dim < ndim; ++dim) {
      const uint32_t outer = sizes[dim].divide(index);
      const uint32_t position = index - outer * sizes[dim].divisor;
      for (int operand = 0; operand < kOperands; ++operand) {
        offsets[operand] += position * bytes[dim][operand];
      }
      index = outer;
    }
  }
};

// Other dtypes are rare here, so their switch stays out of line, away from the common case.

template <typename T>
C10_HOST_DEVICE __attribute__((noinline)) T load_converted(const char* source,
                                                           c10::ScalarType dtype) {
  return visit_dtype(
      dtype, [=](auto zero) { return cast<T>(*reinterpret_cast<const decltype(zero)*>(source)); });
}

template <typename T>
C10_HOST_DEVICE __attribute__((noinline)) void store_converted(char* target, c10::ScalarType dtype,
                                                               T value) {
  visit_dtype(dtype, [=](auto zero) {
    *reinterpret_cast<decltype(zero)*>(target) = cast<decltype(zero)>(value);
  });
}

template <typename T>
OPWRIGHT_INLINE Compute<T> load(const char* source, c10::ScalarType dtype) {
  return dtype == kDType<T> ? cast<Compute<T>>(*reinterpret_cast<const T*>(source))
                            : rounded<T>(load_converted<Compute<T>>(source, dtype));
}

template <typename T>
OPWRIGHT_INLINE void store(char* target, c10::ScalarType dtype, Compute<T> value) {
  if (dtype == kDType<T>) {
    *reinterpret_cast<T*>(target) = cast<T>(value);
  } else {
    store_converted(target, dtype, rounded<T>(value));
  }
}

}  // namespace opwright::cuda
