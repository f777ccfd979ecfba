// The driver of a tensor formula's CPU kernel.
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include "formula/calls.h"
#include "formula/grid.h"
#include "formula/operands.h"

namespace opwright {
namespace {

constexpr Threads kThreads{
    []() -> int64_t { return at::in_parallel_region() ? 1 : at::get_num_threads(); }, share_tasks};

void run_samples(const Kernel& kernel, const TensorOperands& operands, const TensorCall& call,
                 int64_t elements) {
  const auto run = [&](int64_t first, int64_t end) {
    for (int64_t sample = first; sample < end; ++sample) {
      kernel.run({operands.of_sample(sample).data(), call.sizes, call.attributes, kThreads});
    }
  };
  // In a short batch, each sample has all the threads.
  const int64_t threads = kThreads.available(), batch = operands.num_samples();
  const bool is_shared = batch >= 4 * threads || batch % threads == 0;
  if (is_shared && elements > at::internal::GRAIN_SIZE) {
    share_tasks(batch, threads, run);
  } else {
    run(0, batch);
  }
}

}  // namespace

void run_on_cpu(const Op& op, Arguments arguments, const Prepared& call, const Kernel& kernel) {
  int64_t largest = 0;
  for (const c10::IValue& value : arguments) {
    largest = std::max(largest, tensor_in(value) ? value.toTensor().numel() : 0);
  }
  for (const at::Tensor& output : call.outputs) {
    largest = std::max(largest, output.defined() ? output.numel() : 0);
  }
  // A `put` walks only a part of its target, which is then worth no copy.
  const int64_t walked = op.formula->writes_positions ? 0 : largest;
  CpuOperands operands(op, call, kernel);
  for_each_operand(op, arguments, call, [&](const at::Tensor* tensor, bool is_output) {
    is_output ? operands.add_output(tensor, walked) : operands.add_input(tensor, walked);
  });
  for_each_reduction(op, call,
                     [&](const at::Tensor* tensor) { operands.add_output(tensor, /*largest=*/0); });
  const auto attributes = attributes_of(op, arguments, call.promotion.dtype);
  const TensorCall whole{operands.data(), call.plan->placed.sizes.data(), attributes.data(),
                         kThreads};
  try {
    op.formula->batched ? run_samples(kernel, operands, whole, largest) : kernel.run(whole);
  } catch (const std::out_of_range& error) {
    TORCH_CHECK_INDEX(false, op.name, ": ", error.what());
  }
  operands.copy_back();
}

}  // namespace opwright
