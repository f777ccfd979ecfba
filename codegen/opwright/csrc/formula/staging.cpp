#include "formula/staging.h"

#include <c10/util/SmallVector.h>
#include <opwright/dtypes.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace opwright {
namespace {

constexpr int64_t kBlockElements = 2048;
// Short rows are packed together, so that the kernel still fills its vectors. So are middling ones
// that end in a part of a step, which takes as long as a dozen whole ones.
constexpr int64_t kShortRow = 32, kMiddlingRow = 256, kStep = 16;
// A transposed operand is read in tiles, so that each of its cache lines is fetched once.
constexpr int64_t kTileRows = 16, kTileColumns = kBlockElements / kTileRows;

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

Copy plain_copy(size_t element_size) {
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

View dense_view(Buffer& buffer, int64_t element_size, Extent extent) {
  return {buffer.bytes, element_size, element_size * extent.columns};
}

// Copies a block of elements, and converts them if the dtypes differ.
class Mover {
 public:
  explicit Mover(Copy only) : first_(only) {}

  Mover(c10::ScalarType to, c10::ScalarType from) {
    if (to == from) {
      first_ = plain_copy(c10::elementSize(to));
      return;
    }
    visit_dtype(to, [&](auto zero) {
      using To = decltype(zero);
      using Way = Waypoint<To>;
      first_ = from == kDType<Way> ? copy_elements<To, Way> : copy_to<Way>(from);
      if (from != kDType<Way> && to != kDType<Way>) {
        second_ = copy_elements<To, Way>;
        waypoint_size_ = sizeof(Way);
      }
    });
  }

  void operator()(View target, View source, Extent extent) const {
    if (second_ == nullptr) {
      return first_(target, source, extent);
    }
    Buffer buffer;
    const View between = dense_view(buffer, waypoint_size_, extent);
    first_(between, source, extent);
    second_(target, between, extent);
  }

 private:
  template <typename To>
  static Copy copy_to(c10::ScalarType from) {
    return visit_dtype(from, [](auto zero) -> Copy { return copy_elements<To, decltype(zero)>; });
  }

  Copy first_ = nullptr;
  Copy second_ = nullptr;
  int64_t waypoint_size_ = 0;
};

struct Stage {
  Stored stored;
  View view;
  int64_t element_size;        // in the kernel's dtype
  std::optional<Mover> mover;  // absent if the kernel uses the operand as it lies

  bool is_transposed() const {
    const auto size = static_cast<int64_t>(c10::elementSize(stored.dtype));
    return !stored.is_output && view.row_stride == size && view.column_stride > size;
  }
};

template <typename T>
Number to_number(T value) {
  const auto wide = cast<c10::complex<double>>(value);
  if constexpr (std::is_integral_v<T>) {
    return {wide.real(), 0, static_cast<int64_t>(value)};
  } else {
    return {wide.real(), wide.imag(), 0};
  }
}

}  // namespace

void run_staged(const Kernel& kernel, const Operands& operands, size_t num_operands,
                c10::ArrayRef<Stored> stored, char** data, const int64_t* strides, int64_t columns,
                int64_t rows) {
  const bool packs = rows > 1 && columns < (columns % kStep == 0 ? kShortRow : kMiddlingRow);
  Extent block{columns, rows};
  bool is_staged = false, is_tiled = false;
  uint64_t repeated = 0;
  c10::SmallVector<Stage, 6> stages;
  for (size_t i = 0; i < stored.size(); ++i) {
    const c10::ScalarType wanted = kernel.operand_dtypes[stored[i].operand];
    const auto size = static_cast<int64_t>(c10::elementSize(wanted));
    Stage& stage = stages.emplace_back(
        Stage{stored[i], {data[i], strides[i], strides[stored.size() + i]}, size, std::nullopt});
    const bool adjacent =
        stage.view.column_stride == size && (!packs || stage.view.row_stride == size * columns);
    if (stored[i].is_summed) {
      stage.mover = Mover(adder(wanted));
    } else if (wanted == stored[i].dtype && stage.view.column_stride == 0 && !packs &&
               !stored[i].is_output) {
      repeated |= uint64_t{1} << stored[i].operand;
    } else if (!adjacent || wanted != stored[i].dtype) {
      stage.mover =
          stored[i].is_output ? Mover(stored[i].dtype, wanted) : Mover(wanted, stored[i].dtype);
    }
    is_staged |= stage.mover.has_value();
    is_tiled |= stage.is_transposed() && rows >= kTileRows && !packs;  // which needs whole rows
  }

  Buffer* buffers = nullptr;
  if (is_staged) {
    block.columns = std::min(columns, is_tiled ? kTileColumns : kBlockElements);
    block.rows = kBlockElements / block.columns;
    thread_local std::vector<Buffer> kept;
    kept.resize(std::max(kept.size(), stages.size()));
    buffers = kept.data();
  }
  c10::SmallVector<char*, 8> pointers(num_operands, nullptr);
  c10::SmallVector<int64_t, 8> row_strides(num_operands, 0);
  const Operands staged{pointers.data(), operands.numbers, operands.attributes};

  for (int64_t row = 0; row < rows; row += block.rows) {
    for (int64_t column = 0; column < columns; column += block.columns) {
      const Extent extent{std::min(block.columns, columns - column),
                          std::min(block.rows, rows - row)};
      for (size_t i = 0; i < stages.size(); ++i) {
        const Stage& stage = stages[i];
        const View own = stage.view.at(row, column);
        const View view = stage.mover ? dense_view(buffers[i], stage.element_size, extent) : own;
        const bool is_kept = row > 0 && own.row_stride == 0 && columns == block.columns;
        if (stage.mover && !stage.stored.is_output && !is_kept) {
          (*stage.mover)(view, own, extent);
        }
        pointers[stage.stored.operand] = view.data;
        row_strides[stage.stored.operand] = view.row_stride;
      }
      kernel.loop(staged, packs ? Block{extent.columns * extent.rows}
                                : Block{extent.columns, extent.rows, row_strides.data(), repeated});
      for (size_t i = 0; i < stages.size(); ++i) {
        const Stage& stage = stages[i];
        if (stage.mover && stage.stored.is_output) {
          const View written = dense_view(buffers[i], stage.element_size, extent);
          (*stage.mover)(stage.view.at(row, column), written, extent);
        }
      }
    }
  }
}

bool is_summable(c10::ScalarType dtype) { return adder(dtype) != nullptr; }

void convert_run(Run target, Run source, int64_t count) {
  const Mover move(target.dtype, source.dtype);
  const View to{static_cast<char*>(target.data), target.stride, 0};
  const View from{static_cast<char*>(source.data), source.stride, 0};
  for (int64_t start = 0; start < count; start += kBlockElements) {  // as many as a Buffer holds
    move(to.at(0, start), from.at(0, start), {std::min(kBlockElements, count - start), 1});
  }
}

bool is_supported(c10::ScalarType dtype) {
#define OPWRIGHT_IS(T) dtype == kDType<T> ||
  return OPWRIGHT_FOR_EACH_DTYPE(OPWRIGHT_IS) false;
#undef OPWRIGHT_IS
}

Number read_number(const void* source, c10::ScalarType dtype) {
  return visit_dtype(
      dtype, [&](auto zero) { return to_number(*static_cast<const decltype(zero)*>(source)); });
}

Number round_number(const Number& number, c10::ScalarType dtype) {
  return visit_dtype(dtype,
                     [&](auto zero) { return to_number(number_as<decltype(zero)>(number)); });
}

}  // namespace opwright
