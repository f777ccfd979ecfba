// Keeps the small reductions of a tensor formula, such as a row's log-sum, for its backward.
// spec/link/saved_reductions.py chooses them.
#pragma once

#include "op.h"

namespace opwright {

// Whether this call has only plain tensors, and needs a gradient that reads saved reductions.
bool may_save_reductions(const Call& call);

// Runs the kernel, with no further dispatch. The result is empty if the rows are too short to gain.
Reductions run_saving_reductions(const Call& call);

// For a call that a dispatch mode must see, and whose reductions are therefore not to be had.
// A checkpoint may run its forward once with a mode and once without, and requires that both runs
// save tensors of the same shapes. So while hooks watch, this returns tensors that hold no values.
Reductions placeholders_for_reductions(const Call& call);

bool are_placeholders(const Reductions& reductions);

}  // namespace opwright
