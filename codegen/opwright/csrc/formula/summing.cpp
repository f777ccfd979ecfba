#include "formula/summing.h"

#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <cstring>

#include "formula/calls.h"
#include "formula/converting.h"
#include "formula/staging.h"
#include "kernels.h"
#include "tensors/layout.h"
#include "tensors/memory.h"

namespace opwright {
namespace {

// Many short sums do not repay their doubles. A few do, since autograd's own sum is slow to start.
constexpr int64_t kFewestTerms = 16, kFewSums = 2048;

// Whether nothing between a call and its kernel would act: no mode, subclass, transform or lazy
// view.
bool reaches_kernel_directly(const Tensors& tensors) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain{
      Key::CPU,  Key::AutogradCPU,  Key::AutocastCPU, Key::ADInplaceOrView,
      Key::CUDA, Key::AutogradCUDA, Key::AutocastCUDA};
  const auto is_plain = [&](const at::Tensor* tensor) {
    return kPlain.isSupersetOf(tensor->key_set()) && is_supported(tensor->scalar_type()) &&
           !tensor->_fw_grad(/*level=*/0).defined();
  };
  return !at::GradMode::is_enabled() && std::all_of(tensors.begin(), tensors.end(), is_plain) &&
         c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_);
}

// These work on memory directly, since a few of ATen's ops would take longer than a small formula.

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
  convert_run({total.mutable_data_ptr(), total.element_size(), dtype},
              {first, sizeof(double), at::kDouble}, count);
  return total;
}

using Outputs = c10::SmallVector<at::Tensor, 4>;

// The call, once it is known to reach its kernel directly.
struct Summing {
  const Op& op;
  Arguments arguments;
  Shapes shapes;
  Positions known;
  const Promotion& promotion;
  c10::IntArrayRef sizes;

  c10::ScalarType dtype(size_t output) const { return promotion.output_dtype(output, arguments); }

  // The number of sums, or 0 if the output is not wanted or not broadcast.
  int64_t count(size_t output) const {
    const bool fits = shapes[output] && at::is_expandable_to(*shapes[output], sizes);
    const int64_t count = fits ? c10::multiply_integers(*shapes[output]) : 0;
    return count < c10::multiply_integers(sizes) && is_summable(dtype(output)) ? count : 0;
  }
};

// Each output that is worth summing gets a row of zeros for each thread.
Outputs sums_on_cpu(const Summing& call) {
  const int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  const int64_t most = std::max(c10::multiply_integers(call.sizes) / kFewestTerms, kFewSums);
  Outputs sums(call.op.num_outputs());
  for (const size_t i : c10::irange(sums.size())) {
    if (const int64_t count = call.count(i);
        count && count * threads <= most && !call.known.has(i)) {
      sums[i] = empty_on_cpu({threads, count}, at::kDouble);
      std::memset(sums[i].mutable_data_ptr(), 0, sums[i].nbytes());
    }
  }
  return sums;
}

// Whether `shape` broadcasts along leading dims alone, as that of a bias does.
bool has_last_dims(c10::IntArrayRef shape, c10::IntArrayRef sizes) {
  const auto first =
      std::find_if(shape.begin(), shape.end(), [](int64_t size) { return size != 1; });
  return std::equal(first, shape.end(), sizes.end() - (shape.end() - first));
}

// Those that hold so many elements.
c10::IntArrayRef last_dims(c10::IntArrayRef sizes, int64_t count) {
  while (c10::multiply_integers(sizes) > count) {
    sizes = sizes.slice(1);
  }
  return sizes;
}

