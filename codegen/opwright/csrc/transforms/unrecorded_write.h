// What autograd knows of a write to an argument under `mutates`.
#pragma once

#include "transforms/backward_node.h"

namespace opwright {

// Gives `target`, which was computed from `inputs`, a history that raises in a backward pass.
// Without one, that pass would silently miss a part.
void mark_unrecorded_write(const Op& op, size_t position, const at::Tensor& target,
                           const autograd::edge_list& inputs);

// For an error: how to say that this written argument is to get no history.
std::string state_hint(const Op& op, size_t position);

}  // namespace opwright
