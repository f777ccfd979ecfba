// Chooses the dtypes of a formula call, by torch's rules for pointwise ops.
#pragma once

#include "op.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

struct Promotion {
  c10::ScalarType dtype;  // selects the kernel
  const DeviceKernels& kernels;
  const Variant& variant;
  // For calls in which a kernel for floats would round integers. passes/mixed.py explains them.
  bool needs_exact_form = false;
  bool has_wide_integers = false;

  c10::ScalarType output_dtype(size_t output, Arguments arguments) const;
};

// What `x.dtype` means. An absent tensor or a number has the dtype of the `kernel`.
inline c10::ScalarType dtype_like(const c10::IValue& value, c10::ScalarType kernel) {
  return tensor_in(value) ? value.toTensor().scalar_type() : kernel;
}

// What a DataType attribute means. None stands for the dtype of the `kernel`.
inline c10::ScalarType dtype_chosen(const c10::IValue& value, c10::ScalarType kernel) {
  return value.isNone() ? kernel : value.toScalarType();
}

// torch.result_type of the operands, and of the Scalar attributes that the formula reads.
c10::ScalarType common_dtype(const Op& op, Arguments arguments);

// Raises if `device` has no kernel for these operands. The meta device stands for any other.
Promotion promote(const Op& op, Arguments arguments, c10::DeviceType device);

// Sets `needs_exact_form` or `has_wide_integers`, if the call has such operands.
void find_integers(const Op& op, Arguments arguments, Promotion& promotion);

// The same call of the op's exact form.
struct ExactCall {
  ExactCall(const Op& original, const Promotion& chosen, Arguments given);

  const Op& op;
  Promotion promotion;
  Stack arguments;
};

// The kernel that the call runs. A half one would round wide integers, so it is then a wider one.
const Kernel& kernel_of(const Op& op, const Promotion& promotion, size_t nesting = 0);

}  // namespace opwright
OPWRIGHT_END_SHARED
