// vmap: the batch becomes one more dim in front, wherever the op can take one.
#include <ATen/functorch/BatchedTensorImpl.h>

#include "formula/promotion.h"
#include "hand_written/hand_written.h"
#include "tensors/layout.h"
#include "transforms/batching.h"

namespace opwright {
namespace {

namespace functorch = at::functorch;

const functorch::BatchedTensorImpl* batched_at(const at::Tensor& tensor, int64_t level) {
  const auto* wrapper = functorch::maybeGetBatchedImpl(tensor);
  return wrapper && wrapper->level() == level ? wrapper : nullptr;
}

// The samples of one vmap, and the arguments that differ between them.
struct Batch {
  int64_t level;
  c10::SymInt size;
  Positions arguments;

  // `tensor` with the batch as its first dim, and then at least `rank` others.
  at::Tensor in_front(const at::Tensor& tensor, int64_t rank) const {
    const auto* wrapper = batched_at(tensor, level);
    at::Tensor physical = !wrapper               ? tensor.unsqueeze(0)
                          : wrapper->bdim() == 0 ? wrapper->value()
                                                 : wrapper->value().movedim(wrapper->bdim(), 0);
    while (physical.dim() <= rank) {
      physical = physical.unsqueeze(1);
    }
    return physical;
  }

  // Hands back `results`, which have the batch as their first dim.
  void finish(const Call& call, Stack results) const {
    for (size_t output = 0; output < results.size(); ++output) {
      if (call.in_place() && call.op.targets[output]) {
        results[output] = call.arguments()[*call.op.targets[output]];
      } else if (arguments.bits != 0) {
        replace_tensors(results[output],
                        [&](auto& x) { return functorch::makeBatched(x, 0, level); });
      }
    }
    call.finish(results);
  }
};

Stack call_in_loop(const Op& op, const Stack& arguments, const Batch& batch) {
  const int64_t count = batch.size.guard_int(__FILE__, __LINE__);
  // For an empty batch, a formula runs on one sample of zeros, which gives the shapes and dtypes.
  const bool is_made_up = count == 0 && op.formula;
  Stack results = call_for_each_sample(
      op, arguments, is_made_up ? 1 : count, [&](auto& tensor, int64_t sample) {
        const auto* wrapper = batched_at(tensor, batch.level);
        if (wrapper && is_made_up) {
          return wrapper->value().sum(wrapper->bdim()).to(tensor.scalar_type());
        }
        return wrapper ? wrapper->value().select(wrapper->bdim(), sample) : tensor;
      });
  for (c10::IValue& value : results) {
    replace_tensors(value, [&](auto& each) { return is_made_up ? each.narrow(0, 0, 0) : each; });
  }
  return results;
}

// The arguments, with each 0-d CPU tensor on the device of the others, since it may gain a dim.
Stack on_one_device(const Call& call) {
  Stack stack = call.arguments().vec();
  const Tensors tensors = tensor_operands(call.op, stack);
  const auto decides = [](const at::Tensor* tensor) { return !is_cpu_scalar(*tensor); };
  if (const auto first = std::find_if(tensors.begin(), tensors.end(), decides);
      first != tensors.end()) {
    move_cpu_scalars(call.op, stack, (*first)->device());
  }
  return stack;
}

void batch_elementwise(const Call& call, const Batch& batch) {
  const Op& op = call.op;
  const Arguments arguments = call.arguments();
  const at::SymDimVector sizes = broadcast_sizes(op, tensor_operands(op, arguments));

  // A 0-d CPU tensor that is not batched stays there, since a kernel takes it by value.
  Stack stack = arguments.vec();
  const Stack moved = call.in_place() ? stack : on_one_device(call);
  for (const size_t position : op.operands) {
    if (batch.arguments.has(position)) {
      const c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::FuncTorchBatched);
      stack[position] = batch.in_front(moved[position].toTensor(), sizes.size());
    }
  }
  for (const std::optional<size_t>& position : op.targets) {
    if (call.in_place() && position) {
      TORCH_CHECK(batch.arguments.has(*position), "vmap: ", op.name, " in place cannot write a ",
                  "batched result to `", op.argument_name(*position), "`, which is not batched");
      // The kernel checks the dtype.
      check_target(op, arguments[*position].toTensor(), *position, sizes, at::kBool);
    }
  }
  if (call.in_place() && has_odd_scalar(op, arguments, stack)) {
    return run_and_copy_back(call);
  }

  const c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::FuncTorchBatched);
  if (!settle_scalars(op, arguments, stack)) {
    return batch.finish(call, call_in_loop(op, moved, batch));
  }
  op.call(stack, call.form);
  batch.finish(call, std::move(stack));
}

