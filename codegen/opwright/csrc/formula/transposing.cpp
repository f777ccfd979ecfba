// Copies a tensor to one whose dims lie in another order. torch does that on one thread, an
// element at a time.
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include <array>
#include <cstring>
#include <utility>

#include "formula/grid.h"
#include "formula/operands.h"

namespace opwright {
namespace {

// The side of a square that is turned in the cache.
constexpr int64_t kSide = 64;

// Part of a matrix, whose rows are dense.
struct Square {
  char* first;
  int64_t stride;
  char* row(int64_t number) const { return first + number * stride; }
};

template <typename T>
struct VectorOf {
  typedef T type __attribute__((vector_size(16)));
};

template <typename T>
struct Turning {
  static constexpr int kCount = 16 / sizeof(T);
  using Vector = typename VectorOf<T>::type;
  using Block = std::array<Vector, kCount>;

  template <int kFirst, int... kLane>
  static Vector interleaved(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
    return Vector{(kLane % 2 ? b : a)[kFirst + kLane / 2]...};
  }

  template <int kRounds = kCount / 2>
  C10_ALWAYS_INLINE static Block turned(const Block& rows) {
    if constexpr (kRounds == 0) {
      return rows;
    } else {
      constexpr auto kLanes = std::make_integer_sequence<int, kCount>();
      Block next;
#pragma GCC unroll 8
      for (int i = 0; i < kCount / 2; ++i) {
        next[2 * i] = interleaved<0>(rows[i], rows[kCount / 2 + i], kLanes);
        next[2 * i + 1] = interleaved<kCount / 2>(rows[i], rows[kCount / 2 + i], kLanes);
      }
      return turned<kRounds / 2>(next);
    }
  }

  // The source has `rows` of `columns`. Each side is walked row by row, since lines of memory that
  // are a power of two apart push each other out of the cache.
  static void copy(Square target, Square source, int64_t rows, int64_t columns) {
    alignas(64) T buffer[kSide][kSide];
    const int64_t whole_rows = rows - rows % kCount, whole_columns = columns - columns % kCount;
    for (int64_t row = 0; row < whole_rows; row += kCount) {
      for (int64_t column = 0; column < whole_columns; column += kCount) {
        Block block;
#pragma GCC unroll 16
        for (int i = 0; i < kCount; ++i) {
          std::memcpy(&block[i], source.row(row + i) + column * sizeof(T), sizeof(Vector));
        }
        __builtin_prefetch(source.row(row + column / kCount % kCount) +
                           (kSide + column) * sizeof(T));
        block = turned(block);
#pragma GCC unroll 16
        for (int i = 0; i < kCount; ++i) {
          std::memcpy(&buffer[column + i][row], &block[i], sizeof(Vector));
        }
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
        std::memcpy(&buffer[column][row], source.row(row) + column * sizeof(T), sizeof(T));
      }
    }
    for (int64_t column = 0; column < columns; ++column) {
      for (size_t ahead = 0; ahead < sizeof(buffer[0]); ahead += 64) {
        __builtin_prefetch(target.row(column + 8) + ahead, 1);
      }
      std::memcpy(target.row(column), buffer[column], rows * sizeof(T));
    }
  }
};

}  // namespace

void copy_across(const at::Tensor& target, const at::Tensor& source) {
  const at::TensorIterator both = at::TensorIteratorConfig()
                                      .set_check_mem_overlap(false)
                                      .add_output(target)
                                      .add_const_input(source)
                                      .build();
  const c10::IntArrayRef sizes = both.shape(), to = both.strides(0), from = both.strides(1);
  const int64_t bytes = source.element_size();
  const size_t dense = std::find(from.begin(), from.end(), bytes) - from.begin();
  if (dense == 0 || dense == sizes.size() || to[0] != bytes) {
    target.copy_(source);
    return;
  }
  const auto copy = bytes == 1   ? Turning<int8_t>::copy
                    : bytes == 2 ? Turning<int16_t>::copy
                    : bytes == 4 ? Turning<int32_t>::copy
                                 : Turning<int64_t>::copy;
  // A task is one square. Those that follow each other continue the rows of the source.
  at::DimVector dims{static_cast<int64_t>(dense)};
  int64_t tasks = 1;
  const auto step_of = [&](size_t dim) { return dim == 0 || dim == dense ? kSide : 1; };
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    dims.append(dim != dense, dim);
    tasks *= at::divup(sizes[dim], step_of(dim));
  }
  const int64_t threads = source.numel() > at::internal::GRAIN_SIZE ? at::get_num_threads() : 1;
  share_tasks(tasks, threads, [&](int64_t first, int64_t end) {
    for (int64_t task = first; task < end; ++task) {
      Square written{static_cast<char*>(both.data_ptr(0)), to[dense]};
      Square read{static_cast<char*>(both.data_ptr(1)), from[0]};
      int64_t rest = task, rows = 0, columns = 0;
      for (const size_t dim : dims) {
        const int64_t count = at::divup(sizes[dim], step_of(dim)), at = rest % count * step_of(dim);
        rest /= count;
        written.first += at * to[dim];
        read.first += at * from[dim];
        if (step_of(dim) > 1) {
          (dim == 0 ? rows : columns) = std::min(kSide, sizes[dim] - at);
        }
      }
      copy(written, read, rows, columns);
    }
  });
}

}  // namespace opwright
