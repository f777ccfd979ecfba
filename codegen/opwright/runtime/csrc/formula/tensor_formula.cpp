// The backend kernel of every tensor formula: checks, allocates and executes.
#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "formula/execution.h"
#include "formula/grid.h"
#include "formula/launching.h"
#include "formula/operands.h"
#include "kernels.h"
#include "memory.h"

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
                Arguments arguments, Arguments outputs) {
  TensorOperands operands(plan.placed, kernel, op.formula->batched);
  int64_t largest = 0;
  for (const Arguments values : {arguments, outputs}) {
    for (const c10::IValue& value : values) {
      largest = std::max(largest, tensor_in(value) ? value.toTensor().numel() : 0);
    }
  }
  for (const c10::IValue& output : outputs) {
    operands.add_output(tensor_in(output));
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

// Whether the kernel can write an output straight to its target, with no other tensor seeing that.
bool writes_directly(const Op& op, size_t output, Arguments arguments, c10::ScalarType dtype) {
  const size_t own = *op.targets[output];
  const at::Tensor& target = arguments[own].toTensor();
  at::assert_no_internal_overlap(target);
  bool direct = op.formula->overwrites.has(output) && target.scalar_type() == dtype;
  for (const size_t position : op.operands) {
    const at::Tensor* other = position == own ? nullptr : tensor_in(arguments[position]);
    if (other && other->is_alias_of(target)) {
      if (std::count(op.targets.begin(), op.targets.end(), position) > 0) {
        at::assert_no_overlap(target, *other);
      }
      direct &= at::get_overlap_status(*other, target) == at::MemOverlapStatus::No;
    }
  }
  return direct;
}

}  // namespace

void run_tensor_formula(const Call& call) {
  const Op& op = call.op;
  const Arguments arguments = call.arguments();
  const Tensors tensors = tensor_operands(op, arguments);
  check_readable(op, tensors);
  const c10::Device device = common_device(op, tensors);
  const Promotion promotion = promote(op, arguments, device.type());
  const std::shared_ptr<const Plan> plan = op.planner->plan(arguments, promotion.dtype);

  const Positions wanted = op.wanted_outputs(arguments);
  c10::SmallVector<c10::IValue, 4> outputs;
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    const c10::ScalarType dtype = promotion.output_dtype(output, arguments);
    const c10::SymIntArrayRef sizes = plan->outputs[output]->front().sizes;
    const std::optional<size_t> position = call.in_place ? op.targets[output] : std::nullopt;
    if (const at::Tensor* target = position ? tensor_in(arguments[*position]) : nullptr) {
      check_target(op, *target, *position, sizes, dtype);
      if (device.is_meta() || writes_directly(op, output, arguments, dtype)) {
        outputs.emplace_back(*target);
        continue;
      }
    }
    outputs.emplace_back(!wanted.has(output) ? at::Tensor()
                         : device.is_cpu()
                             ? empty_on_cpu(C10_AS_INTARRAYREF_SLOW(sizes), dtype)
                             : at::empty_symint(sizes, at::TensorOptions(dtype).device(device)));
  }
  if (!device.is_meta()) {
    const Kernel& kernel = compiled_kernel(op, promotion.kernels, promotion.dtype);
    kernel.run ? run_on_cpu(op, promotion, kernel, *plan, arguments, outputs)
               : launch_stages(op, promotion, kernel, *plan, arguments, outputs, device);
  }
  if (!call.in_place) {
    return call.finish(outputs);
  }
  Stack results(outputs.begin(), outputs.end());
  copy_back(op, arguments, results);
  call.finish(results);
}

}  // namespace opwright
