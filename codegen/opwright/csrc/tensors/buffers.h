// `out=` for plain tensors, whose kernels write straight to the caller's memory.
// runtime/calling/buffers.py has the general way, by a copy.
#pragma once

#include "op.h"

namespace opwright {

// Whether it is a dense tensor with memory, and no wrapper or subclass that the dispatcher sees.
bool has_plain_keys(const at::Tensor& tensor);

// Whether a dispatch mode, a tracer or a transform must see each call on this thread.
bool has_modes();

// Whether a call on these values would reach its backend's kernel with nothing to record.
bool needs_only_backend(Arguments values);

// Runs the op with `buffers` on offer, which has a tensor or None for each output. A result is
// either its buffer, or still to be copied there. False if it has done nothing, since more of the
// dispatcher than a backend must see this call.
bool run_with_buffers(const Op& op, const Overload& overload, Stack& stack, Stack buffers);

// The buffer for `output`, if there is one that fits.
const at::Tensor* fitting_buffer(Arguments buffers, size_t output, c10::SymIntArrayRef sizes,
                                 c10::ScalarType dtype, c10::Device device);

}  // namespace opwright
