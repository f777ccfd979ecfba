// Under vmap, a tensor that is 0-d in each sample may gain a dim. It then has a say in promotion,
// and an elementwise kernel rounds it to the kernel's dtype, where it took a 0-d one by value.
#pragma once

#include "op.h"

namespace opwright {

// In both, `sample` has the arguments of a formula as one sample sees them, and `batch` has them as
// one call for all the samples would get them.

// Whether a tensor has gained a dim that may change the results.
bool has_odd_scalar(const Op& op, Arguments sample, Arguments batch);

// Converts such tensors in `batch`, so that the call gives what the samples would give one by one.
// False if no conversion does that.
bool settle_scalars(const Op& op, Arguments sample, Stack& batch);

}  // namespace opwright
