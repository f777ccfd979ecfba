// Runs a formula's kernel, once the outputs exist.
#pragma once

#include "promotion.h"

namespace opwright {

// An undefined output is not computed. `dense` promises that every tensor, 0-d CPU inputs
// apart, is contiguous and has the outputs' shape.
void execute(const Op& op, const Promotion& promotion, Arguments arguments,
             c10::ArrayRef<at::Tensor> outputs, bool dense);

}  // namespace opwright
