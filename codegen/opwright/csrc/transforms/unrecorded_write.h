// What autograd knows of a write to an argument under `mutates`.
#pragma once

#include "transforms/backward_node.h"

namespace opwright {

// Gives `target`, which was computed from `inputs`, a history that raises in a backward pass.
// Without one, that pass would silently miss a part.
void mark_unrecorded_write(const Op& op, size_t position, const at::Tensor& target,
                           const autograd::edge_list& inputs);

// Takes that history away again when a backward pass frees the graph of `outputs`. So state, such
// as a running mean, is a plain tensor between the steps of training.
void unmark_after_backward(const at::Tensor& target, Arguments outputs);

inline at::Tensor base_of(const at::Tensor& tensor) {
  return tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
}

}  // namespace opwright
