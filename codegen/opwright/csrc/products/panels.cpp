// A thread copies a block of `b` into panels, which stay in its L2 cache while the rows of `a` pass
// by. The sums for a few rows and one panel fill the registers.
#include "products/panels.h"

#ifdef __x86_64__
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/record_function.h>

#include <array>
#include <memory>
#include <numeric>

#include "formula/grid.h"
#include "products/panel_vectors.h"
#include "tensors/squares.h"

namespace opwright {
namespace panels {
namespace {

// The rows of `a` whose sums are in registers, and those that are copied together if they must be.
constexpr int64_t kRows = 6, kCopiedRows = 8 * kRows;
constexpr int64_t kLeastSide = 16;
// To copy a block takes as long as to multiply so many rows by it.
constexpr int64_t kRowsACopy = 32;
constexpr int64_t kLeastWorkAThread = 1 << 19;

// Its rows or its columns are dense.
struct Matrix {
  char* first;
  int64_t rows, columns;
  int64_t down, across;  // in bytes
  c10::ScalarType dtype;

  static Matrix of(const at::Tensor& x, int64_t sample) {
    const int64_t bytes = x.element_size(), start = x.dim() == 3 ? sample * x.stride(0) : 0;
    char* const data = static_cast<char*>(const_cast<void*>(x.const_data_ptr()));
    return {data + start * bytes, x.size(-2),           x.size(-1),
            x.stride(-2) * bytes, x.stride(-1) * bytes, x.scalar_type()};
  }

  bool has_dense_rows() const { return across == static_cast<int64_t>(c10::elementSize(dtype)); }
  char* at(int64_t row, int64_t column) const { return first + row * down + column * across; }
  Matrix turned() const { return {first, columns, rows, across, down, dtype}; }

  // At most `count` of them.
  Matrix rows_from(int64_t row, int64_t count) const {
    return {at(row, 0), std::min(count, rows - row), columns, down, across, dtype};
  }
  Matrix columns_from(int64_t column, int64_t count) const {
    return turned().rows_from(column, count).turned();
  }
};

// The size of nearly equal parts, which is a multiple of `unit`.
int64_t part_of(int64_t size, int64_t parts, int64_t unit) {
  return at::divup(at::divup(size, parts), unit) * unit;
}

// The work of one thread. All of it is inlined into a function that has the instruction set.
template <typename Set>
class Product {
 public:
  C10_ALWAYS_INLINE static void run(const Matrix& a, const Matrix& b, const Matrix& c, bool adds) {
    thread_local const std::unique_ptr<Room> room(new Room);
    const int64_t terms = part_of(b.rows, at::divup(b.rows, Set::kTerms), kLanes),
                  most_columns = Set::kBlock / terms / kPanel * kPanel,
                  columns = part_of(b.columns, at::divup(b.columns, most_columns), kPanel);
    const Copy panels{room->b, kPanel, terms * kPanel}, rows{room->a, terms, kPanel};
    for (int64_t column = 0; column < b.columns; column += columns) {
      for (int64_t term = 0; term < b.rows; term += terms) {
        copy(b.rows_from(term, terms).columns_from(column, columns), panels);
        for (int64_t row = 0; row < a.rows; row += kCopiedRows) {
          Matrix own = a.rows_from(row, kCopiedRows).columns_from(term, terms);
          if (own.dtype != at::kFloat || !own.has_dense_rows()) {
            copy(own, rows);
            own = {
                reinterpret_cast<char*>(room->a), own.rows, own.columns, 4 * terms, 4, at::kFloat};
          }
          const Matrix results = c.rows_from(row, kCopiedRows).columns_from(column, columns);
          multiply_block(own, panels, results, adds || term > 0);
        }
      }
    }
  }

 private:
  using Vector = typename Set::Vector;
  static constexpr int64_t kLanes = Set::kLanes, kPanel = Set::kVectorsAPanel * kLanes;

  struct alignas(64) Room {
    float a[kCopiedRows * Set::kTerms], b[Set::kBlock];
  };

