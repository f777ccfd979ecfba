// The CPU, CUDA and meta kernel of every formula op: checks, allocates and executes.
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_strided.h>

#include "execution.h"
#include "layout.h"
#include "staging.h"

namespace opwright {
namespace {

// The shape of a call's outputs.
class Layout {
 public:
  Layout(const Op& op, const Tensors& tensors, c10::Device device) : device_(device) {
    if (!device.is_meta() && find_dense_shape(tensors)) {
      return;
    }
    sizes_ = broadcast_sizes(op, tensors);
    strides_ = output_strides(tensors, sizes_);
  }

  bool dense() const { return dense_ != nullptr; }
  c10::SymIntArrayRef sizes() const { return dense() ? dense_->sym_sizes() : sizes_; }

  at::Tensor allocate(c10::ScalarType dtype) const {
    if (device_.is_cpu()) {
      // As torch's own kernels do, skip the dispatcher.
      return dense() ? at::detail::empty_cpu(dense_->sizes(), dtype)
                     : at::detail::empty_strided_cpu(C10_AS_INTARRAYREF_SLOW(sizes_),
                                                     C10_AS_INTARRAYREF_SLOW(strides_), dtype);
    }
    const auto options = at::TensorOptions(dtype).device(device_);
    return dense() ? dense_->new_empty(dense_->sizes(), options)
                   : at::empty_strided_symint(sizes_, strides_, options);
  }

 private:
  // The common case needs no broadcasting and no stride arithmetic.
  bool find_dense_shape(const Tensors& tensors) {
    const at::Tensor* model = nullptr;
    for (const at::Tensor* tensor : tensors) {
      if (is_cpu_scalar(*tensor)) {
        continue;
      }
      if (!tensor->is_contiguous() || (model && model->sizes() != tensor->sizes())) {
        return false;
      }
      model = tensor;
    }
    dense_ = model ? model : tensors.front();
    return true;
  }

  c10::Device device_;
  const at::Tensor* dense_ = nullptr;
  at::SymDimVector sizes_;
  at::SymDimVector strides_;
};

void check_overlap(const at::Tensor& target, const Tensors& inputs,
                   c10::ArrayRef<at::Tensor> earlier_outputs) {
  at::assert_no_internal_overlap(target);
  for (const at::Tensor* input : inputs) {
    at::assert_no_partial_overlap(target, *input);
  }
  for (const at::Tensor& output : earlier_outputs) {
    at::assert_no_overlap(target, output);
  }
}

}  // namespace

void run_formula(const Call& call) {
  const Op& op = call.op;
  const Arguments arguments = call.arguments();
  const Tensors tensors = tensor_operands(op, arguments);
  for (const at::Tensor* tensor : tensors) {
    TORCH_CHECK_NOT_IMPLEMENTED(is_supported(tensor->scalar_type()), op.name,
                                ": formulas cannot read ", tensor->scalar_type(), " tensors");
  }
  const c10::Device device = common_device(op, tensors);
  const Promotion promotion = promote(op, arguments, device.type());
  const Layout layout(op, tensors, device);

  const Positions wanted = op.wanted_outputs(arguments);
  c10::SmallVector<at::Tensor, 4> outputs;
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    const c10::ScalarType dtype = promotion.output_dtype(output);
    if (call.in_place && op.targets[output]) {
      const at::Tensor& target = arguments[*op.targets[output]].toTensor();
      check_target(op, target, *op.targets[output], layout.sizes(), dtype);
      TORCH_CHECK(target.device() == device, op.name, " in place: cannot write a result on ",
                  device, " to a tensor on ", target.device());
      if (!device.is_meta()) {
        check_overlap(target, tensors, outputs);
      }
      outputs.push_back(target);
    } else {
      outputs.push_back(wanted.has(output) ? layout.allocate(dtype) : at::Tensor());
    }
  }
  if (!device.is_meta()) {
    execute(op, promotion, arguments, outputs, layout.dense());
  }
  call.finish(outputs);
}

}  // namespace opwright
