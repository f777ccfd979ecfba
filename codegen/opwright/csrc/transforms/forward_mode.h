// Forward mode. runtime/forward_mode.py computes the tangents.
#pragma once

#include "op.h"

namespace opwright {

// Whether the results of the call need tangents.
bool needs_tangents(const Call& call);

void attach_tangents(const Op& op, Arguments arguments, Arguments results);

// Raises if forward mode could reach the op's backward through an output that has no tangent.
void check_saved_tangents(const Op& op, Arguments backward_arguments);

// While forward mode transposes a backward op, autograd differentiates even a formula that has no
// backward entry. The setter returns the state before.
bool is_transposing();
bool set_transposing(bool value);

}  // namespace opwright