  // Floats, with room for whole squares of `kLanes`.
  struct Copy {
    float* first;
    int64_t row_stride, panel_stride;

    float* at(int64_t row, uint64_t column) const {
      return first + row * row_stride + column / kPanel * panel_stride + column % kPanel;
    }
  };

  template <c10::ScalarType kDtype>
  C10_ALWAYS_INLINE static void copy_as(Matrix source, Copy target) {
    if (source.has_dense_rows()) {
      for (int64_t row = 0; row < source.rows; ++row) {
        for (int64_t column = 0; column < source.columns; column += kLanes) {
          __builtin_prefetch(source.at(row + 8, column));
          Vector own;
          Set::template load<kDtype>(own, source.at(row, column), source.columns - column);
          Set::store(target.at(row, column), kLanes, own);
        }
      }
      return;
    }
    for (int64_t column = 0; column < source.columns; column += kLanes) {
      for (int64_t row = 0; row < source.rows; row += kLanes) {
        Vector square[kLanes];
#pragma GCC unroll 16
        for (int64_t i = 0; i < kLanes; ++i) {
          __builtin_prefetch(source.at(row, column + kLanes + i), 0, 2);
          const char* const first = source.at(row, std::min(column + i, source.columns - 1));
          Set::template load<kDtype>(square[i], first, source.rows - row);
        }
        Square<int32_t, sizeof(Vector)>::turn(
            {reinterpret_cast<char*>(target.at(row, column)), target.row_stride * 4},
            {reinterpret_cast<char*>(square), sizeof(Vector)});
      }
    }
  }

  C10_ALWAYS_INLINE static void copy(const Matrix& source, const Copy& target) {
    source.dtype == at::kFloat  ? copy_as<at::kFloat>(source, target)
    : source.dtype == at::kHalf ? copy_as<at::kHalf>(source, target)
                                : copy_as<at::kBFloat16>(source, target);
  }

  // `c` has up to `kRows` rows, and columns for the last of `kVectors`.
  template <int kVectors>
  C10_ALWAYS_INLINE static void multiply_panel(const float* const* rows, int64_t terms,
                                               const float* panel, const Matrix c, bool adds) {
    if constexpr (kVectors > 1) {
      if (C10_UNLIKELY(c.columns <= (kVectors - 1) * kLanes)) {
        return multiply_panel<kVectors - 1>(rows, terms, panel, c, adds);
      }
    }
    Vector sums[kRows][kVectors] = {};
#pragma GCC unroll 6
    for (int64_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (uint64_t byte = 0; byte < sizeof(sums[0]); byte += 64) {
        __builtin_prefetch(c.at(row, 0) + byte, 1);
      }
    }
    for (int64_t term = 0; term < terms; ++term, panel += kPanel) {
#pragma GCC unroll 6
      for (int64_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
        for (int i = 0; i < kVectors; ++i) {
          Set::add_product(sums[row][i], rows[row][term], panel + i * kLanes);
        }
      }
    }
#pragma GCC unroll 6
    for (int64_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        if (row < c.rows) {
          char* const place = c.at(row, 0) + sizeof(Vector) * i;
          const int64_t count = i == kVectors - 1 ? c.columns - i * kLanes : kLanes;
          Vector sum = sums[row][i], old;
          if (adds) {
            Set::template load<at::kFloat>(old, place, count);
            sum += old;
          }
          Set::store(place, count, sum);
        }
      }
    }
  }

