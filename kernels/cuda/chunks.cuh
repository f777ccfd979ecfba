// Loops over rows, 128 bits at a time where they are aligned.
#pragma once

#include <cmath>

#include "cuda/blocks.cuh"
#include "extents.h"
#include "totals.h"

namespace kernels {

template <typename T>
inline constexpr int kLanes = 16 / sizeof(T);

// Up to kLanes<T> adjacent elements of a row, as they are stored.
template <typename T, int kCount = kLanes<T>>
struct alignas(16) Chunk {
  T items[kCount];

  __device__ Acc<T> operator[](int lane) const { return items[lane]; }
};

// Where a chunk lies in its row.
template <typename T>
struct Span {
  int64_t start;
  int64_t left;  // the elements from `start` to the row's end

  __device__ bool is_whole(const void* address) const {
    return left >= kLanes<T> && reinterpret_cast<uintptr_t>(address) % 16 == 0;
  }

  template <typename Body>
  __device__ void for_each_lane(const Body& body) const {
#pragma unroll
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (lane < left) {
        body(lane);
      }
    }
  }

  template <typename Stored>
  __device__ Chunk<Stored, kLanes<T>> load(const Stored* row) const {
    if (is_whole(row + start)) {
      return *reinterpret_cast<const Chunk<Stored, kLanes<T>>*>(row + start);
    }
    Chunk<Stored, kLanes<T>> chunk{};
    for_each_lane([&](int lane) { chunk.items[lane] = row[start + lane]; });
    return chunk;
  }

  // Stores `value(lane)` in each place.
  template <typename Value>
  __device__ void store(T* row, const Value& value) const {
    Chunk<T> chunk{};
    for_each_lane([&](int lane) { chunk.items[lane] = static_cast<T>(value(lane)); });
    if (is_whole(row + start)) {
      *reinterpret_cast<Chunk<T>*>(row + start) = chunk;
    } else {
      for_each_lane([&](int lane) { row[start + lane] = chunk.items[lane]; });
    }
  }
};

// Shares a row among the threads of a block.
template <typename T, typename Body>
__device__ void for_each_span(Block block, int64_t size, const Body& body) {
  for (int64_t i = block.thread() * kLanes<T>; i < size; i += Block::kThreads * kLanes<T>) {
    body(Span<T>{i, size - i});
  }
}

struct Add {
  template <typename Real>
  __device__ Real operator()(Real a, Real b) const {
    return a + b;
  }
};

// The sum of `term(element)` over a row.
template <typename T, typename Term>
__device__ Acc<T> row_sum(Block block, const T* row, int64_t size, const Term& term) {
  Total<Acc<T>> total;
  for_each_span<T>(block, size, [&](Span<T> span) {
    const Chunk<T> values = span.load(row);
    span.for_each_lane([&](int lane) { total += term(values[lane]); });
  });
  return block.reduce(total.value(), Add());
}

}  // namespace kernels
