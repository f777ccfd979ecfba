// Copies a tensor to one whose dims lie in another order. torch does that on one thread, an
// element at a time.
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <utility>

#include "formula/grid.h"
#include "formula/operands.h"

namespace opwright {
namespace {

// The side of a square that is turned in the cache. A narrow tensor has longer pieces of its area.
constexpr int64_t kSide = 64, kArea = kSide * kSide;

// Part of a matrix, whose rows are dense.
struct Piece {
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

  // The source has `rows` of `columns`.
  static void turn(Piece target, Piece source, int64_t rows, int64_t columns) {
    const int64_t whole_rows = rows - rows % kCount, whole_columns = columns - columns % kCount;
    for (int64_t row = 0; row < whole_rows; row += kCount) {
      for (int64_t column = 0; column < whole_columns; column += kCount) {
        Block block;
#pragma GCC unroll 16
        for (int i = 0; i < kCount; ++i) {
          std::memcpy(&block[i], source.row(row + i) + column * sizeof(T), sizeof(Vector));
        }
        const char* const in_turn = source.row(row + column / kCount % kCount);
        __builtin_prefetch(in_turn + (columns + column) * sizeof(T));
        block = turned(block);
#pragma GCC unroll 16
        for (int i = 0; i < kCount; ++i) {
          std::memcpy(target.row(column + i) + row * sizeof(T), &block[i], sizeof(Vector));
        }
      }
    }
    const auto move = [=](int64_t row, int64_t column) {
      std::memcpy(target.row(column) + row * sizeof(T), source.row(row) + column * sizeof(T),
                  sizeof(T));
    };
    for (int64_t column = whole_columns; column < columns; ++column) {
#pragma GCC unroll 4
      for (int64_t row = 0; row < whole_rows; ++row) {
        move(row, column);
      }
    }
    for (int64_t row = whole_rows; row < rows; ++row) {
#pragma GCC unroll 4
      for (int64_t column = 0; column < columns; ++column) {
        move(row, column);
      }
    }
  }

  // Many lines of memory that lie a power of two apart push each other out of the cache. A target
  // with such rows is written one row after another.
  static void copy(Piece target, Piece source, int64_t rows, int64_t columns) {
    if (target.stride <= 512 || columns <= 8) {
      return turn(target, source, rows, columns);
    }
    alignas(64) char buffer[kArea * sizeof(T)];
    const Piece near{buffer, rows * static_cast<int64_t>(sizeof(T))};
    turn(near, source, rows, columns);
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t ahead = 0; ahead < near.stride; ahead += 64) {
        __builtin_prefetch(target.row(column + 8) + ahead, 1);
      }
      std::memcpy(target.row(column), near.row(column), near.stride);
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
  const auto step_of = [&](size_t dim) {
    const int64_t across = std::min(kSide, sizes[dim == 0 ? dense : 0]);
    return dim == 0 || dim == dense ? kArea / across / kSide * kSide : 1;
  };
  // A task is one piece. Those that follow each other continue the side with the shorter rows, or
  // else the source, so that its lines of memory are used whole.
  at::DimVector dims(sizes.size());
  std::iota(dims.begin(), dims.end(), 0);
  if (sizes[0] >= std::min(kSide, sizes[dense])) {
    std::sort(dims.begin(), dims.end(), [&](int64_t a, int64_t b) { return from[a] < from[b]; });
  }
  int64_t tasks = 1;
  for (const size_t dim : dims) {
    tasks *= at::divup(sizes[dim], step_of(dim));
  }
  const int64_t threads = source.numel() > at::internal::GRAIN_SIZE ? at::get_num_threads() : 1;
  share_tasks(tasks, threads, [&](int64_t first, int64_t end) {
    for (int64_t task = first; task < end; ++task) {
      Piece written{static_cast<char*>(both.data_ptr(0)), to[dense]};
      Piece read{static_cast<char*>(both.data_ptr(1)), from[0]};
      int64_t rest = task, rows = 0, columns = 0;
      for (const size_t dim : dims) {
        const int64_t count = at::divup(sizes[dim], step_of(dim)), at = rest % count * step_of(dim);
        rest /= count;
        written.first += at * to[dim];
        read.first += at * from[dim];
        if (step_of(dim) > 1) {
          (dim == 0 ? rows : columns) = std::min(step_of(dim), sizes[dim] - at);
        }
      }
      copy(written, read, rows, columns);
    }
  });
}

}  // namespace opwright
