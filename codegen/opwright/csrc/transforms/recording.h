// Tells whether autograd has anything to do for a call.
#pragma once

#include "op.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

bool needs_recording(const Call& call);

// Whether the results of the call need tangents.
bool needs_tangents(const Call& call);

void run_below_autograd(const Call& call);

// While forward mode transposes a backward op, autograd differentiates even a formula that has no
// backward entry. The setter returns the state before.
bool is_transposing();
bool set_transposing(bool value);

}  // namespace opwright
OPWRIGHT_END_SHARED
