// A float32 matrix product for AMD's processors. MKL, which is torch's BLAS, leaves their AVX-512
// unused, and with AVX2 it nears their peak only if all three sides are long.
#pragma once

#include <ATen/core/Tensor.h>

namespace opwright {

// Whether it can compute `c` from `a` and `b`, and sooner than torch. All may have a batch.
bool suits_panels(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c);

// Stores or adds the product. The operands may have half types.
void multiply_in_panels(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c, bool adds);

}  // namespace opwright
