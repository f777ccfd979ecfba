// Describes the tensors of a call to the kernel of a tensor formula.
#pragma once

#include <ATen/ops/empty.h>
#include <opwright/tensor/abi.h>

#include "formula/calls.h"
#include "tensors/memory.h"

namespace opwright {

// Calls `take(tensor, is_output)` for each output, and then for each input. The tensor is null if
// it is absent, unwanted or unread. A kernel takes packed 4-bit floats as bytes.
template <typename Add>
void for_each_operand(const Op& op, Arguments arguments, const Prepared& call, const Add& take) {
  const auto add = [&](const at::Tensor* tensor, bool is_output) {
    if (C10_UNLIKELY(tensor && tensor->scalar_type() == at::kFloat4_e2m1fn_x2)) {
      const at::Tensor bytes = tensor->view(at::kByte);
      return take(&bytes, is_output);
    }
    take(tensor, is_output);
  };
  for (const at::Tensor& output : call.outputs) {
    add(output.defined() ? &output : nullptr, true);
  }
  for (const size_t position : op.operands) {
    add(call.promotion.variant.reads.has(position) ? tensor_in(arguments[position]) : nullptr,
        false);
  }
}

// Calls `take(tensor)` for the reductions that a kernel can save, which are its last operands. The
// tensor is null if the call does not want them.
template <typename Add>
void for_each_reduction(const Op& op, const Prepared& call, const Add& take) {
  const Placed& placed = call.plan->placed;
  const size_t first = call.outputs.size() + op.operands.size();
  for (size_t i = 0; first + i < placed.operands.size(); ++i) {
    const at::Tensor* tensor = nullptr;
    if (call.reductions && i < placed.saved.size()) {
      const c10::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(placed.saved[i].sizes);
      const c10::ScalarType dtype = placed.saved[i].dtype;
      tensor = &call.reductions->emplace_back(
          call.device.is_cpu() ? empty_on_cpu(sizes, dtype)
                               : at::empty(sizes, at::device(call.device).dtype(dtype)));
    }
    take(tensor);
  }
}

// What the kernels of all devices take. A subclass adds the tensors, in the order above.
class TensorOperands {
 public:
  TensorOperands(const Op& op, const Prepared& call, const Kernel& kernel);
  TensorOperands(const TensorOperands&) = delete;

  int64_t num_samples() const { return num_samples_; }
  c10::SmallVector<Strided, 8> of_sample(int64_t sample) const;
  const Strided* data() const { return operands_.data(); }

 protected:
  const Placed& placed_;
  const Kernel& kernel_;
  bool batched_;  // whether each tensor has one more dim in front than `placed_` knows of
  int64_t num_samples_;
  c10::SmallVector<Strided, 8> operands_;
  c10::SmallVector<int64_t, 8> batch_strides_;
  // The operands point into it, so it never grows beyond what is reserved at the start.
  c10::SmallVector<Axis, 24> axes_;
  c10::SmallVector<at::Tensor, 8> held_;  // keeps alive the copies that the operands point to
};

class CpuOperands : public TensorOperands {
 public:
  CpuOperands(const Op& op, const Prepared& call, const Kernel& kernel)
      : TensorOperands(op, call, kernel) {
    rest_.reserve(placed_.operands.size() * placed_.rest.size());
  }

  // `largest` is the number of elements in the call's largest tensor.
  void add_output(const at::Tensor* tensor, int64_t largest);
  void add_input(const at::Tensor* tensor, int64_t largest);
  // Fills the outputs for which the kernel has written a copy.
  void copy_back() const;

 private:
  std::optional<at::Tensor> room_for_lines(const at::Tensor& tensor, int64_t largest);
  void add(const at::Tensor& tensor);
  void add_zeros();
  void join_rest(const at::Tensor& tensor, const Placed::Axis& placed, Axis& axis);

  c10::SmallVector<Dim, 32> rest_;  // the axes point into it, so it must not grow either
  size_t rest_before_ = 0;          // its size before the last operand was added
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 2> copies_back_;
};

// As `copy_`, for two tensors on the CPU with one shape and one dtype.
void copy_across(const at::Tensor& target, const at::Tensor& source);

// The drivers of a tensor formula: one for each kind of kernel, and one for its products.
void run_on_cpu(const Op& op, Arguments arguments, const Prepared& call, const Kernel& kernel);
void run_on_device(const Op& op, Arguments arguments, const Prepared& call, const Kernel& kernel);
void run_in_blocks(const Op& op, Arguments arguments, const Prepared& call);

}  // namespace opwright
