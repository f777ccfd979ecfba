#include "hand_written/hand_written.h"

#include <ATen/native/TypeProperties.h>
#include <ATen/ops/empty.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/DeviceGuard.h>

#include "buffers.h"
#include "hand_written/recording.h"
#include "kernels.h"
#include "layout.h"
#include "memory.h"
#include "overlap.h"

namespace opwright {
namespace {

bool is_inexact(c10::ScalarType dtype) {
  return c10::isFloatingType(dtype) || c10::isComplexType(dtype);
}

c10::Device device_of_call(const Op& op, Arguments arguments) {
  Tensors tensors = tensor_operands(op, arguments);
  check_dense(op, tensors);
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

at::Tensor allocate(const Meta& meta, c10::Device device, bool traced) {
  return device.is_cpu() && !traced
             ? empty_on_cpu(C10_AS_INTARRAYREF_SLOW(meta.sizes), meta.dtype)
             : at::empty_symint(meta.sizes, at::TensorOptions(meta.dtype).device(device));
}

// A view is the kernel's to make, and `ready` has the results that need no memory of their own.
Stack allocate_results(const Op& op, const Plan* plan, Arguments arguments, c10::Device device,
                       bool traced, Stack ready = {}) {
  ready.resize(std::max(ready.size(), op.num_declared));
  const Positions wanted = op.wanted_outputs(arguments);
  for (size_t output = 0; plan && output < ready.size(); ++output) {
    const c10::Argument& declared = op.schema().returns()[output];
    if (!plan->outputs[output] || !ready[output].isNone() || op.views.has(output) ||
        (is_optional(declared) && !wanted.has(output))) {
      continue;
    }
    c10::SmallVector<c10::IValue, 1> items;
    for (const Meta& meta : *plan->outputs[output]) {
      // A size that depends on values leaves it to the kernel.
      items.emplace_back(meta.is_known() ? allocate(meta, device, traced) : at::Tensor());
    }
    ready[output] = is_tensor_list(declared) ? tensor_list(items) : std::move(items[0]);
  }
  return ready;
}

// A kernel that trusts its shapes must not meet a tensor that only broadcasts to them.
void expand_arguments(const Plan& plan, Stack& arguments) {
  for (const auto& [position, sizes] : plan.leading) {
    const at::Tensor* tensor = tensor_in(arguments[position]);
    if (!plan.kernel_broadcasts && tensor && sizes &&
        tensor->sym_sizes() != c10::SymIntArrayRef(*sizes)) {
      arguments[position] = tensor->expand_symint(*sizes);
    }
  }
}

void make_contiguous(const Op& op, Stack& arguments) {
  for (const size_t position : op.operands) {
    if (!op.hand_written.strided.has(position)) {
      replace_tensors(arguments[position], [](auto& tensor) { return tensor.contiguous(); });
    }
  }
}

bool takes_as_output(const Op& op, size_t output, const at::Tensor& tensor) {
  return tensor.is_contiguous() ||
         (op.hand_written.strided_outputs.has(output) && !repeats_elements(tensor));
}

// The targets that a kernel can write directly: those that no other argument could see change.
Stack direct_targets(const Op& op, const Plan& plan, Arguments given, Arguments arguments) {
  Stack results(op.num_outputs());
  for (size_t output = 0; output < results.size(); ++output) {
    const at::Tensor* target = op.targets[output] ? tensor_in(given[*op.targets[output]]) : nullptr;
    if (!target || !plan.outputs[output]) {
      continue;
    }
    const Meta& meta = plan.outputs[output]->front();
    check_target(op, *target, *op.targets[output], meta.sizes, meta.dtype);
    bool direct = takes_as_output(op, output, *target) && target->scalar_type() == meta.dtype;
    for (const size_t position : op.operands) {
      for_each_tensor(arguments[position], [&](const at::Tensor& other) {
        direct &= position == *op.targets[output] || !other.is_alias_of(*target) ||
                  !overlap(other, *target);
      });
    }
    if (direct) {
      results[output] = *target;
    }
  }
  return results;
}

Stack direct_buffers(const Op& op, const Plan& plan, Arguments buffers, c10::Device device) {
  Stack results(buffers.size());
  for (size_t output = 0; output < results.size(); ++output) {
    if (plan.outputs[output] && !is_tensor_list(op.schema().returns()[output])) {
      const Meta& meta = plan.outputs[output]->front();
      const at::Tensor* buffer = fitting_buffer(buffers, output, meta.sizes, meta.dtype, device);
      if (buffer && takes_as_output(op, output, *buffer)) {
        results[output] = *buffer;
      }
    }
  }
  return results;
}

// A kernel under `mutates` may have written to a copy that is contiguous, or has its dtype.
void write_back(const Op& op, Arguments given, Arguments passed) {
  for (size_t output = op.num_declared; output < op.num_outputs(); ++output) {
    const size_t position = *op.targets[output];
    const Arguments targets = items_in(given[position]), copies = items_in(passed[position]);
    for (size_t i = 0; i < targets.size(); ++i) {
      if (tensor_in(targets[i]) && !targets[i].is(copies[i])) {
        targets[i].toTensor().copy_(copies[i].toTensor());
      }
    }
  }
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
               c10::Device device) {
  if (const auto known = std::atomic_load(&kept); known && known->device() == device) {
    return known->can_replay() ? known->replay(arguments) : kernel(arguments);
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
  Stack results;
  if (kernels.python) {
    const bool writes = in_place && op.hand_written.python_in_place &&
                        writes_in_python(op, *plan, given, arguments);
    const Callback& kernel = writes ? op.hand_written.python_in_place : kernels.python;
    results = op.hand_written.replays && !traced
                  ? replayed(kernel, plan->recordings[writes], arguments, device)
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
  if (!op.planner) {
    Stack results = op.invoke(given);
    check_results(op, nullptr, at::kMeta, given, results);
    return results;
  }
  Stack arguments = given.vec();
  const c10::Device device = device_of_call(op, arguments);
  const bool is_fake = device.is_meta() && !op.is_composite();
  const auto plan = op.planner->plan(arguments, promote_arguments(op, arguments), is_fake);
  if (is_fake) {
    return allocate_results(op, plan.get(), arguments, device, /*traced=*/true);
  }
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

c10::ScalarType promote_arguments(const Op& op, Stack& arguments) {
  if (op.hand_written.fixed_dtype) {
    return *op.hand_written.fixed_dtype;
  }
  for (const size_t position : op.hand_written.data_type) {
    for (const c10::IValue& item : items_in(arguments[position])) {
      if (tensor_in(item) || item.isInt() || item.isSymInt()) {
        return item.isTensor() ? item.toTensor().scalar_type() : item.toScalarType();
      }
    }
  }
  // torch promotes no 8-bit float, and one that is written is a quantiser's buffer or a cache.
  const auto takes_part = [&](size_t position, const at::Tensor& tensor) {
    const bool is_apart = op.hand_written.is_launcher || (op.mutates() && op.written.has(position));
    return !(is_apart && c10::isFloat8Type(tensor.scalar_type()));
  };
  at::native::ResultTypeState state;
  c10::ScalarType apart = c10::get_default_dtype_as_scalartype();
  for (const size_t position : op.operands) {
    if (op.hand_written.promoted.has(position)) {
      for_each_tensor(arguments[position], [&](const at::Tensor& tensor) {
        if (takes_part(position, tensor)) {
          state = at::native::update_result_type_state(tensor, state);
        } else {
          apart = tensor.scalar_type();
        }
      });
    }
  }
  const c10::ScalarType dtype = at::native::result_type(state);
  if (dtype == c10::ScalarType::Undefined) {
    return apart;
  }
  for (const size_t position :
       op.hand_written.is_launcher ? c10::ArrayRef<size_t>() : op.operands) {
    if (op.hand_written.promoted.has(position)) {
      replace_tensors(arguments[position], [&](const at::Tensor& tensor) {
        // Masks stay masks, and indices beside floats stay indices.
        const c10::ScalarType own = tensor.scalar_type();
        const bool stays = own == dtype || own == at::kBool || is_inexact(own) != is_inexact(dtype);
        return stays || !takes_part(position, tensor) ? tensor : tensor.to(dtype);
      });
    }
  }
  return dtype;
}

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

}  // namespace opwright
