// Converts elements from one dtype to another, and adds them to sums.
#pragma once

#include <opwright/tensor/abi.h>

namespace opwright {

// Whether an output of this dtype can be summed.
bool is_summable(c10::ScalarType dtype);

// Copies `count` elements, and converts them.
void convert_run(Run target, Run source, int64_t count);

}  // namespace opwright
