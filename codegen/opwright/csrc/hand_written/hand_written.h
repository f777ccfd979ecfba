// The steps of a call to a hand-written kernel, or to what an op invokes.
#pragma once

#include "plan.h"
#include "second_part.h"

namespace opwright {

// The dtype that selects the kernel. Arguments that promote are converted to it.
c10::ScalarType promote_arguments(const Op& op, Stack& arguments);

// A kernel that trusts its shapes must not meet a tensor that only broadcasts to them.
void expand_arguments(const Plan& plan, Stack& arguments);

// Takes the memory from the tensors of a backward op under `no_need_buffer`, so that a read raises.
void withhold_values(const Op& op, Stack& arguments);

// Copies the strided tensors that the kernel does not say it takes.
void make_contiguous(const Op& op, Stack& arguments);

// A view is the kernel's to make, and `ready` has the results that need no memory of their own.
Stack allocate_results(const Op& op, const Plan* plan, Arguments arguments, c10::Device device,
                       bool traced, Stack ready = {});

// The targets that a kernel can write directly: those that no other argument could see change.
Stack direct_targets(const Op& op, const Plan& plan, Arguments given, Arguments arguments);

// The buffers under `out=` that a kernel can write directly.
Stack direct_buffers(const Op& op, const Plan& plan, Arguments buffers, c10::Device device);

// A kernel under `mutates` may have written to a copy that is contiguous, or has its dtype.
void write_back(const Op& op, Arguments given, Arguments passed);

// Passes `arguments` and then `results` to a C++ kernel, each as the type that it declares.
void call_function(const Op& op, const Kernel& kernel, Arguments arguments, Stack& results);

// Returns the results of a `kernel.launcher`. It raises if that does not take the op's arguments.
Stack call_launcher(const Op& op, const DeviceKernels& kernels, const Launcher& launcher,
                    Arguments arguments);

// Raises unless `results` are what the schema and `plan` promise. They come out contiguous, and
// share memory with nothing, unless the op is composite. Those `written` in place are skipped.
void check_results(const Op& op, const Plan* plan, c10::Device device, Arguments arguments,
                   Stack& results, Positions written = {});

}  // namespace opwright
