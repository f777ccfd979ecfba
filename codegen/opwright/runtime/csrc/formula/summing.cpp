// A backward formula on the CPU that sums the gradient of a broadcast input as it goes. Autograd
// would first have it written at full size.
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <cstring>

#include "formula/execution.h"
#include "formula/staging.h"
#include "kernels.h"
#include "layout.h"
#include "memory.h"

namespace opwright {
namespace {

// Many short sums do not repay their doubles. A few do, since autograd's own sum is slow to start.
constexpr int64_t kFewestTerms = 16, kFewSums = 2048;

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

// These work on memory directly, since a few of ATen's ops would take longer than a small formula.

// A row of sums for each thread.
at::Tensor zeroed_sums(int64_t threads, c10::IntArrayRef shape) {
  const at::Tensor sums = empty_on_cpu({threads, c10::multiply_integers(shape)}, at::kDouble);
  std::memset(sums.mutable_data_ptr(), 0, sums.nbytes());
  return sums;
}

// The first thread's sums, which have `shape`, expanded to `sizes`.
at::Tensor expanded(const at::Tensor& sums, c10::IntArrayRef shape, c10::IntArrayRef sizes) {
  const auto geometry =
      at::inferExpandGeometry_dimvector(shape, c10::contiguous_strides(shape), sizes);
  const auto view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(sums.storage()), sums.key_set(), sums.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(geometry.sizes, geometry.strides);
  return view;
}

at::Tensor total_of(const at::Tensor& sums, c10::IntArrayRef shape, c10::ScalarType dtype) {
  double* const first = sums.mutable_data_ptr<double>();
  const int64_t count = sums.size(1);
  for (const double* row = first + count; row < first + sums.numel(); row += count) {
    std::transform(row, row + count, first, first, std::plus<>());
  }
  const at::Tensor total = empty_on_cpu(shape, dtype);
  convert_doubles(first, count, total.mutable_data_ptr(), dtype);
  return total;
}

}  // namespace

bool run_summing(const Op& op, Stack& stack,
                 c10::ArrayRef<std::optional<c10::IntArrayRef>> shapes) {
  const Tensors tensors = tensor_operands(op, stack);
  if (!op.formula || !reaches_kernel_directly(tensors)) {
    return false;
  }
  check_storage(op, stack, /*in_place=*/false);
  const at::SymDimVector symbolic = broadcast_sizes(op, tensors);
  const c10::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(symbolic);
  const int64_t numel = c10::multiply_integers(sizes);
  const int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  const Promotion promotion = promote(op, stack, at::kCPU);
  const auto is_summed = [&](size_t output) {
    if (!shapes[output] || !at::is_expandable_to(*shapes[output], sizes)) {
      return false;
    }
    const int64_t count = c10::multiply_integers(*shapes[output]);
    return count < numel && count * threads <= std::max(numel / kFewestTerms, kFewSums) &&
           is_summable(promotion.output_dtype(output, stack));
  };
  bool has_sum = false;
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    has_sum |= is_summed(output);
  }
  if (!has_sum || !compiled_kernel(op, promotion.kernels, promotion.dtype).loop) {
    return false;
  }

  const at::SymDimVector strides = output_strides(tensors, symbolic);
  c10::SmallVector<at::Tensor, 4> outputs(op.num_outputs()), sums(op.num_outputs());
  for (size_t output = 0; output < outputs.size(); ++output) {
    if (is_summed(output)) {
      sums[output] = zeroed_sums(threads, *shapes[output]);
      outputs[output] = expanded(sums[output], *shapes[output], sizes);
    } else if (shapes[output]) {
      outputs[output] = empty_on_cpu(sizes, C10_AS_INTARRAYREF_SLOW(strides),
                                     promotion.output_dtype(output, stack));
    }
  }
  execute(op, promotion, stack, outputs, /*dense=*/false, sums);
  for (size_t output = 0; output < outputs.size(); ++output) {
    if (sums[output].defined()) {
      outputs[output] =
          total_of(sums[output], *shapes[output], promotion.output_dtype(output, stack));
    }
  }
  stack.assign(outputs.begin(), outputs.end());
  return true;
}

}  // namespace opwright
