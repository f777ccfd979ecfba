// Serves a batch by one call for each of its samples.
#pragma once

#include "op.h"

namespace opwright {

// Each result has the batch as its first dim.
Stack call_for_each_sample(const Op& op, const Stack& arguments, int64_t batch,
                           c10::function_ref<at::Tensor(const at::Tensor&, int64_t)> sample_of);

}  // namespace opwright