  // `a` has dense rows of floats. Its last row stands in for those that a group lacks.
  C10_ALWAYS_INLINE static void multiply_block(const Matrix a, const Copy b, const Matrix c,
                                               bool adds) {
    for (int64_t row = 0; row < a.rows; row += kRows) {
      const float* rows[kRows];
#pragma GCC unroll 6
      for (int64_t i = 0; i < kRows; ++i) {
        rows[i] = reinterpret_cast<const float*>(a.at(std::min(row + i, a.rows - 1), 0));
      }
      for (int64_t column = 0; column < c.columns; column += kPanel) {
        const Matrix own = c.rows_from(row, kRows).columns_from(column, kPanel);
        multiply_panel<Set::kVectorsAPanel>(rows, a.columns, b.at(0, column), own, adds);
      }
    }
  }
};

OPWRIGHT_AVX512 __attribute__((flatten)) void multiply_with_avx512(const Matrix& a, const Matrix& b,
                                                                   const Matrix& c, bool adds) {
  Product<Avx512>::run(a, b, c, adds);
}

OPWRIGHT_AVX2 __attribute__((flatten)) void multiply_with_avx2(const Matrix& a, const Matrix& b,
                                                               const Matrix& c, bool adds) {
  Product<Avx2>::run(a, b, c, adds);
}

// Returns the rows and the columns of the result that each thread takes.
std::pair<int64_t, int64_t> share_of(const Matrix& c, int64_t threads) {
  const auto time = [](const auto& share) {
    return (share.first + kRowsACopy) * (share.second + kLeastSide);
  };
  std::pair best{c.rows, c.columns};
  for (int64_t down = 1; down <= threads; ++down) {
    const std::pair own{part_of(c.rows, down, kRows),
                        part_of(c.columns, threads / down, kLeastSide)};
    best = time(own) < time(best) ? own : best;
  }
  return best;
}

std::array<Matrix, 3> with_dense_results(const Matrix& a, const Matrix& b, const Matrix& c) {
  return c.has_dense_rows() ? std::array{a, b, c} : std::array{b.turned(), a.turned(), c.turned()};
}

bool is_readable(const at::Tensor& x) {
  const c10::ScalarType dtype = x.scalar_type();
  return (dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16) &&
         std::min(x.size(-2), x.size(-1)) >= kLeastSide && (x.stride(-2) == 1 || x.stride(-1) == 1);
}

}  // namespace
}  // namespace panels

bool suits_panels(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c) {
  using panels::is_readable;
  static const bool is_faster =
      __builtin_cpu_is("amd") && at::get_cpu_capability().substr(0, 3) == "AVX";
  return is_faster && c.is_cpu() && c.scalar_type() == at::kFloat && is_readable(a) &&
         is_readable(b) && is_readable(c);
}

void multiply_in_panels(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c, bool adds) {
  using namespace panels;
  RECORD_FUNCTION("opwright::multiply_in_panels", std::vector<c10::IValue>({a, b}));
  static const auto multiply_alone =
      at::get_cpu_capability() == "AVX512" ? multiply_with_avx512 : multiply_with_avx2;
  const auto of_sample = [&](int64_t sample) {
    return with_dense_results(Matrix::of(a, sample), Matrix::of(b, sample), Matrix::of(c, sample));
  };
  const int64_t batch = c.dim() == 3 ? c.size(0) : 1;
  const int64_t threads = std::clamp<int64_t>(c.numel() * a.size(-1) / kLeastWorkAThread, 1,
                                              at::in_parallel_region() ? 1 : at::get_num_threads());
  const Matrix first = of_sample(0)[2];
  const auto share = share_of(first, batch >= 4 * threads ? 1 : threads / std::gcd(batch, threads));
  const int64_t rows = share.first, columns = share.second;
  const int64_t down = at::divup(first.rows, rows), across = at::divup(first.columns, columns);
  share_tasks(batch * down * across, threads, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const auto [left, right, result] = of_sample(task / (down * across));
      const int64_t row = task / across % down * rows, column = task % across * columns;
      multiply_alone(left.rows_from(row, rows), right.columns_from(column, columns),
                     result.rows_from(row, rows).columns_from(column, columns), adds);
    }
  });
}

}  // namespace opwright
#else
namespace opwright {

bool suits_panels(const at::Tensor&, const at::Tensor&, const at::Tensor&) { return false; }

void multiply_in_panels(const at::Tensor&, const at::Tensor&, const at::Tensor&, bool) {}

}  // namespace opwright
#endif
