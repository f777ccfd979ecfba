// One block's matrix product, by torch's BLAS unless that of panels.h is faster.
#pragma once

#include <ATen/core/Tensor.h>

#include "values.h"

namespace opwright {

// A part of a tensor, with a stride for each axis of the formula.
struct Region {
  const at::Tensor* base;
  int64_t offset;
  at::DimVector strides;
  Positions axes;

  // A tensor with these axes for its dims. It repeats along one that the region lacks.
  at::Tensor view(c10::IntArrayRef dims, c10::IntArrayRef extents) const;
};

// Stores or adds the sum of `left * right` along the axes that `result` lacks. `extents` has the
// size of each axis, and `dtype` is the kernel's.
void multiply(const Region& left, const Region& right, const Region& result,
              c10::IntArrayRef extents, bool adds, c10::ScalarType dtype);

}  // namespace opwright
