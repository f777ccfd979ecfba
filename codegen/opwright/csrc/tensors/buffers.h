// `out=` for plain tensors, whose kernels write straight to the caller's memory.
// runtime/calling/buffers.py has the general way, by a copy.
#pragma once

#include "second_part.h"

namespace opwright {

// Whether it is a dense tensor with memory, and no wrapper or subclass that the dispatcher sees.
bool has_plain_keys(const at::Tensor& tensor);

// Whether a dispatch mode, a tracer or a transform must see each call on this thread.
bool has_modes();

// Whether a call on these values would reach its backend's kernel with nothing to record.
bool needs_only_backend(Arguments values);

// The buffer for `output`, if there is one that fits.
inline const at::Tensor* fitting_buffer(Arguments buffers, size_t output, c10::SymIntArrayRef sizes,
                                        c10::ScalarType dtype, c10::Device device) {
  const at::Tensor* buffer = buffers.empty() ? nullptr : tensor_in(buffers[output]);
  const bool fits = buffer && buffer->scalar_type() == dtype && buffer->device() == device &&
                    buffer->sizes() == C10_AS_INTARRAYREF_SLOW(sizes);
  return fits ? buffer : nullptr;
}

}  // namespace opwright
