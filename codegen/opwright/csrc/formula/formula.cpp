// The CPU, CUDA and meta kernel of every formula op: checks, allocates and executes.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_strided.h>

#include "formula/calls.h"
#include "formula/execution.h"
#include "formula/staging.h"
#include "tensors/buffers.h"
#include "tensors/layout.h"
#include "tensors/memory.h"
#include "tensors/overlap.h"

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
  bool is_model_for(const at::Tensor& tensor) const {
    return model_ && ((model_->is_contiguous() && tensor.is_contiguous()) ||
                      model_->strides() == tensor.strides());
  }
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
    if (output.defined()) {
      at::assert_no_overlap(target, output);
    }
  }
}

}  // namespace

Prepared prepare_formula(const Op& op, Arguments arguments, bool in_place, Arguments buffers) {
  const Tensors tensors = tensor_operands(op, arguments);
  check_readable(op, tensors);
  const c10::Device device = common_device(op, tensors);
  Prepared call{promote(op, arguments, device.type()), device};
  const Layout layout(op, tensors, device);
  call.dense = layout.dense();

  const Positions wanted = op.wanted_outputs(arguments);
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    const c10::ScalarType dtype = call.promotion.output_dtype(output, arguments);
    const std::optional<size_t> position = in_place ? op.targets[output] : std::nullopt;
    if (const at::Tensor* target = position ? tensor_in(arguments[*position]) : nullptr) {
      check_target(op, *target, *position, layout.sizes(), dtype);
      TORCH_CHECK(target->device() == device, op.name, " in place: cannot write a result on ",
                  device, " to a tensor on ", target->device());
      if (!device.is_meta()) {
        check_overlap(*target, tensors, call.outputs);
      }
      call.outputs.push_back(*target);
    } else if (position || !wanted.has(output)) {
      call.outputs.emplace_back();
    } else if (auto* buffer = fitting_buffer(buffers, output, layout.sizes(), dtype, device)) {
      call.dense &= layout.is_model_for(*buffer);
      call.outputs.push_back(*buffer);
    } else {
      call.outputs.push_back(layout.allocate(dtype));
    }
  }
  return call;
}

void run_formula(const Call& call) {
  separate_written(call);
  const Arguments arguments = call.arguments();
  Prepared prepared = prepare_formula(call.op, arguments, call.in_place(), call.buffers);
  if (!prepared.device.is_meta()) {
    execute(call.op, prepared.promotion, arguments, prepared.outputs, prepared.dense);
  }
  call.finish(prepared.outputs);
}

}  // namespace opwright
