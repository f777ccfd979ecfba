// A backward formula that sums the gradient of a broadcast input as it goes. Autograd would first
// have it written at full size.
#pragma once

#include "op.h"

namespace opwright {

using Shapes = c10::ArrayRef<std::optional<c10::IntArrayRef>>;

// Runs a backward formula, and sums each output to its shape in `shapes`. One with no shape is
// skipped. So is one that is `known` at full size, unless its sum spares a device another read.
// False if it has done nothing, since no sum would gain by it.
bool run_summing(const Op& op, Stack& stack, Shapes shapes, Positions known);

}  // namespace opwright
