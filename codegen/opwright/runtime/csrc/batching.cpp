// vmap for formulas: the batch becomes one more dim to broadcast over.
#include <ATen/functorch/BatchedTensorImpl.h>

#include "layout.h"
#include "promotion.h"

namespace opwright {
namespace {

namespace functorch = at::functorch;

// `tensor` with its batch dim first, and then `rank` others.
at::Tensor batch_first(const functorch::BatchedTensorImpl& tensor, int64_t rank) {
  at::Tensor physical =
      tensor.bdim() == 0 ? tensor.value() : tensor.value().movedim(tensor.bdim(), 0);
  while (physical.dim() <= rank) {
    physical = physical.unsqueeze(1);
  }
  return physical;
}

void convert_operands(const Op& op, Stack& stack, c10::ScalarType dtype) {
  for (const size_t position : op.operands) {
    const at::Tensor* tensor = tensor_in(stack[position]);
    if (tensor && tensor->scalar_type() != at::kBool) {
      stack[position] = tensor->to(dtype);
    }
  }
}

}  // namespace

void run_batched(const Call& call) {
  const Op& op = call.op;
  const Arguments arguments = call.arguments();
  const std::optional<int64_t> current = current_vmap_level();
  TORCH_CHECK(current.has_value(), op.name, ": a tensor has escaped from inside vmap");
  const int64_t level = *current;
  const at::SymDimVector sizes = broadcast_sizes(op, tensor_operands(op, arguments));

  Stack stack = arguments.vec();
  Positions batched;
  {
    const c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::FuncTorchBatched);
    for (const size_t position : op.operands) {
      const at::Tensor* tensor = tensor_in(arguments[position]);
      const auto* wrapper = tensor ? functorch::maybeGetBatchedImpl(*tensor) : nullptr;
      if (wrapper && wrapper->level() == level) {
        stack[position] = batch_first(*wrapper, static_cast<int64_t>(sizes.size()));
        batched.add(position);
      }
    }
  }
  // A batched 0-d tensor gains a dim, and with it a say in promotion that it must not have.
  const c10::ScalarType dtype = common_dtype(op, arguments);
  const bool promotes_differently = dtype != common_dtype(op, stack);
  for (const std::optional<size_t>& position : op.targets) {
    if (call.in_place && position && batched.bits != 0) {
      TORCH_CHECK(batched.has(*position), "vmap: ", op.name, " in place cannot write a batched ",
                  "result to `", op.argument_name(*position), "`, which is not batched");
      // The kernel checks the dtype.
      check_target(op, arguments, *position, sizes, at::kBool);
    }
  }
  if (call.in_place && promotes_differently) {
    return run_and_copy_back(call);
  }

  const c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::FuncTorchBatched);
  if (promotes_differently) {
    convert_operands(op, stack, dtype);
  }
  op.call(stack, call.in_place);
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    if (call.in_place && op.targets[output]) {
      stack[output] = arguments[*op.targets[output]];
    } else if (const at::Tensor* result = tensor_in(stack[output]); result && batched.bits != 0) {
      stack[output] = functorch::makeBatched(*result, 0, level);
    }
  }
  call.finish(stack);
}

}  // namespace opwright
