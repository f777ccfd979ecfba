#include "hand_written/hand_written.h"

#include <c10/core/DeviceGuard.h>

#include "hand_written/recording.h"
#include "kernels.h"
#include "tensors/layout.h"
#include "tensors/overlap.h"
#include "transforms/inplace.h"

namespace opwright {
namespace {

c10::Device device_of_call(const Op& op, Arguments arguments) {
  Tensors tensors = tensor_operands(op, arguments);
  if (op.hand_written.is_launcher) {  // it may take CPU tensors beside those of its device
    tensors.erase(
        std::remove_if(tensors.begin(), tensors.end(), [](auto* t) { return t->is_cpu(); }),
        tensors.end());
  }
  const c10::Device device = common_device(op, tensors);
  return op.place && !arguments[*op.place].isNone() ? arguments[*op.place].toDevice() : device;
}

const DeviceKernels& kernels_for(const Op& op, c10::Device device, c10::ScalarType dtype) {
  const DeviceKernels* kernels = find_kernels(op, device.type(), dtype);
  if (kernels == nullptr) {
    refuse_dtype(op, device.type(), dtype, dtype);
  }
  return *kernels;
}

bool writes_in_python(const Op& op, const Plan& plan, Arguments given, Arguments arguments) {
  const Stack direct = direct_targets(op, plan, given, arguments);
  for (size_t output = 0; output < direct.size(); ++output) {
    if (op.targets[output] && !direct[output].is(arguments[*op.targets[output]])) {
      return false;
    }
  }
  return true;
}

Stack replayed(const Callback& kernel, std::shared_ptr<const Recording>& kept, Arguments arguments,
               c10::Device device, bool writes) {
  if (const auto known = std::atomic_load(&kept); known && known->device() == device) {
    if (!known->can_replay()) {
      return kernel(arguments);
    }
    try {
      return known->replay(arguments);
    } catch (const c10::Error&) {
      if (!writes) {
        kernel(arguments);  // it raises the same, under the name of this op
      }
      throw;
    }
  }
  Stack results;
  std::atomic_store(&kept, std::make_shared<const Recording>(kernel, arguments, device, results));
  return results;
}

Stack run_kernel(const Op& op, Arguments given, bool in_place, Arguments buffers = {}) {
  Stack arguments = given.vec();
  const c10::Device device = device_of_call(op, arguments);
  const c10::ScalarType dtype = promote_arguments(op, arguments);
  const DeviceKernels& kernels = kernels_for(op, device, dtype);
  const bool is_fake = device.is_meta() && !op.is_composite();
  const auto plan = op.planner ? op.planner->plan(arguments, dtype, is_fake) : nullptr;
  const bool traced = op.is_composite() || is_fake;
  if (is_fake) {
    return allocate_results(op, plan.get(), arguments, device, traced);
  }

  c10::OptionalDeviceGuard guard;
  if (!traced && !device.is_cpu()) {
    guard.reset_device(device);
  }
  if (!traced && !op.hand_written.is_launcher) {
    move_cpu_scalars(op, arguments, device);
    expand_arguments(*plan, arguments);
  }
  withhold_values(op, arguments);
  Stack results;
  if (kernels.python) {
    const bool writes = in_place && op.hand_written.python_in_place &&
                        writes_in_python(op, *plan, given, arguments);
    const Callback& kernel = writes ? op.hand_written.python_in_place : kernels.python;
    results =
        op.hand_written.replays && !traced
            ? replayed(kernel, plan->recordings[writes], arguments, device, writes || op.mutates())
            : kernel(arguments);
  } else {
    const Kernel& kernel = compiled_kernel(op, kernels, dtype);
    if (!traced) {
      make_contiguous(op, arguments);
    }
    if (kernel.launcher) {
      results = call_launcher(op, kernels, *kernel.launcher, arguments);
    } else {
      Stack ready = in_place          ? direct_targets(op, *plan, given, arguments)
                    : buffers.empty() ? Stack()
                                      : direct_buffers(op, *plan, buffers, device);
      results = allocate_results(op, plan.get(), arguments, device, traced, std::move(ready));
      call_function(op, kernel, arguments, results);
    }
  }
  write_back(op, given, arguments);
  Positions written;
  for (size_t output = 0; output < results.size(); ++output) {
    if ((in_place && op.targets[output] && results[output].is(given[*op.targets[output]])) ||
        (!buffers.empty() && tensor_in(buffers[output]) && results[output].is(buffers[output]))) {
      written.add(output);
    }
  }
  check_results(op, plan.get(), device, given, results, written);
  return results;
}

Stack run_invoked(const Op& op, Arguments given) {
  tensor_operands(op, given);  // refuses None
  Stack arguments = given.vec();
  c10::Device device = at::kMeta;
  std::shared_ptr<const Plan> plan;
  if (op.planner) {
    device = device_of_call(op, arguments);
    const bool is_fake = device.is_meta() && !op.is_composite();
    plan = op.planner->plan(arguments, promote_arguments(op, arguments), is_fake);
    if (is_fake) {
      return allocate_results(op, plan.get(), arguments, device, /*traced=*/true);
    }
  }
  withhold_values(op, arguments);
  Stack results = op.invoke(arguments);
  write_back(op, given, arguments);
  check_results(op, plan.get(), device, given, results);
  return results;
}

// The kernel itself writes the arguments under `mutates`, so the functional form gives it copies.
Stack run_mutating(const Call& call) {
  const Op& op = call.op;
  separate_written(call);
  Stack arguments = call.arguments().vec();
  for (size_t output = op.num_declared; !call.in_place() && output < op.num_outputs(); ++output) {
    replace_tensors(arguments[*op.targets[output]],
                    [](auto& tensor) { return tensor.clone(at::MemoryFormat::Contiguous); });
  }
  Stack results = op.invoke ? run_invoked(op, arguments) : run_kernel(op, arguments, false);
  while (results.size() < op.num_outputs()) {
    results.push_back(arguments[*op.targets[results.size()]]);
  }
  return results;
}

}  // namespace

Stack empty_results(const Op& op, Stack arguments) {
  const c10::Device device = device_of_call(op, arguments);
  const c10::ScalarType dtype = promote_arguments(op, arguments);
  kernels_for(op, device, dtype);
  const auto plan = op.planner->plan(arguments, dtype, /*is_fake=*/true);
  return allocate_results(op, plan.get(), arguments, device, /*traced=*/true,
                          Stack(op.num_outputs()));
}

void run_hand_written(const Call& call) {
  const Op& op = call.op;
  // Autocast inside a kernel would give dtypes that neither its plan nor its backward expects.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      op.is_composite() ? c10::DispatchKeySet() : c10::autocast_dispatch_keyset);
  Stack results = op.mutates() ? run_mutating(call)
                  : op.invoke  ? run_invoked(op, call.arguments())
                               : run_kernel(op, call.arguments(), call.in_place(), call.buffers);
  if (call.in_place() && !op.mutates()) {
    copy_back(op, call.arguments(), results);
  }
  call.finish(results);
}

void run_composite(const Call& call) {
  if (call.in_place() && !call.op.mutates()) {
    run_and_copy_back(call);
  } else if (run_distributed(call)) {
    return;
  } else if (call.op.backward) {
    run_with_autograd(call);
  } else if (call.in_place()) {
    check_unrecorded(call);
    const auto written = written_tensors(call);
    run_hand_written(call);
    bump_versions(written);  // an op from TORCH_LIBRARY does not
  } else {
    run_hand_written(call);
  }
}

}  // namespace opwright
