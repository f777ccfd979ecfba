#include "transforms/recording.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "second_part.h"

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

void run_below_autograd(const Call& call) {
  if (call.op.is_composite()) {
    const at::AutoDispatchBelowAutograd below;
    run_hand_written(call);
  } else if (call.in_place()) {
    const at::AutoDispatchBelowAutograd below;
    call.redispatch(c10::after_autograd_keyset);
  } else {
    const at::AutoDispatchBelowADInplaceOrView below;
    call.redispatch(c10::after_autograd_keyset);
  }
}

bool needs_recording(const Call& call) {
  const Arguments arguments = call.arguments();
  bool requires_grad = false;
  for (const size_t position : call.op.operands) {
    for_each_tensor(arguments[position],
                    [&](const at::Tensor& tensor) { requires_grad |= tensor.requires_grad(); });
  }
  return requires_grad && at::GradMode::is_enabled();
}

bool needs_tangents(const Call& call) {
  bool found = false;
  for (const size_t position : call.op.operands) {
    for_each_tensor(call.arguments()[position], [&](const at::Tensor& tensor) {
      found |= tensor._fw_grad(/*level=*/0).defined();
    });
  }
  return found && !gives_only_bools(call);
}

bool is_transposing() { return transposing; }

bool set_transposing(bool value) { return std::exchange(transposing, value); }

void run_with_autograd(const Call& call) {
  needs_recording(call) || needs_tangents(call) ? run_differentiably(call)
                                                : run_below_autograd(call);
}

}  // namespace opwright
