// Forward mode. runtime/forward_mode.py computes the tangents.
#include "transforms/autograd.h"

#include <torch/csrc/autograd/forward_grad.h>

namespace opwright {
void attach_tangents(const Op& op, Arguments arguments, Arguments results) {
  Stack values = arguments.vec();
  values.insert(values.end(), results.begin(), results.end());
  const Stack tangents = op.tangents(values);
  size_t next = 0;
  for (const c10::IValue& value : results) {
    for_each_tensor(value, [&](const at::Tensor& result) {
      if (const at::Tensor* tangent = tensor_in(tangents.at(next++))) {
        result._set_fw_grad(*tangent, /*level=*/0, /*is_inplace_op=*/false);
      }
    });
  }
}

void check_saved_tangents(const Op& op, Arguments backward_arguments) {
  const Backward& backward = *op.backward;
  if (op.formula || op.intermediates.bits == 0 || backward.op->backward ||
      !torch::autograd::ForwardADLevel::try_get_by_idx(0)) {
    return;
  }
  for (size_t i = 0; i < backward.sources.size(); ++i) {
    const Source& source = backward.sources[i];
    if (source.of == Source::Of::Output && !backward.taken.has(source.index)) {
      for_each_tensor(backward_arguments[i], [&](const at::Tensor& saved) {
        TORCH_CHECK_NOT_IMPLEMENTED(
            !saved.is_floating_point() && !saved.is_complex(), op.name,
            ": forward mode cannot pass through its backward, which reads `",
            backward.op->argument_name(i), "` but does not take the gradient of that output");
      });
    }
  }
}

}  // namespace opwright
