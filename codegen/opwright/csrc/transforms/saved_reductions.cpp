#include "transforms/saved_reductions.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/zeros.h>

#include "attributes.h"
#include "formula/calls.h"
#include "tensors/buffers.h"
#include "tensors/layout.h"

namespace opwright {

bool may_save_reductions(const Call& call) {
  const Op& op = call.op;
  const Arguments arguments = call.arguments();
  if (op.backward->reader == nullptr || op.backward->saver || has_deferred(op, arguments)) {
    return false;
  }
  bool is_read = false;
  for (const size_t position : op.operands) {
    if (const at::Tensor* tensor = tensor_in(arguments[position])) {
      if (!has_plain_keys(*tensor)) {
        return false;
      }
      is_read |= op.backward->reader_serves.has(position) && tensor->requires_grad();
    }
  }
  // The reader has no exact form, which integers among the floats may need.
  return is_read && std::all_of(op.formula->integers.begin(), op.formula->integers.end(),
                                [&](size_t position) {
                                  const at::Tensor* tensor = tensor_in(arguments[position]);
                                  return !tensor || tensor->is_floating_point();
                                });
}

Reductions run_saving_reductions(const Call& call) {
  const at::AutoDispatchBelowADInplaceOrView below;
  Reductions reductions;
  Prepared prepared = prepare(call.op, call.arguments(), /*in_place=*/false);
  prepared.reductions = &reductions;
  execute(call.op, call.arguments(), prepared, /*in_place=*/false);
  call.finish(prepared.outputs);
  return reductions;
}

Reductions placeholders_for_reductions(const Call& call) {
  Reductions placeholders;
  if (!at::SavedTensorDefaultHooks::get_hooks()) {
    return placeholders;
  }
  const c10::Device device = common_device(call.op, tensor_operands(call.op, call.arguments()));
  const Promotion promotion = promote(call.op, call.arguments(), device.type());
  const auto plan = call.op.planner->plan(call.arguments(), promotion.dtype);
  const c10::impl::ForceDispatchKeyGuard unseen(c10::default_included_set,
                                                c10::default_excluded_set);
  for (const Meta& meta : plan->placed.saved) {
    const at::Tensor& each =
        placeholders.emplace_back(at::zeros({2}, at::device(device).dtype(meta.dtype)));
    each.unsafeGetTensorImpl()->set_sizes_and_strides(C10_AS_INTARRAYREF_SLOW(meta.sizes),
                                                      at::DimVector(meta.sizes.size(), 0),
                                                      /*storage_offset=*/1);
  }
  return placeholders;
}

bool are_placeholders(const Reductions& reductions) {
  return !reductions.empty() && reductions[0].defined() && reductions[0].storage_offset() != 0;
}

}  // namespace opwright
