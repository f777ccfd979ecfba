// Looks up an op's kernels by device and dtype. The meta device stands for any other.
#pragma once

#include "op.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

// Null if there is none.
const DeviceKernels* find_kernels(const Op& op, c10::DeviceType device, c10::ScalarType dtype);

// The dtype of the kernel for a call in which no tensor takes part in promotion: the default dtype
// if that has a kernel, or else that of a tensor, or else one that is wider than the first
// tensor's.
c10::ScalarType unselected_dtype(const Op& op, Arguments arguments);

// Says what there is instead. `given` is the dtype before promotion.
[[noreturn]] void refuse_dtype(const Op& op, c10::DeviceType device, c10::ScalarType dtype,
                               c10::ScalarType given);

// Compiles, if this is the first use.
const Kernel& compiled_kernel(const Op& op, const DeviceKernels& kernels, c10::ScalarType dtype,
                              size_t nesting = 0);

// A 0-d tensor yields in promotion, but one under `mutates` must not lose digits by that.
c10::ScalarType widened_for_writes(const Op& op, Arguments arguments, Positions unpromoted,
                                   c10::ScalarType dtype);

}  // namespace opwright
OPWRIGHT_END_SHARED
