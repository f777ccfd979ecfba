// Copies a tensor to one whose dims lie in another order. torch does that on one thread, an
// element at a time.
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/Version.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "formula/grid.h"
#include "formula/operands.h"
#include "tensors/memory.h"
#include "tensors/squares.h"

namespace opwright {
namespace {

// The side of a piece, which is one task. A narrow tensor has longer pieces of that area.
constexpr int64_t kSide = 128, kArea = kSide * kSide;

#ifdef __x86_64__
template <typename T>
__attribute__((target("avx512bw"))) void turn_with_avx512(Piece target, Piece source, int64_t rows,
                                                          int64_t columns) {
  Square<T, 64>::cover(target, source, rows, columns);
}

template <typename T>
__attribute__((target("avx2"))) void turn_with_avx2(Piece target, Piece source, int64_t rows,
                                                    int64_t columns) {
  Square<T, 32>::cover(target, source, rows, columns);
}

// For a side of `kCount`, whose short rows have no gaps. The compiler finds the shuffles.
template <typename T, int kCount>
__attribute__((target("avx2"))) bool turn_narrow(Piece target, Piece source, int64_t rows,
                                                 int64_t columns) {
  if (columns == kCount && source.stride == kCount * sizeof(T)) {
    for (int64_t i = 0; i < rows; ++i) {
#pragma GCC unroll 4
      for (int k = 0; k < kCount; ++k) {
        reinterpret_cast<T*>(target.row(k))[i] = reinterpret_cast<T*>(source.first)[i * kCount + k];
      }
    }
    return true;
  }
  if (rows == kCount && target.stride == kCount * sizeof(T)) {
    for (int64_t i = 0; i < columns; ++i) {
#pragma GCC unroll 4
      for (int k = 0; k < kCount; ++k) {
        reinterpret_cast<T*>(target.first)[i * kCount + k] = reinterpret_cast<T*>(source.row(k))[i];
      }
    }
    return true;
  }
  return false;
}
#endif

template <typename T>
void turn(Piece target, Piece source, int64_t rows, int64_t columns) {
  const int64_t narrow = std::min(rows, columns) * sizeof(T);
#ifdef __x86_64__
  static const std::string capability = at::get_cpu_capability();
  static const bool has_avx512 = capability == "AVX512",
                    has_avx2 = has_avx512 || capability == "AVX2";
  // Other sizes are too rare for their build time.
  if constexpr (sizeof(T) == 2 || sizeof(T) == 4) {
    if (narrow >= 64 && has_avx512) {
      return turn_with_avx512<T>(target, source, rows, columns);
    }
    if (narrow >= 32 && has_avx2) {
      return turn_with_avx2<T>(target, source, rows, columns);
    }
    if (has_avx2 && (turn_narrow<T, 2>(target, source, rows, columns) ||
                     turn_narrow<T, 3>(target, source, rows, columns) ||
                     turn_narrow<T, 4>(target, source, rows, columns))) {
      return;
    }
  }
#endif
  if (narrow >= 16) {
    return Square<T, 16>::cover(target, source, rows, columns);
  }
  const bool is_tall = rows > columns;
  const int64_t length = std::max(rows, columns);
  const int64_t to = is_tall ? sizeof(T) : target.stride,
                from = is_tall ? source.stride : sizeof(T);
  for (int64_t line = 0; line < std::min(rows, columns); ++line) {
    char* const written = is_tall ? target.row(line) : target.first + line * sizeof(T);
    const char* const read = is_tall ? source.first + line * sizeof(T) : source.row(line);
#pragma GCC unroll 4
    for (int64_t i = 0; i < length; ++i) {
      std::memcpy(written + i * to, read + i * from, sizeof(T));
    }
  }
}

// A side of a few elements fills no vector, but a third dim may continue it in its own tensor.
// Returns memory in which that dim continues it too, and the `wide` side is dense.
std::optional<at::Tensor> room_between(const at::Tensor& own, size_t narrow, size_t wide) {
  const c10::IntArrayRef sizes = own.sizes(), steps = own.strides();
  const size_t next = std::find(steps.begin(), steps.end(), sizes[narrow]) - steps.begin();
  const auto fills_vector = [&](int64_t count) { return count * own.element_size() >= 16; };
  if (next == sizes.size() || next == wide || fills_vector(sizes[narrow]) ||
      !fills_vector(sizes[narrow] * sizes[next]) || !fills_vector(sizes[wide])) {
    return std::nullopt;
  }
  at::DimVector strides(sizes.size());
  int64_t step = 1;
  for (const size_t dim : {wide, narrow, next}) {
    strides[dim] = std::exchange(step, step * sizes[dim]);
  }
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    strides[dim] = strides[dim] ? strides[dim] : std::exchange(step, step * sizes[dim]);
  }
  return empty_on_cpu(sizes, strides, own.scalar_type());
}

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
  const auto as_walked = [&](const at::Tensor& tensor, c10::IntArrayRef in_bytes) {
    at::DimVector strides(in_bytes);
    std::for_each(strides.begin(), strides.end(), [&](int64_t& each) { each /= bytes; });
    return tensor.as_strided(sizes, strides);
  };
  if (sizes.size() > 2 && std::min(sizes[0], sizes[dense]) * bytes < 16) {
    const at::Tensor written = as_walked(target, to), read = as_walked(source, from);
    const bool reads_few = sizes[dense] < sizes[0];
    if (const auto room =
            reads_few ? room_between(read, dense, 0) : room_between(written, 0, dense)) {
      copy_across(*room, read);
      return copy_across(written, *room);
    }
  }
  const auto copy = bytes == 1   ? turn<int8_t>
                    : bytes == 2 ? turn<int16_t>
                    : bytes == 4 ? turn<int32_t>
                                 : turn<int64_t>;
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
