// What the in-place form of an op needs, beyond its kernel.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/variable.h>

#include "layout.h"

namespace opwright {

void run_and_bump_versions(const Call& call) {
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    call.redispatch(c10::after_ADInplaceOrView_keyset);
  }
  for (size_t output = 0; output < call.op.num_outputs(); ++output) {
    if (call.op.targets[output]) {
      torch::autograd::impl::bump_version(call.results()[output].toTensor());
    }
  }
}

// `x.copy_(op(x))`, for tracing and for the cases that a direct write cannot serve.
void run_and_copy_back(const Call& call) {
  const Op& op = call.op;
  const Arguments arguments = call.arguments();
  Stack stack = arguments.vec();
  for (const std::optional<size_t>& position : op.targets) {
    // Autograd may save a target, whose values are about to go.
    if (position && at::GradMode::is_enabled() &&
        call.keys.has_any(c10::autograd_dispatch_keyset)) {
      const at::Tensor& target = arguments[*position].toTensor();
      const at::Tensor original = target.clone();
      for (c10::IValue& value : stack) {
        if (value.isTensor() && value.toTensor().is_same(target)) {
          value = original;
        }
      }
    }
  }
  op.call(stack, /*in_place=*/false);
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    if (const auto position = op.targets[output]) {
      const at::Tensor& result = stack[output].toTensor();
      check_target(op, arguments, *position, result.sym_sizes(), result.scalar_type());
    }
  }
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    if (const auto position = op.targets[output]) {
      stack[output] = arguments[*position].toTensor().copy_(stack[output].toTensor());
    }
  }
  call.finish(stack);
}

}  // namespace opwright
