// Runs a formula's kernel, once the outputs exist.
#pragma once

#include "formula/promotion.h"
#include "tensors/layout.h"

namespace opwright {

// Null for the CPU, where the tests emulate a device.
void* current_stream(c10::Device device);

// Raises for a dtype that no formula can read.
void check_readable(const Op& op, const Tensors& tensors);

// What a kernel of `dtype` gets as its `attributes`.
c10::SmallVector<Number, 4> attributes_of(const Op& op, Arguments arguments, c10::ScalarType dtype);

// For each output that is summed, its parts: on the CPU, doubles with a first dim for the threads.
// The output itself is then the first part, expanded. On a device, all offsets must fit in 31 bits.
using Sums = c10::ArrayRef<at::Tensor>;

// An undefined output is not computed. `dense` promises that every tensor, 0-d CPU inputs
// apart, has the outputs' shape and strides, and no gaps.
void execute(const Op& op, const Promotion& promotion, Arguments arguments,
             c10::ArrayRef<at::Tensor> outputs, bool dense, Sums sums = {});

}  // namespace opwright
