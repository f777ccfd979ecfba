// Transposes a square of elements in vector registers.
#pragma once

#include <c10/macros/Macros.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

namespace opwright {

// Part of a matrix, whose rows are dense.
struct Piece {
  char* first;
  int64_t stride;

  char* row(int64_t number) const { return first + number * stride; }
  Piece at(int64_t number, int64_t bytes) const { return {row(number) + bytes, stride}; }
};

template <typename T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};

// Vectors come by reference, since these functions serve several instruction sets.
template <int... kSources, typename V>
C10_ALWAYS_INLINE void shuffle(V& result, const V& a, const V& b) {
#ifdef __clang__
  result = __builtin_shufflevector(a, b, kSources...);
#else
  result = __builtin_shuffle(a, b, V{kSources...});
#endif
}

// A square whose rows are vectors. Shuffles are cheap within a *part* of 16 bytes, so it first
// turns each smaller square that those form, and then moves whole parts.
template <typename T, int kBytes>
struct Square {
  static constexpr int kLanes = kBytes / sizeof(T), kCount = 16 / sizeof(T), kParts = kBytes / 16;
  using Vector = typename VectorOf<T, kBytes>::type;
  using Words = typename VectorOf<int64_t, kBytes>::type;

  template <int... k>
  C10_ALWAYS_INLINE static void turn_parts(Vector* rows, std::integer_sequence<int, k...>) {
#pragma GCC unroll 4
    for (int round = 1; round < kCount; round *= 2) {
      Vector old[kCount];
      std::memcpy(old, rows, sizeof(old));
#pragma GCC unroll 8
      for (int i = 0; i < kCount / 2; ++i) {
        const Vector &a = old[i], &b = old[kCount / 2 + i];
        shuffle<(k % 2 * kLanes + k - k % kCount + k % kCount / 2)...>(rows[2 * i], a, b);
        shuffle<(k % 2 * kLanes + k - k % kCount + (k % kCount + kCount) / 2)...>(rows[2 * i + 1],
                                                                                  a, b);
      }
    }
  }

  template <int... k>
  C10_ALWAYS_INLINE static void move_parts(Words* rows, std::integer_sequence<int, k...>) {
#pragma GCC unroll 2
    for (int round = 1; round < kParts; round *= 2) {
      Words old[kParts];
      std::memcpy(old, rows, sizeof(old));
#pragma GCC unroll 2
      for (int i = 0; i < kParts / 2; ++i) {
        shuffle<(2 * k - k % 2)...>(rows[i], old[2 * i], old[2 * i + 1]);
        shuffle<(2 * k - k % 2 + 2)...>(rows[kParts / 2 + i], old[2 * i], old[2 * i + 1]);
      }
    }
  }

  C10_ALWAYS_INLINE static void turn(Piece target, Piece source) {
    Vector rows[kParts][kCount];
#pragma GCC unroll 4
    for (int part = 0; part < kParts; ++part) {
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) {
        std::memcpy(&rows[part][i], source.row(part * kCount + i), kBytes);
      }
      turn_parts(rows[part], std::make_integer_sequence<int, kLanes>());
    }
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) {
      Words own[kParts];
#pragma GCC unroll 4
      for (int part = 0; part < kParts; ++part) {
        own[part] = reinterpret_cast<Words>(rows[part][i]);
      }
      move_parts(own, std::make_integer_sequence<int, kBytes / 8>());
#pragma GCC unroll 4
      for (int part = 0; part < kParts; ++part) {
        std::memcpy(target.row(part * kCount + i), &own[part], kBytes);
      }
    }
  }

  // The source has `rows` of `columns`. The last square along a side overlaps the one before it.
  C10_ALWAYS_INLINE static void cover(Piece target, Piece source, int64_t rows, int64_t columns) {
    for (int64_t across = 0; across < columns; across += kLanes) {
      for (int64_t down = 0; down < rows; down += kLanes) {
        const int64_t row = std::min(down, rows - kLanes),
                      column = std::min(across, columns - kLanes);
        turn(target.at(column, row * sizeof(T)), source.at(row, column * sizeof(T)));
      }
    }
  }
};

}  // namespace opwright
