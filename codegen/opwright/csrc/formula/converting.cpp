#include "formula/converting.h"

#include "formula/staging.h"
#include "second_part.h"

namespace opwright {
namespace {

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define OPWRIGHT_ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define OPWRIGHT_ALSO_FOR_AVX2
#endif

// `source` is dense. The sums are doubles, so that their error does not grow with their length.
template <typename From>
OPWRIGHT_ALSO_FOR_AVX2 void add_elements(View target, View source, Extent extent) {
  constexpr int kLanes = 8;
  const auto sum_of = [](const From* values, int64_t count,
                         int64_t step) __attribute__((always_inline)) {
    double lanes[kLanes] = {}, rest = 0;
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
#pragma GCC unroll 8
      for (int lane = 0; lane < kLanes; ++lane) {
        lanes[lane] += cast<double>(values[(i + lane) * step]);
      }
    }
    for (; i < count; ++i) {
      rest += cast<double>(values[i * step]);
    }
    return count < kLanes ? rest
                          : rest + (((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) +
                                    ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7])));
  };
  const auto* values = reinterpret_cast<const From*>(source.data);
  const auto sum_at = [&](int64_t row, int64_t column) {
    return reinterpret_cast<double*>(target.at(row, column).data);
  };
  if (target.row_stride == 0 && extent.columns < kLanes) {
    for (int64_t column = 0; column < extent.columns; ++column) {
      *sum_at(0, column) += sum_of(values + column, extent.rows, extent.columns);
    }
    return;
  }
  for (int64_t row = 0; row < extent.rows; ++row, values += extent.columns) {
    double* const sums = sum_at(row, 0);
    if (target.column_stride == 0) {
      *sums += sum_of(values, extent.columns, 1);
    } else if (target.column_stride == sizeof(double)) {
      for (int64_t column = 0; column < extent.columns; ++column) {
        sums[column] += cast<double>(values[column]);
      }
    } else {
      for (int64_t column = 0; column < extent.columns; ++column) {
        *sum_at(row, column) += cast<double>(values[column]);
      }
    }
  }
}

Copy adder(c10::ScalarType dtype) {
  return dtype == c10::kFloat      ? add_elements<float>
         : dtype == c10::kDouble   ? add_elements<double>
         : dtype == c10::kBFloat16 ? add_elements<c10::BFloat16>
                                   : nullptr;
}

// Conversions to T go by way of this type, which spares a loop for every pair of dtypes. On its way
// to a bool, 0.5 must not become the integer 0.
template <typename T>
using Waypoint = std::conditional_t<kIsComplex<T> || std::is_same_v<T, bool>, c10::complex<double>,
                                    std::conditional_t<std::is_integral_v<T>, int64_t, Compute<T>>>;

template <typename To>
Copy copy_to(c10::ScalarType from) {
  return visit_dtype(from, [](auto zero) -> Copy { return copy_elements<To, decltype(zero)>; });
}

Mover mover_between(c10::ScalarType to, c10::ScalarType from) {
  if (to == from) {
    return {plain_copy(c10::elementSize(to))};
  }
  return visit_dtype(to, [&](auto zero) -> Mover {
    using To = decltype(zero);
    using Way = Waypoint<To>;
    if (from == kDType<Way>) {
      return {copy_elements<To, Way>};
    }
    return {copy_to<Way>(from), to == kDType<Way> ? nullptr : copy_elements<To, Way>, sizeof(Way)};
  });
}

}  // namespace

Mover converter_of(const Stored& stored, c10::ScalarType wanted) {
  return stored.is_summed   ? Mover{adder(wanted)}
         : stored.is_output ? mover_between(stored.dtype, wanted)
                            : mover_between(wanted, stored.dtype);
}

bool is_summable(c10::ScalarType dtype) { return adder(dtype) != nullptr; }

void convert_run(Run target, Run source, int64_t count) {
  const Mover move = mover_between(target.dtype, source.dtype);
  const View to{static_cast<char*>(target.data), target.stride, 0};
  const View from{static_cast<char*>(source.data), source.stride, 0};
  for (int64_t start = 0; start < count; start += kBlockElements) {  // as many as a Buffer holds
    move(to.at(0, start), from.at(0, start), {std::min(kBlockElements, count - start), 1});
  }
}

}  // namespace opwright
