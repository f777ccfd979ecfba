// Chooses the dtypes of a formula call, by torch's rules for pointwise ops.
#pragma once

#include "op.h"

namespace opwright {

struct Promotion {
  c10::ScalarType dtype;  // selects the kernel
  const DeviceKernels& kernels;
  const Variant& variant;
  // See mixed.h.
  bool needs_exact_form = false;
  bool has_wide_integers = false;

  c10::ScalarType output_dtype(size_t output, Arguments arguments) const;
};

// What `x.dtype` means. An absent tensor or a number has the dtype of the `kernel`.
inline c10::ScalarType dtype_like(const c10::IValue& value, c10::ScalarType kernel) {
  return tensor_in(value) ? value.toTensor().scalar_type() : kernel;
}

// torch.result_type of the operands, and of the Scalar attributes that the formula reads.
c10::ScalarType common_dtype(const Op& op, Arguments arguments);

// Raises if `device` has no kernel for these operands. The meta device stands for any other.
Promotion promote(const Op& op, Arguments arguments, c10::DeviceType device);

}  // namespace opwright
