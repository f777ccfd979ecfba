// The backend kernel of every tensor formula: checks, allocates and executes.
#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "formula/calls.h"
#include "formula/execution.h"
#include "formula/grid.h"
#include "formula/launching.h"
#include "formula/mixed.h"
#include "formula/operands.h"
#include "tensors/buffers.h"
#include "tensors/memory.h"
#include "tensors/overlap.h"

namespace opwright {
namespace {

constexpr Threads kThreads{
    []() -> int64_t { return at::in_parallel_region() ? 1 : at::get_num_threads(); }, share_tasks};

void run_samples(const Kernel& kernel, const TensorOperands& operands, const TensorCall& call,
                 int64_t batch, int64_t elements) {
  const auto run = [&](int64_t first, int64_t end) {
    for (int64_t sample = first; sample < end; ++sample) {
      kernel.run({operands.of_sample(sample).data(), call.sizes, call.attributes, kThreads});
    }
  };
  // In a short batch, each sample has all the threads.
  const int64_t threads = kThreads.available();
  const bool is_shared = batch >= 4 * threads || batch % threads == 0;
  if (is_shared && elements > at::internal::GRAIN_SIZE) {
    share_tasks(batch, threads, run);
  } else {
    run(0, batch);
  }
}

void run_on_cpu(const Op& op, const Promotion& promotion, const Kernel& kernel, const Plan& plan,
                Arguments arguments, c10::ArrayRef<at::Tensor> outputs) {
  TensorOperands operands(plan.placed, kernel, op.formula->batched);
  int64_t largest = 0;
  for (const c10::IValue& value : arguments) {
    largest = std::max(largest, tensor_in(value) ? value.toTensor().numel() : 0);
  }
  for (const at::Tensor& output : outputs) {
    largest = std::max(largest, output.defined() ? output.numel() : 0);
    operands.add_output(output.defined() ? &output : nullptr);
  }
  for (const size_t position : op.operands) {
    const bool is_read = promotion.variant.reads.has(position);
    operands.add_input(is_read ? tensor_in(arguments[position]) : nullptr, largest);
  }
  const auto attributes = attributes_of(op, arguments, promotion.dtype);
  const TensorCall call{operands.data(), plan.placed.sizes.data(), attributes.data(), kThreads};
  try {
    op.formula->batched ? run_samples(kernel, operands, call,
                                      plan.outputs[0]->front().sizes[0].expect_int(), largest)
                        : kernel.run(call);
  } catch (const std::out_of_range& error) {
    TORCH_CHECK_INDEX(false, op.name, ": ", error.what());
  }
}

void run_kernel(const Op& op, const Promotion& promotion, const Plan& plan, Arguments arguments,
                const Prepared& call) {
  if (C10_UNLIKELY(promotion.needs_exact_form)) {
    const ExactCall exact(op, promotion, arguments);
    const auto own = exact.op.planner->plan(exact.arguments, promotion.dtype);
    return run_kernel(exact.op, exact.promotion, *own, exact.arguments, call);
  }
  const Kernel& kernel = kernel_of(op, promotion);
  kernel.run ? run_on_cpu(op, promotion, kernel, plan, arguments, call.outputs)
             : launch_stages(op, promotion, kernel, plan, arguments, call.outputs, call.device);
}

// Whether the kernel can write an output straight to its target, with no other tensor seeing that.
bool writes_directly(const Op& op, size_t output, Arguments arguments, c10::ScalarType dtype) {
  const size_t own = *op.targets[output];
  const at::Tensor& target = arguments[own].toTensor();
  at::assert_no_internal_overlap(target);
  bool direct = op.formula->overwrites.has(output) && target.scalar_type() == dtype;
  for (const size_t position : op.operands) {
    const at::Tensor* other = position == own ? nullptr : tensor_in(arguments[position]);
    if (other && !op.unread.has(position) && overlap(*other, target)) {
      direct = false;
    }
    if (other && op.written.has(position)) {
      at::assert_no_overlap(target, *other);
    }
  }
  return direct;
}

// Whether another output still needs the tail that this one's target has now.
bool lends_its_tail(const Op& op, const Placed& placed, size_t output) {
  return std::any_of(placed.tails.begin(), placed.tails.end(), [&](const Placed::Tail& tail) {
    return tail.source == static_cast<int64_t>(*op.targets[output]) &&
           tail.output != static_cast<int64_t>(output);
  });
}

// The kernel has written only what lies in front of each tail.
void fill_tails(const Placed& placed, Arguments arguments, c10::ArrayRef<at::Tensor> outputs) {
  for (const Placed::Tail& tail : placed.tails) {
    const at::Tensor& output = outputs[tail.output];
    const at::Tensor* source = tail.source < 0 ? nullptr : tensor_in(arguments[tail.source]);
    if (output.defined() && output.size(-1) > tail.start && !(source && source->is_same(output))) {
      const at::Tensor target = output.slice(-1, tail.start);
      source ? target.copy_(source->slice(-1, tail.start)) : target.zero_();
    }
  }
}

}  // namespace

Prepared prepare_tensor_formula(const Op& op, Arguments arguments, bool in_place,
                                Arguments buffers) {
  const Tensors tensors = tensor_operands(op, arguments);
  check_readable(op, tensors);
  const c10::Device device = common_device(op, tensors);
  Prepared call{promote(op, arguments, device.type()), device};
  call.plan = op.planner->plan(arguments, call.promotion.dtype);

  const Positions wanted = op.wanted_outputs(arguments);
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    const c10::ScalarType dtype = call.promotion.output_dtype(output, arguments);
    const c10::SymIntArrayRef sizes = call.plan->outputs[output]->front().sizes;
    const std::optional<size_t> position = in_place ? op.targets[output] : std::nullopt;
    const at::Tensor* memory = fitting_buffer(buffers, output, sizes, dtype, device);
    if (const at::Tensor* target = position ? tensor_in(arguments[*position]) : nullptr) {
      check_target(op, *target, *position, sizes, dtype);
      // An exact form has loops of its own, which may read the target again.
      const bool is_direct = device.is_meta() || (writes_directly(op, output, arguments, dtype) &&
                                                  !lends_its_tail(op, call.plan->placed, output) &&
                                                  !call.promotion.needs_exact_form);
      memory = is_direct ? target : nullptr;
    }
    call.outputs.push_back(memory                ? *memory
                           : !wanted.has(output) ? at::Tensor()
                           : device.is_cpu()
                               ? empty_on_cpu(C10_AS_INTARRAYREF_SLOW(sizes), dtype)
                               : at::empty_symint(sizes, at::TensorOptions(dtype).device(device)));
  }
  return call;
}

void execute_tensor_formula(const Op& op, Arguments arguments, Prepared& call, bool in_place) {
  if (!call.device.is_meta()) {
    run_kernel(op, call.promotion, *call.plan, arguments, call);
    fill_tails(call.plan->placed, arguments, call.outputs);
  }
  for (size_t output = 0; in_place && output < op.num_outputs(); ++output) {
    if (const std::optional<size_t> position = op.targets[output]) {
      const at::Tensor* target = tensor_in(arguments[*position]);
      if (target && !target->is_same(call.outputs[output])) {
        target->copy_(call.outputs[output]);
      }
      call.outputs[output] = target ? *target : at::Tensor();
    }
  }
}

void run_tensor_formula(const Call& call) {
  separate_written(call);
  const Arguments arguments = call.arguments();
  Prepared prepared = prepare_tensor_formula(call.op, arguments, call.in_place(), call.buffers);
  execute_tensor_formula(call.op, arguments, prepared, call.in_place());
  call.finish(prepared.outputs);
}

}  // namespace opwright
