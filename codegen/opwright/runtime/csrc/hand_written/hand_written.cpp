#include "hand_written/hand_written.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/empty.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/DeviceGuard.h>

#include "hand_written/recording.h"
#include "kernels.h"
#include "layout.h"
#include "memory.h"

namespace opwright {
namespace {

bool is_inexact(c10::ScalarType dtype) {
  return c10::isFloatingType(dtype) || c10::isComplexType(dtype);
}

c10::Device device_of_call(const Op& op, Arguments arguments) {
  const Tensors tensors = tensor_operands(op, arguments);
  check_dense(op, tensors);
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
  ready.resize(op.num_outputs());
  const Positions wanted = op.wanted_outputs(arguments);
  for (size_t output = 0; plan && output < ready.size(); ++output) {
    const c10::Argument& declared = op.schema().returns()[output];
    if (!plan->outputs[output] || !ready[output].isNone() || op.views.has(output) ||
        (is_optional(declared) && !wanted.has(output))) {
      continue;
    }
    c10::SmallVector<c10::IValue, 1> items;
    for (const Meta& meta : *plan->outputs[output]) {
      items.emplace_back(allocate(meta, device, traced));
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
    bool direct = target->is_contiguous() && target->scalar_type() == meta.dtype;
    for (const size_t position : op.operands) {
      for_each_tensor(arguments[position], [&](const at::Tensor& other) {
        direct &= position == *op.targets[output] || !other.is_alias_of(*target) ||
                  at::get_overlap_status(other, *target) == at::MemOverlapStatus::No;
      });
    }
    if (direct) {
      results[output] = *target;
    }
  }
  return results;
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

Stack run_kernel(const Op& op, Arguments given, bool in_place) {
  Stack arguments = given.vec();
  const c10::Device device = device_of_call(op, arguments);
  const c10::ScalarType dtype = promote_arguments(op, arguments);
  const DeviceKernels& kernels = kernels_for(op, device, dtype);
  const auto plan = op.planner ? op.planner->plan(arguments, dtype) : nullptr;
  const bool traced = op.is_composite() || device.is_meta();
  if (device.is_meta() && !op.is_composite()) {
    return allocate_results(op, plan.get(), arguments, device, traced);
  }

  c10::OptionalDeviceGuard guard;
  if (!traced && !device.is_cpu()) {
    guard.reset_device(device);
  }
  if (!traced) {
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
    results = allocate_results(op, plan.get(), arguments, device, traced,
                               in_place ? direct_targets(op, *plan, given, arguments) : Stack());
    call_function(op, kernel, arguments, results);
  }
  Positions written;
  for (size_t output = 0; in_place && output < results.size(); ++output) {
    if (op.targets[output] && results[output].is(given[*op.targets[output]])) {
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
  const auto plan = op.planner->plan(arguments, promote_arguments(op, arguments));
  if (device.is_meta() && !op.is_composite()) {
    return allocate_results(op, plan.get(), arguments, device, /*traced=*/true);
  }
  Stack results = op.invoke(arguments);
  check_results(op, plan.get(), device, given, results);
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
  at::native::ResultTypeState state;
  for (const size_t position : op.operands) {
    if (op.hand_written.promoted.has(position)) {
      for_each_tensor(arguments[position], [&](const at::Tensor& tensor) {
        state = at::native::update_result_type_state(tensor, state);
      });
    }
  }
  const c10::ScalarType dtype = at::native::result_type(state);
  if (dtype == c10::ScalarType::Undefined) {
    return c10::get_default_dtype_as_scalartype();
  }
  for (const size_t position : op.operands) {
    if (op.hand_written.promoted.has(position)) {
      replace_tensors(arguments[position], [&](const at::Tensor& tensor) {
        // Masks stay masks, and indices beside floats stay indices.
        const c10::ScalarType own = tensor.scalar_type();
        const bool stays = own == dtype || own == at::kBool || is_inexact(own) != is_inexact(dtype);
        return stays ? tensor : tensor.to(dtype);
      });
    }
  }
  return dtype;
}

Stack empty_results(const Op& op, Stack arguments) {
  const c10::Device device = device_of_call(op, arguments);
  const c10::ScalarType dtype = promote_arguments(op, arguments);
  kernels_for(op, device, dtype);
  return allocate_results(op, op.planner->plan(arguments, dtype).get(), arguments, device,
                          /*traced=*/true);
}

void run_hand_written(const Call& call) {
  const Op& op = call.op;
  // Autocast inside a kernel would give dtypes that neither its plan nor its backward expects.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      op.is_composite() ? c10::DispatchKeySet() : c10::autocast_dispatch_keyset);
  Stack results = op.invoke ? run_invoked(op, call.arguments())
                            : run_kernel(op, call.arguments(), call.in_place);
  if (call.in_place) {
    copy_back(op, call.arguments(), results);
  }
  call.finish(results);
}

}  // namespace opwright
