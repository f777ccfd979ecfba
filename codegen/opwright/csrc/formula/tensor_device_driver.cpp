// The driver of a tensor formula's device kernel. That kernel takes each tensor in the dtype that
// it declares, with one stride for each axis, which keeps it small enough for registers. Any other
// tensor goes through a copy.
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "formula/operands.h"

namespace opwright {
namespace {

// A tensor seen with a dim for the batch of vmap, for each named axis, and for each dim of `...`.
class Unfolded {
 public:
  Unfolded(const at::Tensor& tensor, c10::ArrayRef<Placed::Axis> axes, c10::IntArrayRef rest,
           bool batched) {
    add(batched ? tensor.size(0) : 1, batched ? tensor.stride(0) : 0);
    for (const Placed::Axis& axis : axes) {
      const int64_t dim = axis.dim + batched;
      starts_.push_back(sizes.size());
      if (axis.rest_dims < 0) {
        add(axis.size, tensor.stride(dim) * axis.step);
        continue;
      }
      int64_t own = axis.rest_dims - static_cast<int64_t>(rest.size());
      for (const int64_t size : rest) {
        add(size, own < 0 || tensor.size(dim + own) == 1 ? 0 : tensor.stride(dim + own));
        ++own;
      }
    }
    starts_.push_back(sizes.size());
  }

  // Nothing if no one stride serves all the dims of this axis.
  std::optional<int64_t> stride_of(size_t axis) const {
    int64_t stride = 1, count = 1;
    for (size_t dim = starts_[axis + 1]; dim-- > starts_[axis]; count *= sizes[dim]) {
      if (sizes[dim] > 1 && count == 1) {
        stride = strides[dim];
      } else if (sizes[dim] > 1 && strides[dim] != stride * count) {
        return std::nullopt;
      }
    }
    return stride;
  }

  bool has_single_strides() const {
    const auto axes = c10::irange(starts_.size() - 1);
    return std::all_of(axes.begin(), axes.end(), [&](size_t axis) { return stride_of(axis); });
  }

  at::DimVector sizes, strides;

 private:
  void add(int64_t size, int64_t stride) {
    sizes.push_back(size);
    strides.push_back(stride);
  }

  c10::SmallVector<size_t, 8> starts_;
};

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
        {current_stream(call.device), allocate});
  }
  operands.copy_back();
}

}  // namespace opwright
