// What autograd needs beside its node: forward mode, and writes that it cannot record.
#pragma once

#include "transforms/backward_node.h"
#include "transforms/inplace.h"
#include "transforms/recording.h"

namespace opwright {

void attach_tangents(const Op& op, Arguments arguments, Arguments results);

// Raises if forward mode could reach the op's backward through an output that has no tangent.
void check_saved_tangents(const Op& op, Arguments backward_arguments);

// Gives `target`, which was computed from `inputs`, a history that raises in a backward pass.
// Without one, that pass would silently miss a part.
void mark_unrecorded_write(const Op& op, size_t position, const at::Tensor& target,
                           const autograd::edge_list& inputs);

// For an error: how to say that this written argument is to get no history.
std::string state_hint(const Op& op, size_t position);

}  // namespace opwright
