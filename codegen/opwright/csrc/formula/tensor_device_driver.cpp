// The driver of a tensor formula's device kernel. A tensor that the kernel does not take as it lies
// goes through a copy.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/searchsorted.h>
#include <c10/core/DeviceGuard.h>

#include "formula/operands.h"
#include "tensors/unfolded.h"

namespace opwright {
namespace {

// The samples of `vmap` lie along a dim of the grid, which holds no more.
constexpr int64_t kMostSamples = 65535;

class DeviceOperands : public TensorOperands {
 public:
  DeviceOperands(const Op& op, const Prepared& call, const Kernel& kernel)
      : TensorOperands(op, call, kernel), device_(call.device) {
    dims_.reserve(2 * placed_.operands.size());
  }

  void add(const at::Tensor* given, bool is_output) {
    const std::vector<Placed::Axis>& axes = placed_.operands[operands_.size()];
    const DeviceOperand& takes = kernel_.device_operands[operands_.size()];
    c10::ScalarType dtype = kernel_.operand_dtypes[operands_.size()];
    operands_.push_back({nullptr, axes_.end()});
    batch_strides_.push_back(0);
    if (given == nullptr || given->numel() == 0) {
      return axes_.append(std::max<size_t>(axes.size(), 1), {0, false, dtype});
    }
    dtype = takes.takes(given->scalar_type()) ? given->scalar_type() : dtype;
    const bool converts = given->scalar_type() != dtype || given->device() != device_;
    at::Tensor tensor = converts && !is_output ? given->to(device_, dtype) : *given;
    Unfolded layout(tensor, axes, placed_.rest, batched_);
    if ((converts && is_output) || layout.most_runs() > (takes.takes_dims ? 2 : 1)) {
      const at::Tensor view = tensor.as_strided(layout.sizes, layout.strides);
      tensor = at::empty(layout.sizes, view.options().device(device_).dtype(dtype));
      layout.strides = at::DimVector(tensor.strides());
      if (is_output) {
        copies_back_.emplace_back(view, tensor);
      } else {
        tensor.copy_(view);
      }
    }
    const int64_t bytes = tensor.element_size();
    axes_.append(axes.empty(), {0, false, dtype});
    for (const size_t axis : c10::irange(axes.size())) {
      const auto runs = layout.runs_of(axis);
      Axis& added = axes_.emplace_back(Axis{runs[0].stride * bytes, false, dtype});
      if (runs.size() == 2) {
        added.dims = dims_.end(), added.num_dims = 2;
        for (const auto& [size, stride] : runs) {
          dims_.push_back({size, stride * bytes});
        }
      }
    }
    operands_.back().data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
    operands_.back().sample_stride = batch_strides_.back() = layout.strides[0] * bytes;
    held_.push_back(std::move(tensor));
  }

  void copy_back() const {
    for (const auto& [output, written] : copies_back_) {
      output.copy_(written);
    }
  }

 private:
  c10::Device device_;
  c10::SmallVector<Dim, 16> dims_;  // the axes point into it, so it must not grow
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 2> copies_back_;
};

void sort_positions(const Sorting& sorting, int64_t samples, c10::Device device) {
  const auto options = at::device(device).dtype(at::kLong);
  const int64_t starts = sorting.size + 1;
  const at::Tensor positions = at::from_blob(sorting.positions, {samples, sorting.count},
                                             {sorting.positions_a_sample, 1}, options);
  const at::Tensor groups = at::from_blob(sorting.groups, {samples, starts + sorting.count},
                                          {sorting.groups_a_sample, 1}, options);
  const auto [sorted, numbers] = positions.contiguous().sort(/*stable=*/true, 1, false);
  const at::Tensor wanted = at::arange(starts, options).expand({samples, starts}).contiguous();
  groups.slice(1, 0, starts).copy_(at::searchsorted(sorted, wanted).add_(starts));
  groups.slice(1, starts).copy_(numbers);
}

void select_keys(const Selection& selection, int64_t samples, c10::Device device) {
  const auto [first, rows, size, count, keys_a_row, keys_a_sample, may_tie] = selection;
  const at::Tensor keys =
      at::from_blob(first, {samples, rows, size + count}, {keys_a_sample, keys_a_row, 1},
                    at::device(device).dtype(at::kLong));
  const at::Tensor given = keys.slice(2, 0, size);
  const auto best =
      may_tie ? given.sort(/*stable=*/true, 2, /*descending=*/true) : given.topk(count);
  keys.slice(2, size).copy_(std::get<1>(best).slice(2, 0, count));
}

}  // namespace

void run_on_device(const Op& op, Arguments arguments, const Prepared& call, const Kernel& kernel) {
  const c10::DeviceGuard guard(call.device);
  DeviceOperands operands(op, call, kernel);
  for_each_operand(op, arguments, call,
                   [&](auto* tensor, bool is_output) { operands.add(tensor, is_output); });
  for_each_reduction(op, call, [&](const at::Tensor* tensor) { operands.add(tensor, true); });
  const auto attributes = attributes_of(op, arguments, call.promotion.dtype);
  for (int64_t first = 0; first < operands.num_samples(); first += kMostSamples) {
    const int64_t samples = std::min(kMostSamples, operands.num_samples() - first);
    // torch's allocator hands a freed block only to later work on the same stream.
    c10::SmallVector<at::Tensor, 4> memory;
    const auto allocate = [&](int64_t bytes) {
      return memory.emplace_back(at::empty({bytes}, at::device(call.device).dtype(at::kByte)))
          .data_ptr();
    };
    const auto sort = [&](const Sorting& each) { sort_positions(each, samples, call.device); };
    const auto select = [&](const Selection& each) { select_keys(each, samples, call.device); };
    kernel.run_on_device(
        {operands.of_sample(first).data(), call.plan->placed.sizes.data(), attributes.data()},
        {current_stream(call.device), samples, allocate, sort, select});
  }
  operands.copy_back();
}

}  // namespace opwright
