// The order in which teams take the rows of a stage. Rows that read the same line of a large table
// run side by side, so that only one of them fetches it from memory.
#pragma once

#include <opwright/tensor/cuda/memory.cuh>
#include <opwright/tensor/cuda/stages.cuh>

namespace opwright::tensor {

template <typename Real>
class RowOrder {
 public:
  // The rows read `reads` lines between them, from a table of `lines` lines of `width` elements.
  // If a sort would cost more than it saves, they keep their own order.
  template <int kStage, typename Formula>
  void find(const Device& device, const Formula& formula, int64_t rows, int64_t reads,
            int64_t lines, int64_t width) {
    if (lines * width <= kMostCached || (reads - lines) * width < kLeastSaved) {
      return;
    }
    keys_.allocate(device, rows);
    sorted_.allocate(device, 1 + rows);
    launch_stages<kStage>(device, formula, Grid(device, {.kept_rows = rows}, kLanes<Real>));
    device.sort({keys_.data(), sorted_.data(), rows, 0, keys_.elements_a_sample(),
                 sorted_.elements_a_sample()});
  }

  OPWRIGHT_DEVICE void set_key(int64_t row, int64_t key) const { *keys_.address(row) = key; }

  OPWRIGHT_DEVICE Task row_in_turn(Task turn) const {
    return sorted_.is_wanted() ? Task{*sorted_.address(1 + turn.number)} : turn;
  }

 private:
  // In elements. Those of 2 bytes fill a third of L2, and take about as long to read as a sort.
  static constexpr int64_t kMostCached = 1 << 23, kLeastSaved = 1 << 27;

  Temporary<Real, int64_t, 1> keys_, sorted_;
};

}  // namespace opwright::tensor
