// Serves a batch by one call for each of its samples.
#include "transforms/batching.h"

#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/ops/_add_batch_dim.h>
#include <ATen/ops/_remove_batch_dim.h>
#include <ATen/ops/stack.h>

namespace opwright {

Stack call_for_each_sample(const Op& op, const Stack& arguments, int64_t batch,
                           c10::function_ref<at::Tensor(const at::Tensor&, int64_t)> sample_of) {
  TORCH_CHECK(batch > 0, "vmap: ", op.name, " cannot take an empty batch in these arguments");
  std::vector<Stack> samples(batch, arguments);
  for (int64_t sample = 0; sample < batch; ++sample) {
    for (c10::IValue& value : samples[sample]) {
      replace_tensors(value, [&](const at::Tensor& tensor) { return sample_of(tensor, sample); });
    }
    op.call(samples[sample]);
  }
  Stack results = samples[0];
  for (size_t output = 0; output < results.size(); ++output) {
    size_t item = 0;
    replace_tensors(results[output], [&](const at::Tensor&) {
      std::vector<at::Tensor> parts;
      for (const Stack& sample : samples) {
        parts.push_back(items_in(sample[output]).at(item).toTensor());
      }
      ++item;
      return at::stack(parts);
    });
  }
  return results;
}

// `is_grads_batched` and `vectorize=True` use torch's older vmap, whose own loop takes no list and
// no optional result.
void run_legacy_batched(const Call& call) {
  if (call.in_place()) {
    return run_and_copy_back(call);
  }
  int64_t level = -1, batch = 0;
  for (const c10::IValue& value : call.arguments()) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      const at::BatchedTensorImpl* wrapper = at::maybeGetBatchedImpl(tensor);
      if (wrapper && wrapper->bdims().back().level() > level) {
        level = wrapper->bdims().back().level();
        batch = wrapper->value().size(wrapper->bdims().back().dim());
      }
    });
  }
  const auto sample_of = [&](const at::Tensor& tensor, int64_t sample) {
    return at::isBatchedTensor(tensor)
               ? at::_remove_batch_dim(tensor, level, batch, 0).select(0, sample)
               : tensor;
  };
  Stack results = call_for_each_sample(call.op, call.arguments().vec(), batch, sample_of);
  for (c10::IValue& value : results) {
    replace_tensors(value, [&](auto& result) { return at::_add_batch_dim(result, 0, level); });
  }
  call.finish(results);
}

}  // namespace opwright
