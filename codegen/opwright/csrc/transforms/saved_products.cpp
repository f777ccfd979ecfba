#include "transforms/saved_products.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "attributes.h"
#include "formula/calls.h"
#include "tensors/buffers.h"

namespace opwright {
namespace {

bool requires_grad(const c10::IValue& value) {
  return tensor_in(value) && value.toTensor().requires_grad();
}

// Those of the saver's outputs, after the op's own, that this call's gradients can use.
Positions wanted_extras(const Op& op, Arguments arguments) {
  const Backward& backward = *op.backward;
  Positions wanted;
  for (size_t i = 0; i < backward.gradients.size(); ++i) {
    const size_t input = backward.gradients[i].input;
    if (requires_grad(arguments[input]) && !backward.reader) {
      wanted.add(i);
    } else if (requires_grad(arguments[input]) && backward.reader_serves.has(input)) {
      return {(uint64_t{1} << (backward.saver->num_outputs() - op.num_outputs())) - 1};
    }
  }
  return wanted;
}

}  // namespace

bool may_save_products(const Call& call) {
  const Op& op = call.op;
  const Arguments arguments = call.arguments();
  // A checkpoint's hooks want nothing to be held, and its second run would repeat the work.
  if (!op.backward->saver || has_modes() || at::SavedTensorDefaultHooks::get_hooks()) {
    return false;
  }
  return !has_deferred(op, arguments) &&
         std::all_of(op.operands.begin(), op.operands.end(), [&](size_t position) {
           return !tensor_in(arguments[position]) || has_plain_keys(arguments[position].toTensor());
         });
}

Reductions run_saving_products(const Call& call) {
  const at::AutoDispatchBelowADInplaceOrView below;
  const Op& op = call.op;
  const Op& saver = *op.backward->saver;
  Prepared own = prepare(op, call.arguments(), /*in_place=*/false);
  const Positions extras = wanted_extras(op, call.arguments());
  // A GPU rounds each operand, and in float16 a gradient that is not scaled yet would vanish.
  const bool may_vanish =
      !op.backward->reader && own.device.is_cuda() && own.promotion.dtype == at::kHalf;
  if (runs_in_blocks(own) && extras.bits != 0 && !may_vanish) {
    const size_t count = op.num_outputs();
    Stack arguments = call.arguments().vec();
    arguments.emplace_back(static_cast<int64_t>(((extras.bits + 1) << count) - 1));
    Stack buffers(own.outputs.begin(), own.outputs.end());
    buffers.resize(saver.num_outputs());
    Prepared saving = prepare(saver, arguments, /*in_place=*/false, buffers);
    if (runs_in_blocks(saving)) {
      execute(saver, arguments, saving, /*in_place=*/false);
      Reductions saved(saving.outputs.begin() + count, saving.outputs.end());
      call.finish(saving.outputs);
      return saved;
    }
  }
  execute(op, call.arguments(), own, /*in_place=*/false);
  call.finish(own.outputs);
  return {};
}

bool scale_early_gradients(const Backward& backward, const Reductions& early, Positions wanted,
                           Stack& stack) {
  at::Tensor grad;  // the backward op reads only this one, though it may take others
  for (size_t i = 0; i < backward.sources.size(); ++i) {
    const bool is_seed = backward.sources[i].of == Source::Of::OutputGrad;
    if (is_seed && !backward.op->unread.has(i) && tensor_in(stack[i])) {
      grad = stack[i].toTensor();
    }
  }
  for (const size_t i : wanted) {
    if (!grad.defined() || !early[i].defined()) {
      return false;
    }
  }
  stack.assign(early.size(), {});
  const bool is_one = grad.is_cpu() && grad.item().equal(1);
  for (const size_t i : wanted) {
    stack[i] = is_one ? early[i] : early[i].mul_(grad);
  }
  return true;
}

}  // namespace opwright
