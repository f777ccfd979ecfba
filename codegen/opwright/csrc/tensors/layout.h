// Chooses the shape, strides and device of a formula's outputs. Real and fake tensors share
// this code, because Inductor relies on the two agreeing about strides.
#pragma once

#include "op.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

using Tensors = c10::SmallVector<const at::Tensor*, 6>;

// The tensors among the operands.
Tensors tensor_operands(const Op& op, Arguments arguments);

// A 0-d CPU tensor may meet tensors on any device.
inline bool is_cpu_scalar(const at::Tensor& tensor) { return tensor.dim() == 0 && tensor.is_cpu(); }

c10::Device common_device(const Op& op, const Tensors& tensors);

// A 0-d CPU tensor may stand beside tensors on any device. Call this before it gains a dim, or
// before a kernel gets its address.
void move_cpu_scalars(const Op& op, Stack& arguments, c10::Device device);

at::SymDimVector broadcast_sizes(const Op& op, const Tensors& tensors);

// Dense strides, in the order of dims that the inputs have.
at::SymDimVector output_strides(const Tensors& tensors, c10::SymIntArrayRef sizes);

bool are_channels_last(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides);

// Raises unless a result of these sizes and dtype can overwrite `target`, of argument `position`.
void check_target(const Op& op, const at::Tensor& target, size_t position,
                  c10::SymIntArrayRef sizes, c10::ScalarType dtype);

}  // namespace opwright
OPWRIGHT_END_SHARED
