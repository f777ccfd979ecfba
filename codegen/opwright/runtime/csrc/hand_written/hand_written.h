// The steps of a call to a hand-written kernel, or to what an op invokes.
#pragma once

#include "op.h"

namespace opwright {

// The dtype that selects the kernel. Arguments that promote are converted to it.
c10::ScalarType promote_arguments(const Op& op, Stack& arguments);

// Results of the right shapes and dtypes, with no values.
Stack empty_results(const Op& op, Stack arguments);

// Passes `arguments` and then `results` to a C++ kernel, each as the type that it declares.
void call_function(const Op& op, const Kernel& kernel, Arguments arguments, Stack& results);

// Returns the results of a `kernel.launcher`. It raises if that does not take the op's arguments.
Stack call_launcher(const Op& op, const DeviceKernels& kernels, const Launcher& launcher,
                    Arguments arguments);

// Whether `tensor` may be a view of one among `values`.
bool shares_memory(const at::Tensor& tensor, Arguments values);

// Raises unless `results` are what the schema and `plan` promise. They come out contiguous, and
// share memory with nothing, unless the op is composite. Those `written` in place are skipped.
void check_results(const Op& op, const Plan* plan, c10::Device device, Arguments arguments,
                   Stack& results, Positions written = {});

}  // namespace opwright
