// A backward formula on the CPU that sums the gradient of a broadcast input as it goes. Autograd
// would first have it written at full size.
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>

#include "execution.h"
#include "layout.h"
#include "memory.h"
#include "staging.h"

namespace opwright {
namespace {

// Shorter sums do not repay the tensors that this sets up.
constexpr int64_t kFewestTerms = 16, kFewestElements = 32768;

// Whether nothing between a call and its kernel would act: no mode, subclass, transform or lazy
// view.
bool reaches_kernel_directly(const Tensors& tensors) {
  constexpr c10::DispatchKeySet kPlain{c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU,
                                       c10::DispatchKey::ADInplaceOrView,
                                       c10::DispatchKey::AutocastCPU};
  const auto is_plain = [&](const at::Tensor* tensor) {
    return kPlain.isSupersetOf(tensor->key_set()) && is_supported(tensor->scalar_type()) &&
           !tensor->_fw_grad(/*level=*/0).defined();
  };
  return !at::GradMode::is_enabled() && std::all_of(tensors.begin(), tensors.end(), is_plain) &&
         c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_);
}

}  // namespace

bool run_summing(const Op& op, Stack& stack,
                 c10::ArrayRef<std::optional<c10::IntArrayRef>> shapes) {
  const Tensors tensors = tensor_operands(op, stack);
  if (!op.formula || !reaches_kernel_directly(tensors)) {
    return false;
  }
  const at::SymDimVector symbolic = broadcast_sizes(op, tensors);
  const c10::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(symbolic);
  const int64_t numel = c10::multiply_integers(sizes);
  const int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  const Promotion promotion = promote(op, stack, at::kCPU);
  const auto is_summed = [&](size_t output) {
    return shapes[output] && at::is_expandable_to(*shapes[output], sizes) &&
           c10::multiply_integers(*shapes[output]) * threads * kFewestTerms <= numel &&
           is_summable(promotion.output_dtype(output));
  };
  bool has_sum = false;
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    has_sum |= is_summed(output);
  }
  if (!has_sum || numel < kFewestElements) {
    return false;
  }

  const at::SymDimVector strides = output_strides(tensors, symbolic);
  c10::SmallVector<at::Tensor, 4> outputs(op.num_outputs()), sums(op.num_outputs());
  for (size_t output = 0; output < outputs.size(); ++output) {
    if (is_summed(output)) {
      at::DimVector padded(1 + sizes.size() - shapes[output]->size(), 1);
      padded.front() = threads;
      padded.append(shapes[output]->begin(), shapes[output]->end());
      sums[output] = at::zeros(padded, at::kDouble);
      outputs[output] = sums[output].select(0, 0).expand(sizes);
    } else if (shapes[output]) {
      outputs[output] =
          empty_on_cpu(sizes, C10_AS_INTARRAYREF_SLOW(strides), promotion.output_dtype(output));
    }
  }
  execute(op, promotion, stack, outputs, /*dense=*/false, sums);
  for (size_t output = 0; output < outputs.size(); ++output) {
    if (sums[output].defined()) {
      outputs[output] =
          sums[output].sum(0).view(*shapes[output]).to(promotion.output_dtype(output));
    }
  }
  stack.assign(outputs.begin(), outputs.end());
  return true;
}

}  // namespace opwright
