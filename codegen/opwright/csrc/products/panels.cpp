// A thread copies a block of `b` into panels, which stay in its L2 cache while the rows of `a` pass
// by. The sums for a few rows and one panel fill the registers.
#include "products/panels.h"

#ifdef __x86_64__
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/record_function.h>
#include <immintrin.h>

#include <array>
#include <memory>
#include <numeric>

#include "formula/grid.h"
#include "tensors/squares.h"

#define OPWRIGHT_AVX512 __attribute__((target("avx512bw,avx512vl")))

namespace opwright {
namespace panels {
namespace {

constexpr int64_t kLanes = 16, kRows = 6, kPanel = 4 * kLanes;
// The largest block of `b`, and the rows of `a` that are copied together if they must be.
constexpr int64_t kTerms = 384, kColumns = 5 * kPanel, kCopiedRows = 8 * kRows;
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

// Floats, with room for whole squares of `kLanes`.
struct Copy {
  float* first;
  int64_t row_stride, panel_stride;

  float* at(int64_t row, uint64_t column) const {
    return first + row * row_stride + column / kPanel * panel_stride + column % kPanel;
  }
};

struct alignas(64) Room {
  float a[kCopiedRows * kTerms], b[kTerms * kColumns];
};

__mmask16 first_lanes(int64_t count) { return (1 << std::clamp<int64_t>(count, 0, kLanes)) - 1; }

template <c10::ScalarType kDtype>
OPWRIGHT_AVX512 C10_ALWAYS_INLINE __m512 load(const char* first, __mmask16 lanes) {
  if constexpr (kDtype == at::kFloat) {
    return _mm512_maskz_loadu_ps(lanes, first);
  }
  const __m256i halves = _mm256_maskz_loadu_epi16(lanes, first);
  return kDtype == at::kHalf
             ? _mm512_cvtph_ps(halves)
             : _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

template <c10::ScalarType kDtype>
OPWRIGHT_AVX512 void copy_as(Matrix source, Copy target) {
  if (source.has_dense_rows()) {
    for (int64_t row = 0; row < source.rows; ++row) {
      for (int64_t column = 0; column < source.columns; column += kLanes) {
        __builtin_prefetch(source.at(row + 8, column));
        const __mmask16 lanes = first_lanes(source.columns - column);
        _mm512_store_ps(target.at(row, column), load<kDtype>(source.at(row, column), lanes));
      }
    }
    return;
  }
  for (int64_t column = 0; column < source.columns; column += kLanes) {
    for (int64_t row = 0; row < source.rows; row += kLanes) {
      __m512 square[kLanes];
      const __mmask16 lanes = first_lanes(source.rows - row);
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        __builtin_prefetch(source.at(row, column + kLanes + i), 0, 2);
        square[i] = load<kDtype>(source.at(row, std::min(column + i, source.columns - 1)), lanes);
      }
      Square<int32_t, 64>::turn(
          {reinterpret_cast<char*>(target.at(row, column)), target.row_stride * 4},
          {reinterpret_cast<char*>(square), 64});
    }
  }
}

void copy(const Matrix& source, const Copy& target) {
  source.dtype == at::kFloat  ? copy_as<at::kFloat>(source, target)
  : source.dtype == at::kHalf ? copy_as<at::kHalf>(source, target)
                              : copy_as<at::kBFloat16>(source, target);
}

// `a` has up to `kRows` dense rows of floats. If it has fewer, the last one stands in for the rest.
template <int kVectors>
OPWRIGHT_AVX512 void multiply_panel(const Matrix& a, const float* panel, const Matrix& c,
                                    bool adds) {
  __m512 sums[kRows][kVectors] = {};
  const float* rows[kRows];
#pragma GCC unroll 6
  for (int64_t row = 0; row < kRows; ++row) {
    const int64_t own = std::min(row, a.rows - 1);
    rows[row] = reinterpret_cast<const float*>(a.at(own, 0));
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      __builtin_prefetch(c.at(own, 0) + 64 * i, 1);
    }
  }
  for (int64_t term = 0, terms = a.columns; term < terms; ++term, panel += kPanel) {
#pragma GCC unroll 6
    for (int64_t row = 0; row < kRows; ++row) {
      const __m512 factor = _mm512_set1_ps(rows[row][term]);
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        sums[row][i] = _mm512_fmadd_ps(factor, _mm512_load_ps(panel + i * kLanes), sums[row][i]);
      }
    }
  }
  const Matrix own = c;  // or each store would make the compiler read it again
  const __mmask16 last = first_lanes(own.columns - (kVectors - 1) * kLanes);
#pragma GCC unroll 6
  for (int64_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      if (row < own.rows) {
        char* const place = own.at(row, 0) + 64 * i;
        const __mmask16 lanes = i == kVectors - 1 ? last : 0xffff;
        const __m512 sum = sums[row][i];
        _mm512_mask_storeu_ps(place, lanes, adds ? sum + _mm512_maskz_loadu_ps(lanes, place) : sum);
      }
    }
  }
}