// Each thread sums some rows of one column, and ATen adds up the few rows that this leaves. All the
// sums have the columns of the widest, with which a narrower one then ends.
Outputs sums_on_device(const Summing& call, const Kernel& kernel, const Tensors& tensors,
                       c10::Device device) {
  constexpr int64_t kEnoughPartials = 1 << 20, kMostTerms = 512, kMostBytes = INT32_MAX;
  const int64_t numel = c10::multiply_integers(call.sizes);
  const auto is_near = [](const at::Tensor* each) {
    return each->storage().nbytes() <= kMostBytes;
  };
  const auto is_bias = [&](size_t i) {
    return call.count(i) && call.count(i) * kFewestTerms <= numel &&
           c10::isFloatingType(kernel.operand_dtypes[i]) &&
           has_last_dims(*call.shapes[i], call.sizes);
  };
  const auto numbers = c10::irange(call.op.num_outputs());
  const auto width = [&](size_t i) { return is_bias(i) ? call.count(i) : 0; };
  int64_t columns = 0;
  for (const size_t i : numbers) {
    columns = std::max(columns, width(i));
  }
  const auto is_short = [&](size_t i) {
    return numel * c10::elementSize(call.dtype(i)) <= kMostBytes;
  };
  if (columns == 0 || !std::all_of(tensors.begin(), tensors.end(), is_near) ||
      !std::all_of(numbers.begin(), numbers.end(), is_short)) {
    return {};
  }
  const int64_t rows = numel / columns;
  // Shorter sums need more memory, which pays only if they then fill the GPU.
  const int64_t fewest = numel < kEnoughPartials ? kFewestTerms : 4;
  const int64_t pieces =
      std::clamp(kEnoughPartials / columns, rows / kMostTerms + 1, rows / fewest + 1);
  Outputs sums(call.op.num_outputs());
  for (const size_t i : numbers) {
    if (is_bias(i)) {
      const c10::ScalarType dtype = at::toOpMathType(kernel.operand_dtypes[i]);
      sums[i] = at::empty({pieces, columns}, at::device(device).dtype(dtype));
    }
  }
  return sums;
}

}  // namespace

bool run_summing(const Op& op, Stack& stack, Shapes shapes, Positions known) {
  const Tensors tensors = tensor_operands(op, stack);
  if (!op.is_elementwise() || !reaches_kernel_directly(tensors)) {
    return false;
  }
  check_storage(op, stack, /*in_place=*/false);
  op.check_requirements(stack);
  const at::SymDimVector sizes = broadcast_sizes(op, tensors);
  const at::SymDimVector layout = output_strides(tensors, sizes);
  const c10::IntArrayRef strides = C10_AS_INTARRAYREF_SLOW(layout);
  const c10::Device device = common_device(op, tensors);
  const Promotion promotion = promote(op, stack, device.type());
  const Summing call{op, stack, shapes, known, promotion, C10_AS_INTARRAYREF_SLOW(sizes)};
  const bool is_mixed = promotion.needs_exact_form || promotion.has_wide_integers;
  if (is_mixed || c10::multiply_integers(call.sizes) == 0) {
    return false;
  }
  const Kernel& kernel = compiled_kernel(op, promotion.kernels, promotion.dtype);
  const bool on_cpu = kernel.loop != nullptr;
  const Outputs sums = on_cpu ? sums_on_cpu(call) : sums_on_device(call, kernel, tensors, device);
  if (std::none_of(sums.begin(), sums.end(), [](auto& each) { return each.defined(); })) {
    return false;
  }
  Outputs outputs(sums.size());
  for (const size_t i : c10::irange(sums.size())) {
    if (sums[i].defined()) {
      outputs[i] = on_cpu
                       ? expanded(sums[i], *shapes[i], call.sizes)
                       : sums[i][0].view(last_dims(call.sizes, sums[i].size(1))).expand(call.sizes);
    } else if (shapes[i] && !known.has(i)) {
      outputs[i] =
          on_cpu ? empty_on_cpu(call.sizes, strides, call.dtype(i))
                 : at::empty_strided(call.sizes, strides, at::device(device).dtype(call.dtype(i)));
    }
  }
  run_elementwise(op, stack, {promotion, device, outputs}, sums);
  for (const size_t i : c10::irange(sums.size())) {
    if (sums[i].defined()) {
      outputs[i] =
          on_cpu ? total_of(sums[i], *shapes[i], call.dtype(i))
                 : sums[i].view({-1, call.count(i)}).sum(0).to(call.dtype(i)).view(*shapes[i]);
    }
  }
  stack.assign(outputs.begin(), outputs.end());
  return true;
}

}  // namespace opwright
