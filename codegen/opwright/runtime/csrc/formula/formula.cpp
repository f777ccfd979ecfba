// The CPU, CUDA and meta kernel of every formula op: checks, allocates and executes.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_strided.h>

#include "formula/execution.h"
#include "formula/staging.h"
#include "layout.h"
#include "memory.h"

namespace opwright {
namespace {

// at::is_expandable_to, without the cost of symbolic sizes.
bool broadcasts_to(c10::IntArrayRef sizes, c10::IntArrayRef whole) {
  return sizes.size() <= whole.size() &&
         std::equal(sizes.rbegin(), sizes.rend(), whole.rbegin(),
                    [](int64_t size, int64_t wanted) { return size == wanted || size == 1; });
}

// The shape of a call's outputs.
class Layout {
 public:
  Layout(const Op& op, const Tensors& tensors, c10::Device device) : device_(device) {
    if (device.is_meta() || !find_model(tensors)) {
      sizes_ = broadcast_sizes(op, tensors);
      strides_ = output_strides(tensors, sizes_);
    }
  }

  bool dense() const { return model_ && dense_; }
  c10::SymIntArrayRef sizes() const { return model_ ? model_->sym_sizes() : sizes_; }

  at::Tensor allocate(c10::ScalarType dtype) const {
    const auto options = at::TensorOptions(dtype).device(device_);
    if (model_ == nullptr) {
      return device_.is_cpu() ? empty_on_cpu(C10_AS_INTARRAYREF_SLOW(sizes_),
                                             C10_AS_INTARRAYREF_SLOW(strides_), dtype)
                              : at::empty_strided_symint(sizes_, strides_, options);
    }
    if (model_->is_contiguous()) {
      return device_.is_cpu() ? empty_on_cpu(model_->sizes(), dtype)
                              : model_->new_empty(model_->sizes(), options);
    }
    return device_.is_cpu() ? empty_on_cpu(model_->sizes(), model_->strides(), dtype)
                            : at::empty_strided(model_->sizes(), model_->strides(), options);
  }

 private:
  // In the common cases the outputs lie as the first input does, and need no stride arithmetic.
  bool find_model(const Tensors& tensors) {
    const auto first =
        std::find_if_not(tensors.begin(), tensors.end(),
                         [](const at::Tensor* tensor) { return is_cpu_scalar(*tensor); });
    const at::Tensor* model = first == tensors.end() ? tensors.front() : *first;
    if (!model->is_non_overlapping_and_dense()) {
      return false;
    }
    for (const at::Tensor* tensor : tensors) {
      if (tensor == model || is_cpu_scalar(*tensor)) {
        continue;
      }
      const bool both_contiguous = model->is_contiguous() && tensor->is_contiguous();
      if (tensor->sizes() != model->sizes() ||
          !(both_contiguous || tensor->strides() == model->strides())) {
        dense_ = false;
        if (!broadcasts_to(tensor->sizes(), model->sizes())) {
          return false;
        }
      }
    }
    model_ = model;
    return true;
  }

  c10::Device device_;
  const at::Tensor* model_ = nullptr;
  bool dense_ = true;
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
  check_readable(op, tensors);
  const c10::Device device = common_device(op, tensors);
  const Promotion promotion = promote(op, arguments, device.type());
  const Layout layout(op, tensors, device);

  const Positions wanted = op.wanted_outputs(arguments);
  c10::SmallVector<at::Tensor, 4> outputs;
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    const c10::ScalarType dtype = promotion.output_dtype(output, arguments);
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
