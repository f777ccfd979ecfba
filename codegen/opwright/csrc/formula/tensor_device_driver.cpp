// The driver of a tensor formula's device kernel. That kernel takes each tensor in the dtype that
// it declares, with one stride for each axis, which keeps it small enough for registers. Any other
// tensor goes through a copy.
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "formula/operands.h"
#include "tensors/unfolded.h"

namespace opwright {
namespace {

class DeviceOperands : public TensorOperands {
 public:
  DeviceOperands(const Op& op, const Prepared& call, const Kernel& kernel)
      : TensorOperands(op, call, kernel), device_(call.device) {}

  void add(const at::Tensor* given, bool is_output) {
    const std::vector<Placed::Axis>& axes = placed_.operands[operands_.size()];
    const c10::ScalarType dtype = kernel_.operand_dtypes[operands_.size()];
    operands_.push_back({nullptr, axes_.end()});
    batch_strides_.push_back(0);
    if (given == nullptr || given->numel() == 0) {
      return axes_.append(axes.size(), {0, false, dtype});
    }
    const bool converts = given->scalar_type() != dtype || given->device() != device_;
    at::Tensor tensor = converts && !is_output ? given->to(device_, dtype) : *given;
    Unfolded layout(tensor, axes, placed_.rest, batched_);
    if ((converts && is_output) || !layout.has_single_strides()) {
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
    for (const size_t axis : c10::irange(axes.size())) {
      axes_.push_back({*layout.stride_of(axis) * bytes, false, dtype});
    }
    operands_.back().data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
    batch_strides_.back() = layout.strides[0] * bytes;
    held_.push_back(std::move(tensor));
  }

  void copy_back() const {
    for (const auto& [output, written] : copies_back_) {
      output.copy_(written);
    }
  }

 private:
  c10::Device device_;
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 2> copies_back_;
};

}  // namespace

void run_on_device(const Op& op, Arguments arguments, const Prepared& call, const Kernel& kernel) {
  const c10::DeviceGuard guard(call.device);
  DeviceOperands operands(op, call, kernel);
  for_each_operand(op, arguments, call,
                   [&](auto* tensor, bool is_output) { operands.add(tensor, is_output); });
  const auto attributes = attributes_of(op, arguments, call.promotion.dtype);
  for (int64_t sample = 0; sample < operands.num_samples(); ++sample) {
    // torch's allocator hands a freed block only to later work on the same stream.
    c10::SmallVector<at::Tensor, 4> memory;
    const auto allocate = [&](int64_t bytes) {
      return memory.emplace_back(at::empty({bytes}, at::device(call.device).dtype(at::kByte)))
          .data_ptr();
    };
    kernel.run_on_device(
        {operands.of_sample(sample).data(), call.plan->placed.sizes.data(), attributes.data()},
        {current_stream(call.device), 1, allocate, {}});
  }
  operands.copy_back();
}

}  // namespace opwright
