#include "transforms/inplace.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/variable.h>

#include <unordered_map>

#include "tensors/layout.h"
#include "tensors/overlap.h"

namespace opwright {
namespace {

// A tensor with no storage is one of torch.func's, which may hide that it requires a gradient.
bool may_be_recorded(const Call& call) {
  bool found = false;
  for (const c10::IValue& value : call.arguments()) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      found |= tensor.requires_grad() || !tensor.has_storage();
    });
  }
  return found && at::GradMode::is_enabled();
}

// Calls `visit(target, position, result)` for each tensor that is to be overwritten.
template <typename Visit>
void for_each_target(const Op& op, Arguments arguments, Arguments results, const Visit& visit) {
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    const std::optional<size_t> position = op.targets[output];
    if (!position || arguments[*position].isNone() || items_in(arguments[*position]).empty()) {
      continue;
    }
    const Arguments targets = items_in(arguments[*position]), values = items_in(results[output]);
    TORCH_CHECK(targets.size() == values.size() && !results[output].isNone(), op.name,
                " in place: `", op.argument_name(*position), "` does not match output ", output);
    for (size_t i = 0; i < targets.size(); ++i) {
      visit(targets[i].toTensor(), *position, values[i].toTensor());
    }
  }
}

}  // namespace

Written written_tensors(const Call& call) {
  Written tensors;
  for (const std::optional<size_t>& position : call.op.targets) {
    if (position) {
      for_each_tensor(call.arguments()[*position], [&](auto& each) { tensors.push_back(each); });
    }
  }
  return tensors;
}

void bump_versions(c10::ArrayRef<at::Tensor> tensors) {
  std::for_each(tensors.begin(), tensors.end(), torch::autograd::impl::bump_version);
}

void run_and_bump_versions(const Call& call) {
  const auto written = written_tensors(call);
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    call.redispatch(c10::after_ADInplaceOrView_keyset);
  }
  bump_versions(written);
}

void copy_back(const Op& op, Arguments arguments, Stack& results) {
  for_each_target(op, arguments, results, [&](auto& target, size_t position, auto& result) {
    check_target(op, target, position, result.sym_sizes(), result.scalar_type());
  });
  for_each_target(op, arguments, results, [](auto& target, size_t, auto& result) {
    if (!target.is_same(result)) {
      target.copy_(result);
    }
  });
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    if (op.targets[output]) {
      results[output] = arguments[*op.targets[output]];
    }
  }
}

Stack results_before_writing(const Call& call) {
  const Op& op = call.op;
  Stack stack = call.arguments().vec();
  if (may_be_recorded(call)) {
    // Autograd may save a target, whose values are about to go.
    std::unordered_map<const c10::TensorImpl*, at::Tensor> originals;
    for (const at::Tensor& target : written_tensors(call)) {
      originals[target.unsafeGetTensorImpl()] = target.clone();
    }
    for (c10::IValue& value : stack) {
      replace_tensors(value, [&](const at::Tensor& each) {
        const auto original = originals.find(each.unsafeGetTensorImpl());
        return original == originals.end() ? each : original->second;
      });
    }
  }
  op.call(stack);
  return stack;
}

// `x.copy_(op(x))`, for tracing and for the cases that a direct write cannot serve.
void run_and_copy_back(const Call& call) {
  check_unrecorded(call);
  check_traced_writes(call);
  Stack results = results_before_writing(call);
  copy_back(call.op, call.arguments(), results);
  call.finish(results);
}

}  // namespace opwright
