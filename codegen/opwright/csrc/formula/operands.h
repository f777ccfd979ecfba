// Describes the tensors of a call to the CPU kernel of a tensor formula.
#pragma once

#include <opwright/tensor/abi.h>

#include "plan.h"

namespace opwright {

c10::SmallVector<Strided, 8> moved_to_sample(c10::ArrayRef<Strided> operands,
                                             c10::IntArrayRef batch_strides, int64_t sample);

class TensorOperands {
 public:
  // If the tensors are `batched`, each has one more dim in front than `placed` knows of.
  TensorOperands(const Placed& placed, const Kernel& kernel, bool batched);
  TensorOperands(const TensorOperands&) = delete;

  // Call these for each output, and then for each input. Null stands for one that is not there.
  void add_output(const at::Tensor* tensor);
  // `largest` is the number of elements in the call's largest tensor.
  void add_input(const at::Tensor* tensor, int64_t largest);

  // Those of one sample of the batch.
  c10::SmallVector<Strided, 8> of_sample(int64_t sample) const {
    return moved_to_sample(operands_, batch_strides_, sample);
  }
  const Strided* data() const { return operands_.data(); }

 private:
  void add(const at::Tensor& tensor);
  void add_zeros();
  void join_rest(const at::Tensor& tensor, const Placed::Axis& placed, Axis& axis);

  const Placed& placed_;
  const Kernel& kernel_;
  bool batched_;
  c10::SmallVector<Strided, 8> operands_;
  c10::SmallVector<int64_t, 8> batch_strides_;
  // The operands point into these, so they never grow beyond what is reserved at the start.
  c10::SmallVector<Axis, 24> axes_;
  c10::SmallVector<Dim, 32> rest_;
  c10::SmallVector<at::Tensor, 2> copies_;
};

}  // namespace opwright
