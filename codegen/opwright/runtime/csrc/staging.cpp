#include "staging.h"

#include <c10/util/SmallVector.h>
#include <opwright/dtypes.h>

#include <algorithm>
#include <vector>

namespace opwright {
namespace {

constexpr int64_t kBlockElements = 512;
// Shorter rows are packed together, so that the kernel still fills its vectors.
constexpr int64_t kShortRow = 32;

struct alignas(64) Buffer {
  char bytes[kBlockElements * sizeof(c10::complex<double>)];
};

struct View {
  char* data;
  int64_t column_stride;
  int64_t row_stride;
};

struct Extent {
  int64_t columns;
  int64_t rows;
};

using Copy = void (*)(View target, View source, Extent extent);

template <typename T>
struct Tag {
  using type = T;
};

template <typename Visitor>
auto visit_dtype(c10::ScalarType dtype, const Visitor& visitor) {
  switch (dtype) {
#define OPWRIGHT_CASE(T) \
  case kDType<T>:        \
    return visitor(Tag<T>{});
    OPWRIGHT_FOR_EACH_DTYPE(OPWRIGHT_CASE)
#undef OPWRIGHT_CASE
    default:
      TORCH_INTERNAL_ASSERT(false, "unsupported dtype ", dtype);
  }
}

template <typename To, typename From>
void copy_elements(View target, View source, Extent extent) {
  constexpr bool kWorthVectorising = !kIsComplex<To> && !kIsComplex<From> && sizeof(To) > 1;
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

// Conversions to T go by way of this type, which spares a loop for every pair of dtypes.
template <typename T>
using Waypoint = std::conditional_t<kIsComplex<T>, c10::complex<double>,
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
  Mover(c10::ScalarType to, c10::ScalarType from) {
    if (to == from) {
      first_ = plain_copy(c10::elementSize(to));
      return;
    }
    visit_dtype(to, [&](auto to_tag) {
      using To = typename decltype(to_tag)::type;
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
    return visit_dtype(
        from, [](auto tag) -> Copy { return copy_elements<To, typename decltype(tag)::type>; });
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

  View at(int64_t row, int64_t column) const {
    return {view.data + row * view.row_stride + column * view.column_stride, view.column_stride,
            view.row_stride};
  }

  // Whether the buffer still holds the right values from an earlier block.
  bool repeats(int64_t row, int64_t column, int64_t columns) const {
    const bool same_rows = view.row_stride == 0 && columns <= kBlockElements;
    return (column > 0 && view.column_stride == 0) || (row > 0 && same_rows);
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
  const int64_t block_rows = columns < kShortRow && rows > 1 ? kBlockElements / columns : 1;
  int64_t block_columns = columns;
  c10::SmallVector<Stage, 6> stages;
  for (size_t i = 0; i < stored.size(); ++i) {
    const c10::ScalarType wanted = kernel.operand_dtypes[stored[i].operand];
    const auto size = static_cast<int64_t>(c10::elementSize(wanted));
    Stage stage{stored[i], {data[i], strides[i], strides[stored.size() + i]}, size, std::nullopt};
    const bool adjacent = stage.view.column_stride == size &&
                          (block_rows == 1 || stage.view.row_stride == size * columns);
    if (!adjacent || wanted != stored[i].dtype) {
      stage.mover =
          stored[i].is_output ? Mover(stored[i].dtype, wanted) : Mover(wanted, stored[i].dtype);
      block_columns = std::min(columns, kBlockElements);
    }
    stages.push_back(stage);
  }

  thread_local std::vector<Buffer> buffers;
  buffers.resize(std::max(buffers.size(), stages.size()));
  c10::SmallVector<char*, 8> pointers(num_operands, nullptr);
  const Operands block{pointers.data(), operands.numbers, operands.attributes};

  for (int64_t row = 0; row < rows; row += block_rows) {
    for (int64_t column = 0; column < columns; column += block_columns) {
      const Extent extent{std::min(block_columns, columns - column),
                          std::min(block_rows, rows - row)};
      for (size_t i = 0; i < stages.size(); ++i) {
        const Stage& stage = stages[i];
        const View view = stage.at(row, column);
        pointers[stage.stored.operand] = stage.mover ? buffers[i].bytes : view.data;
        if (stage.mover && !stage.stored.is_output && !stage.repeats(row, column, columns)) {
          (*stage.mover)(dense_view(buffers[i], stage.element_size, extent), view, extent);
        }
      }
      kernel.loop(block, extent.columns * extent.rows);
      for (size_t i = 0; i < stages.size(); ++i) {
        const Stage& stage = stages[i];
        if (stage.mover && stage.stored.is_output) {
          (*stage.mover)(stage.at(row, column), dense_view(buffers[i], stage.element_size, extent),
                         extent);
        }
      }
    }
  }
}

bool is_supported(c10::ScalarType dtype) {
#define OPWRIGHT_IS(T) dtype == kDType<T> ||
  return OPWRIGHT_FOR_EACH_DTYPE(OPWRIGHT_IS) false;
#undef OPWRIGHT_IS
}

Number read_number(const void* source, c10::ScalarType dtype) {
  return visit_dtype(dtype, [&](auto tag) {
    return to_number(*static_cast<const typename decltype(tag)::type*>(source));
  });
}

Number round_number(const Number& number, c10::ScalarType dtype) {
  return visit_dtype(
      dtype, [&](auto tag) { return to_number(number_as<typename decltype(tag)::type>(number)); });
}

}  // namespace opwright