// Whether one call can serve the whole batch. An output that sums over leading dims rules it out.
bool takes_batch(const Op& op, const Plan& plan, Arguments arguments, c10::ScalarType dtype,
                 const Batch& batch) {
  // An empty batch has no samples for the kernel to mix.
  const bool is_empty = batch.size.maybe_as_int() == 0;
  if (!op.hand_written.takes_batch && !is_empty) {
    return false;
  }
  Positions leading;
  bool promotes_differently = false;
  for (const auto& [position, sizes] : plan.leading) {
    leading.add(position);
    // A 0-d tensor would gain a dim, and with it a say in promotion that it must not have.
    for_each_tensor(arguments[position], [&](const at::Tensor& tensor) {
      const c10::ScalarType own = tensor.scalar_type();
      promotes_differently |= tensor.dim() == 0 && own != dtype && kind_of(own) == kind_of(dtype);
    });
  }
  if (promotes_differently && !is_empty) {
    return false;
  }
  const Positions wanted = op.wanted_outputs(arguments);
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    if (wanted.has(output) && !plan.batched_outputs.has(output)) {
      return false;
    }
  }
  return (batch.arguments.bits & ~leading.bits) == 0;
}

Stack call_for_batch(const Op& op, const Plan& plan, Stack stack, const Batch& batch) {
  for (const auto& entry : plan.leading) {
    replace_tensors(stack[entry.first], [&](const at::Tensor& tensor) {
      at::SymDimVector sizes = entry.second.value_or(at::SymDimVector(tensor.sym_sizes()));
      const at::Tensor physical =
          batched_at(tensor, batch.level) ? batch.in_front(tensor, sizes.size()) : tensor;
      sizes.insert(sizes.begin(), batch.size);
      const at::Tensor whole = plan.kernel_broadcasts ? physical : physical.expand_symint(sizes);
      // A launcher takes tensors as they are, and none of its callers has made these strides.
      return op.hand_written.is_launcher ? whole.contiguous() : whole;
    });
  }
  for (const auto& [position, value] : plan.batched_attributes) {
    stack[position] = value;
  }
  op.call(stack);
  for (size_t output = 0; output < stack.size(); ++output) {
    if (!plan.batched_outputs.has(output)) {
      stack[output] = is_optional(op.schema().returns()[output]) ? c10::IValue() : at::Tensor();
    }
  }
  return stack;
}

void batch_hand_written(const Call& call, const Batch& batch) {
  const Op& op = call.op;
  Stack stack = on_one_device(call);
  std::shared_ptr<const Plan> plan;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  if (op.planner && !op.formula) {
    dtype = promote_arguments(op, stack);
    plan = op.planner->plan(stack, dtype);
  }

  const c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::FuncTorchBatched);
  const bool is_one_call = plan && takes_batch(op, *plan, stack, dtype, batch);
  batch.finish(
      call, is_one_call ? call_for_batch(op, *plan, stack, batch) : call_in_loop(op, stack, batch));
}

// The batch is one more dim in front of every tensor, which the op's batched twin takes. Where the
// op is that twin, under a second vmap, the two batches are joined.
void batch_tensor_formula(const Call& call, const Batch& batch) {
  const Op& op = call.op;
  const Stack sample = on_one_device(call);
  const auto plan = op.planner->plan(sample, promote(op, sample, at::kMeta).dtype);
  const auto inner = op.formula->batched
                         ? std::optional(tensor_operands(op, sample)[0]->sym_size(0))
                         : std::nullopt;

  const c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::FuncTorchBatched);
  Stack stack = sample;
  for (const size_t position : op.operands) {
    replace_tensors(stack[position], [&](const at::Tensor& tensor) {
      // With all the dims of `...`, a gradient can be summed to this shape as it broadcasts.
      int64_t rank = tensor.dim();
      for (const auto& [leading, sizes] : plan->leading) {
        rank = leading == position ? sizes->size() : rank;
      }
      at::Tensor physical = batch.in_front(tensor, rank);
      at::SymDimVector sizes(physical.sym_sizes());
      sizes[0] = batch.size;
      physical = physical.expand_symint(sizes);
      return inner ? physical.flatten(0, 1) : physical;
    });
  }
  if (!settle_scalars(op, sample, stack)) {
    return batch.finish(call, call_in_loop(op, sample, batch));
  }
  op.batched->call(stack);
  for (c10::IValue& value : stack) {
    replace_tensors(value, [&](const at::Tensor& result) {
      return inner ? result.unflatten_symint(0, {batch.size, *inner}) : result;
    });
  }
  batch.finish(call, std::move(stack));
}

}  // namespace

void run_batched(const Call& call) {
  const Op& op = call.op;
  const std::optional<int64_t> level = current_vmap_level();
  TORCH_CHECK(level.has_value(), op.name, ": a tensor has escaped from inside vmap");
  if (call.in_place() && !op.is_elementwise()) {
    return run_and_copy_back(call);
  }
  Batch batch{*level, 0, {}};
  for (const size_t position : op.operands) {
    for_each_tensor(call.arguments()[position], [&](const at::Tensor& tensor) {
      if (const auto* wrapper = batched_at(tensor, *level)) {
        batch.arguments.add(position);
        batch.size = wrapper->value().sym_size(wrapper->bdim());
      }
    });
  }
  if (batch.arguments.bits == 0) {  // only an outer vmap has a batch here
    const c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::FuncTorchBatched);
    Stack stack = call.arguments().vec();
    op.call(stack, call.form);
    return batch.finish(call, std::move(stack));
  }
  const auto run = op.is_elementwise() ? batch_elementwise
                   : op.batched        ? batch_tensor_formula
                                       : batch_hand_written;
  run(call, batch);
}

}  // namespace opwright
