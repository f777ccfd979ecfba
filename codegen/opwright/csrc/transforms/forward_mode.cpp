// Forward mode. runtime/forward_mode.py computes the tangents.
#include "transforms/autograd.h"

#include <torch/csrc/autograd/forward_grad.h>

namespace opwright {
namespace {

thread_local bool transposing = false;

// A comparison has no tangent to lose.
bool gives_only_bools(const Call& call) {
  if (!call.op.formula || call.in_place()) {
    return false;
  }
  const auto& variants = call.op.formula->variants;
  return std::all_of(variants.begin(), variants.end(), [](const auto& variant) {
    return !variant || std::all_of(variant->outputs.begin(), variant->outputs.end(),
                                   [](Kind kind) { return kind == Kind::Bool; });
  });
}

}  // namespace

bool needs_tangents(const Call& call) {
  bool found = false;
  for (const size_t position : call.op.operands) {
    for_each_tensor(call.arguments()[position], [&](const at::Tensor& tensor) {
      found |= tensor._fw_grad(/*level=*/0).defined();
    });
  }
  return found && !gives_only_bools(call);
}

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

bool is_transposing() { return transposing; }

bool set_transposing(bool value) { return std::exchange(transposing, value); }

}  // namespace opwright
