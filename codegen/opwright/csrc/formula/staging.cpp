#include "formula/staging.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <vector>

namespace opwright {
namespace {

// Short rows are packed together, so that the kernel still fills its vectors. So are middling ones
// that end in a part of a step, which takes as long as a dozen whole ones.
constexpr int64_t kShortRow = 32, kMiddlingRow = 256, kStep = 16;
// A transposed operand is read in tiles, so that each of its cache lines is fetched once.
constexpr int64_t kTileRows = 16, kTileColumns = kBlockElements / kTileRows;

struct Stage {
  Stored stored;
  View view;
  int64_t element_size;  // in the kernel's dtype
  Mover mover;           // empty if the kernel uses the operand as it lies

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
    Stage& stage = stages.emplace_back(Stage{
        stored[i], {data[i], strides[i], strides[stored.size() + i]}, size, stored[i].converter});
    const bool adjacent =
        stage.view.column_stride == size && (!packs || stage.view.row_stride == size * columns);
    if (!stage.mover && stage.view.column_stride == 0 && !packs && !stored[i].is_output) {
      repeated |= uint64_t{1} << stored[i].operand;
    } else if (!stage.mover && !adjacent) {
      stage.mover = {plain_copy(size)};
    }
    is_staged |= static_cast<bool>(stage.mover);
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
          stage.mover(view, own, extent);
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
          stage.mover(stage.view.at(row, column), written, extent);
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
  return visit_dtype(
      dtype, [&](auto zero) { return to_number(*static_cast<const decltype(zero)*>(source)); });
}

Number round_number(const Number& number, c10::ScalarType dtype) {
  return visit_dtype(dtype,
                     [&](auto zero) { return to_number(number_as<decltype(zero)>(number)); });
}

}  // namespace opwright
