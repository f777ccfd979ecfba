// Keeps the products of a formula for its backward, or computes its gradients ahead.
// spec/link/saved_products.py makes the op that does so.
#pragma once

#include "op.h"

namespace opwright {

// Whether this call has only plain tensors, and nothing watches what it runs or saves.
bool may_save_products(const Call& call);

// Runs the op, with no further dispatch. The result is empty if the call is too small to gain.
Reductions run_saving_products(const Call& call);

// Replaces the arguments of the backward op in `stack` by its results: the gradients that were
// computed ahead, scaled in place. Returns false, and does nothing, if one of `wanted` is missing.
bool scale_early_gradients(const Backward& backward, const Reductions& early, Positions wanted,
                           Stack& stack);

}  // namespace opwright
