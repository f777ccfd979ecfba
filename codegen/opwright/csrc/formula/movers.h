// Copies blocks of elements between any strides and dtypes.
#pragma once

#include <opwright/dtypes.h>

#include <algorithm>
#include <cstring>

#include "shared.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

constexpr int64_t kBlockElements = 2048;

struct alignas(64) Buffer {
  char bytes[kBlockElements * sizeof(c10::complex<double>)];
};

struct View {
  char* data;
  int64_t column_stride;
  int64_t row_stride;

  View at(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, column_stride, row_stride};
  }
};

struct Extent {
  int64_t columns;
  int64_t rows;
};

using Copy = void (*)(View target, View source, Extent extent);

inline View dense_view(Buffer& buffer, int64_t element_size, Extent extent) {
  return {buffer.bytes, element_size, element_size * extent.columns};
}

// The lanes of `a` and then `b` that have these numbers.
template <int... kLanes, typename Vector>
Vector shuffled(Vector a, Vector b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLanes...);
#else
  return __builtin_shuffle(a, b, Vector{kLanes...});
#endif
}

// Squares of 4 by 4, which the compiler turns in registers. Each line of `source` is read at once.
template <typename T>
void copy_transposed(View target, View source, Extent extent) {
  using Four __attribute__((vector_size(4 * sizeof(T)))) = T;
  for (int64_t column = 0; column < extent.columns; column += 4) {
    for (int64_t row = 0; row < extent.rows; row += 4) {
      Four in[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        std::memcpy(&in[i], source.data + (column + i) * source.column_stride + row * sizeof(T),
                    sizeof(Four));
      }
      const Four low[] = {shuffled<0, 4, 1, 5>(in[0], in[1]), shuffled<0, 4, 1, 5>(in[2], in[3])};
      const Four high[] = {shuffled<2, 6, 3, 7>(in[0], in[1]), shuffled<2, 6, 3, 7>(in[2], in[3])};
      const Four out[] = {
          shuffled<0, 1, 4, 5>(low[0], low[1]), shuffled<2, 3, 6, 7>(low[0], low[1]),
          shuffled<0, 1, 4, 5>(high[0], high[1]), shuffled<2, 3, 6, 7>(high[0], high[1])};
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        std::memcpy(target.data + (row + i) * target.row_stride + column * sizeof(T), &out[i],
                    sizeof(Four));
      }
    }
  }
}

template <typename To, typename From>
void copy_elements(View target, View source, Extent extent) {
  constexpr bool kWorthVectorising = !kIsComplex<To> && !kIsComplex<From> && sizeof(To) > 1;
  if constexpr (std::is_same_v<To, From> &&
                (std::is_same_v<To, uint16_t> || std::is_same_v<To, uint32_t>)) {
    if (source.row_stride == sizeof(To) && target.column_stride == sizeof(To) &&
        extent.rows % 4 == 0 && extent.columns % 4 == 0) {
      return copy_transposed<To>(target, source, extent);
    }
  }
  for (int64_t row = 0; row < extent.rows; ++row) {
    char* to = target.data + row * target.row_stride;
    const char* from = source.data + row * source.row_stride;
    const auto copy_row = [&](int64_t to_stride, int64_t from_stride) {
      for (int64_t column = 0; column < extent.columns; ++column) {
        *reinterpret_cast<To*>(to + column * to_stride) =
            cast<To>(*reinterpret_cast<const From*>(from + column * from_stride));
      }
    };
    const bool dense_target = kWorthVectorising && target.column_stride == sizeof(To);
    if (dense_target && source.column_stride == sizeof(From)) {
      copy_row(sizeof(To), sizeof(From));
    } else if (std::is_same_v<To, From> && dense_target && source.column_stride == 0) {
      std::fill_n(reinterpret_cast<To*>(to), extent.columns,
                  cast<To>(*reinterpret_cast<const From*>(from)));
    } else {
      copy_row(target.column_stride, source.column_stride);
    }
  }
}

inline Copy plain_copy(size_t element_size) {
  switch (element_size) {
    case 1:
      return copy_elements<uint8_t, uint8_t>;
    case 2:
      return copy_elements<uint16_t, uint16_t>;
    case 4:
      return copy_elements<uint32_t, uint32_t>;
    case 8:
      return copy_elements<uint64_t, uint64_t>;
    default:
      return copy_elements<c10::complex<double>, c10::complex<double>>;
  }
}

// Copies a block in one step, or converts it in two by way of a third dtype.
struct Mover {
  Copy first = nullptr;
  Copy second = nullptr;
  int64_t waypoint_size = 0;

  explicit operator bool() const { return first != nullptr; }

  void operator()(View target, View source, Extent extent) const {
    if (second == nullptr) {
      return first(target, source, extent);
    }
    Buffer buffer;
    const View between = dense_view(buffer, waypoint_size, extent);
    first(between, source, extent);
    second(target, between, extent);
  }
};

}  // namespace opwright
OPWRIGHT_END_SHARED
