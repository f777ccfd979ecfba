// What vmap needs for a batch that one plain call cannot serve.
#pragma once

#include "second_part.h"

namespace opwright {

// Each result has the batch as its first dim.
Stack call_for_each_sample(const Op& op, const Stack& arguments, int64_t batch,
                           c10::function_ref<at::Tensor(const at::Tensor&, int64_t)> sample_of);

// In these two, `sample` has the arguments of a formula as one sample sees them, and `batch` has
// them as one call for all the samples would get them.

// Whether a tensor has gained a dim that may change the results.
bool has_odd_scalar(const Op& op, Arguments sample, Arguments batch);

// Converts such tensors in `batch`, so that the call gives what the samples would give one by one.
// False if no conversion does that.
bool settle_scalars(const Op& op, Arguments sample, Stack& batch);

}  // namespace opwright