void multiply_block(const Matrix& a, const Copy& b, const Matrix& c, bool adds) {
  static constexpr std::array kByVectors{multiply_panel<1>, multiply_panel<2>, multiply_panel<3>,
                                         multiply_panel<4>};
  for (int64_t row = 0; row < a.rows; row += kRows) {
    for (int64_t column = 0; column < c.columns; column += kPanel) {
      const Matrix own = c.rows_from(row, kRows).columns_from(column, kPanel);
      kByVectors[(own.columns - 1) / kLanes](a.rows_from(row, kRows), b.at(0, column), own, adds);
    }
  }
}

// The size of nearly equal parts, which is a multiple of `unit`.
int64_t part_of(int64_t size, int64_t parts, int64_t unit) {
  return at::divup(at::divup(size, parts), unit) * unit;
}

void multiply_alone(const Matrix& a, const Matrix& b, const Matrix& c, bool adds) {
  thread_local const std::unique_ptr<Room> room(new Room);
  const int64_t terms = part_of(b.rows, at::divup(b.rows, kTerms), kLanes),
                columns = part_of(b.columns, at::divup(b.columns, kColumns), kPanel);
  const Copy panels{room->b, kPanel, terms * kPanel}, rows{room->a, terms, kPanel};
  for (int64_t column = 0; column < b.columns; column += columns) {
    for (int64_t term = 0; term < b.rows; term += terms) {
      copy(b.rows_from(term, terms).columns_from(column, columns), panels);
      for (int64_t row = 0; row < a.rows; row += kCopiedRows) {
        Matrix own = a.rows_from(row, kCopiedRows).columns_from(term, terms);
        if (own.dtype != at::kFloat || !own.has_dense_rows()) {
          copy(own, rows);
          own = {reinterpret_cast<char*>(room->a), own.rows, own.columns, 4 * terms, 4, at::kFloat};
        }
        const Matrix results = c.rows_from(row, kCopiedRows).columns_from(column, columns);
        multiply_block(own, panels, results, adds || term > 0);
      }
    }
  }
}

// Returns the rows and the columns of the result that each thread takes.
std::pair<int64_t, int64_t> share_of(const Matrix& c, int64_t threads) {
  const auto time = [](const auto& share) {
    return (share.first + kRowsACopy) * (share.second + kLanes);
  };
  std::pair best{c.rows, c.columns};
  for (int64_t down = 1; down <= threads; ++down) {
    const std::pair own{part_of(c.rows, down, kRows), part_of(c.columns, threads / down, kLanes)};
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
         std::min(x.size(-2), x.size(-1)) >= kLanes && (x.stride(-2) == 1 || x.stride(-1) == 1);
}

}  // namespace
}  // namespace panels

bool suits_panels(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c) {
  using panels::is_readable;
  static const bool is_faster = __builtin_cpu_is("amd") && at::get_cpu_capability() == "AVX512";
  return is_faster && c.is_cpu() && c.scalar_type() == at::kFloat && is_readable(a) &&
         is_readable(b) && is_readable(c);
}

void multiply_in_panels(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c, bool adds) {
  using namespace panels;
  RECORD_FUNCTION("opwright::multiply_in_panels", std::vector<c10::IValue>({a, b}));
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
