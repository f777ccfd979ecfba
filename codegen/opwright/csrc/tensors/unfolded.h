#pragma once

#include "plan.h"

namespace opwright {

// A tensor seen with a dim for the batch of vmap, for each named axis, and for each dim of `...`.
class Unfolded {
 public:
  Unfolded(const at::Tensor& tensor, c10::ArrayRef<Placed::Axis> axes, c10::IntArrayRef rest,
           bool batched) {
    add(batched ? tensor.size(0) : 1, batched ? tensor.stride(0) : 0);
    for (const Placed::Axis& axis : axes) {
      const int64_t dim = axis.dim + batched;
      starts_.push_back(sizes.size());
      if (axis.rest_dims < 0) {
        add(axis.size, tensor.stride(dim) * axis.step);
        continue;
      }
      int64_t own = axis.rest_dims - static_cast<int64_t>(rest.size());
      for (const int64_t size : rest) {
        add(size, own < 0 || tensor.size(dim + own) == 1 ? 0 : tensor.stride(dim + own));
        ++own;
      }
    }
    starts_.push_back(sizes.size());
  }

  // Nothing if no one stride serves all the dims of this axis, or else each `run` of its positions.
  std::optional<int64_t> stride_of(size_t axis, int64_t run = INT64_MAX) const {
    int64_t stride = 1, count = 1;
    for (size_t dim = starts_[axis + 1]; count < run && dim-- > starts_[axis];
         count *= sizes[dim]) {
      if (sizes[dim] > 1 && count == 1) {
        stride = strides[dim];
      } else if (sizes[dim] > 1 && strides[dim] != stride * count) {
        return std::nullopt;
      }
    }
    return stride;
  }

  struct Run {
    int64_t size, stride;
  };

  // The dims of an axis, the fastest first, of which none continues the one before it.
  c10::SmallVector<Run, 2> runs_of(size_t axis) const {
    c10::SmallVector<Run, 2> runs{{1, 1}};
    for (size_t dim = starts_[axis + 1]; dim-- > starts_[axis];) {
      if (sizes[dim] <= 1) {
        continue;
      }
      if (runs.back().size == 1) {
        runs.back() = {sizes[dim], strides[dim]};
      } else if (strides[dim] == runs.back().size * runs.back().stride) {
        runs.back().size *= sizes[dim];
      } else {
        runs.push_back({sizes[dim], strides[dim]});
      }
    }
    return runs;
  }

  size_t most_runs() const {
    size_t most = 1;
    for (const size_t axis : c10::irange(starts_.size() - 1)) {
      most = std::max(most, runs_of(axis).size());
    }
    return most;
  }

  int64_t offset_of(size_t axis, int64_t position) const {
    int64_t offset = 0;
    for (size_t dim = starts_[axis + 1]; dim-- > starts_[axis]; position /= sizes[dim]) {
      offset += position % sizes[dim] * strides[dim];
    }
    return offset;
  }

  bool has_single_strides(int64_t run = INT64_MAX) const {
    const auto axes = c10::irange(starts_.size() - 1);
    return std::all_of(axes.begin(), axes.end(), [&](size_t axis) { return stride_of(axis, run); });
  }

  at::DimVector sizes, strides;

 private:
  void add(int64_t size, int64_t stride) {
    sizes.push_back(size);
    strides.push_back(stride);
  }

  c10::SmallVector<size_t, 8> starts_;
};

}  // namespace opwright
