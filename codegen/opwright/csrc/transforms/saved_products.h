// Keeps the products of a formula for its backward, or computes its gradients ahead.
// spec/link/saved_products.py makes the op that does so.
#pragma once

#include "op.h"

namespace opwright {

// Whether this call has only plain tensors, and nothing watches what it runs or saves.
bool may_save_products(const Call& call);

// Runs the op, with no further dispatch. The result is empty if the call is too small to gain.
Reductions run_saving_products(const Call& call);

// Puts the gradients that were computed ahead into `stack`, scaled in place by `grad`. Returns
// false, and leaves it alone, if one of `wanted` is not among them.
bool scale_early_gradients(const Reductions& early, Positions wanted, const at::Tensor& grad,
                           Stack& stack);

}  // namespace opwright
