// Where a hand-written kernel writes: to new tensors, or to those that the caller gave.
#include <ATen/ops/empty.h>

#include "hand_written/hand_written.h"
#include "tensors/buffers.h"
#include "tensors/memory.h"
#include "tensors/overlap.h"

namespace opwright {
namespace {

at::Tensor allocate(const Meta& meta, c10::Device device, bool traced) {
  return device.is_cpu() && !traced
             ? empty_on_cpu(C10_AS_INTARRAYREF_SLOW(meta.sizes), meta.dtype)
             : at::empty_symint(meta.sizes, at::TensorOptions(meta.dtype).device(device));
}

bool takes_as_output(const Op& op, size_t output, const at::Tensor& tensor) {
  return tensor.is_contiguous() ||
         (op.hand_written.strided_outputs.has(output) && !repeats_elements(tensor));
}

}  // namespace

Stack allocate_results(const Op& op, const Plan* plan, Arguments arguments, c10::Device device,
                       bool traced, Stack ready) {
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
        direct &=
            position == *op.targets[output] || op.unread.has(position) || !overlap(other, *target);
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

}  // namespace opwright
