// The CPU, CUDA and meta kernel of every formula op: checks, allocates and executes.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "formula/calls.h"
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

// An output of a tensor formula is contiguous, unless it follows its model as torch's would: if
// that is channels-last, or if the output is its gradient.
std::optional<at::SymDimVector> followed_strides(const Op& op, Arguments arguments, size_t output,
                                                 c10::SymIntArrayRef sizes) {
  const auto& layouts = op.formula->layouts;
  const bool may_follow =
      op.is_backward ? sizes.size() > 1 : sizes.size() == 4 || sizes.size() == 5;
  if (!may_follow || op.formula->batched || layouts.empty() || !layouts[output]) {
    return std::nullopt;
  }
  const at::Tensor* model = tensor_in(arguments[*layouts[output]]);
  if (!model || static_cast<size_t>(model->dim()) != sizes.size() ||
      (!model->is_meta() && model->is_contiguous())) {
    return std::nullopt;
  }
  at::SymDimVector strides = output_strides({model}, sizes);
  return op.is_backward || are_channels_last(sizes, strides) ? std::optional(strides)
                                                             : std::nullopt;
}

// The shapes and strides of a call's outputs.
class Layout {
 public:
  Layout(const Op& op, const Tensors& tensors, const Prepared& call)
      : device_(call.device), plan_(call.plan.get()) {
    if (!plan_ && (device_.is_meta() || !find_model(tensors))) {
      sizes_ = broadcast_sizes(op, tensors);
      strides_ = output_strides(tensors, sizes_);
    }
  }

  bool dense() const { return model_ && dense_; }
  bool is_model_for(const at::Tensor& tensor) const {
    return model_ && ((model_->is_contiguous() && tensor.is_contiguous()) ||
                      model_->strides() == tensor.strides());
  }
  c10::SymIntArrayRef sizes(size_t output) const {
    return model_ ? model_->sym_sizes() : plan_ ? plan_->outputs[output]->front().sizes : sizes_;
  }

  at::Tensor allocate(const Op& op, Arguments arguments, size_t output,
                      c10::ScalarType dtype) const {
    const auto options = at::TensorOptions(dtype).device(device_);
    const auto strided = [&](c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides) {
      return device_.is_cpu() ? empty_on_cpu(C10_AS_INTARRAYREF_SLOW(sizes),
                                             C10_AS_INTARRAYREF_SLOW(strides), dtype)
                              : at::empty_strided_symint(sizes, strides, options);
    };
    if (plan_) {
      if (const auto strides = followed_strides(op, arguments, output, sizes(output))) {
        return strided(sizes(output), *strides);
      }
      return device_.is_cpu() ? empty_on_cpu(C10_AS_INTARRAYREF_SLOW(sizes(output)), dtype)
                              : at::empty_symint(sizes(output), options);
    }
    if (model_ == nullptr) {
      return strided(sizes_, strides_);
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
  const Plan* plan_;
  const at::Tensor* model_ = nullptr;
  bool dense_ = true;
  at::SymDimVector sizes_;
  at::SymDimVector strides_;
};

void check_overlap(const Op& op, const at::Tensor& target, const Tensors& inputs,
                   c10::ArrayRef<at::Tensor> earlier_outputs) {
  at::assert_no_internal_overlap(target);
  for (const at::Tensor* input : inputs) {
    if (!input->is_same(target) && !has_same_elements(target, *input)) {
      check_apart(op, target, *input);
    }
  }
  for (const at::Tensor& output : earlier_outputs) {
    if (output.defined()) {
      check_apart(op, target, output);
    }
  }
}

// Whether a tensor formula can write an output straight to its target, with no other tensor seeing
// that.
bool writes_directly(const Op& op, size_t output, Arguments arguments, c10::ScalarType dtype) {
  const size_t own = *op.targets[output];
  const at::Tensor& target = arguments[own].toTensor();
  at::assert_no_internal_overlap(target);
  bool direct = op.formula->overwrites.has(output) && target.scalar_type() == dtype;
  for (const size_t position : op.operands) {
    const at::Tensor* other = position == own ? nullptr : tensor_in(arguments[position]);
    if (other && !op.unread.has(position) && overlap(*other, target)) {
      direct = false;
    }
    if (other && op.written.has(position)) {
      check_apart(op, target, *other);
    }
  }
  return direct;
}

// Whether another output still needs the tail that this one's target has now.
bool lends_its_tail(const Op& op, const Placed& placed, size_t output) {
  return std::any_of(placed.tails.begin(), placed.tails.end(), [&](const Placed::Tail& tail) {
    return tail.source == static_cast<int64_t>(*op.targets[output]) &&
           tail.output != static_cast<int64_t>(output);
  });
}

// The kernel has written only what lies in front of each tail.
void fill_tails(const Placed& placed, Arguments arguments, c10::ArrayRef<at::Tensor> outputs) {
  for (const Placed::Tail& tail : placed.tails) {
    const at::Tensor& output = outputs[tail.output];
    const at::Tensor* source = tail.source < 0 ? nullptr : tensor_in(arguments[tail.source]);
    if (output.defined() && output.size(-1) > tail.start && !(source && source->is_same(output))) {
      const at::Tensor target = output.slice(-1, tail.start);
      source ? target.copy_(source->slice(-1, tail.start)) : target.zero_();
    }
  }
}

// Returns whether the kernel may write to the target of the next output. Raises if nothing may.
bool takes_target(const Op& op, Arguments arguments, const Tensors& tensors, const Prepared& call,
                  c10::ScalarType dtype) {
  const size_t output = call.outputs.size();
  if (call.plan) {
    // An exact form has loops of its own, which may read the target again.
    return call.device.is_meta() ||
           (writes_directly(op, output, arguments, dtype) && call.plan->placed.may_overwrite &&
            !lends_its_tail(op, call.plan->placed, output) && !call.promotion.needs_exact_form);
  }
  const at::Tensor& target = arguments[*op.targets[output]].toTensor();
  TORCH_CHECK(target.device() == call.device, op.name, " in place: cannot write a result on ",
              call.device, " to a tensor on ", target.device());
  if (!call.device.is_meta()) {
    check_overlap(op, target, tensors, call.outputs);
  }
  return true;
}

void run_driver(const Op& op, Arguments arguments, const Prepared& call) {
  if (C10_UNLIKELY(call.promotion.needs_exact_form)) {
    const ExactCall exact(op, call.promotion, arguments);
    const auto plan =
        call.plan ? exact.op.planner->plan(exact.arguments, call.promotion.dtype) : nullptr;
    run_driver(exact.op, exact.arguments,
               {exact.promotion, call.device, call.outputs, call.dense, plan});
  } else if (call.plan) {
    run_tensor_formula(op, arguments, call);
  } else {
    run_elementwise(op, arguments, call);
  }
}

}  // namespace

Prepared prepare(const Op& op, Arguments arguments, bool in_place, Arguments buffers) {
  const Tensors tensors = tensor_operands(op, arguments);
  for (const size_t position : op.operands) {
    if (const at::Tensor* tensor = tensor_in(arguments[position])) {
      const c10::ScalarType dtype = tensor->scalar_type();
      const bool is_packed = dtype == at::kFloat4_e2m1fn_x2;
      TORCH_CHECK_NOT_IMPLEMENTED(is_supported(dtype) || (is_packed && op.formula->has_axes &&
                                                          op.formula->unpromoted.has(position)),
                                  op.name, ": formulas cannot read ", dtype, " tensors",
                                  is_packed ? ", unless `infer_meta.dtypes` lists them so" : "");
    }
  }
  const c10::Device device = common_device(op, tensors);
  Prepared call{promote(op, arguments, device.type()), device};
  if (!op.is_elementwise()) {
    call.plan = op.planner->plan(arguments, call.promotion.dtype);
  }
  const Layout layout(op, tensors, call);
  call.dense = layout.dense();

  const Positions wanted = op.wanted_outputs(arguments);
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    const c10::ScalarType dtype = call.promotion.output_dtype(output, arguments);
    const c10::SymIntArrayRef sizes = layout.sizes(output);
    const std::optional<size_t> position = in_place ? op.targets[output] : std::nullopt;
    const at::Tensor* target = position ? tensor_in(arguments[*position]) : nullptr;
    if (target) {
      check_target(op, *target, *position, sizes, dtype);
    }
    if (target && takes_target(op, arguments, tensors, call, dtype)) {
      call.outputs.push_back(*target);
    } else if (!wanted.has(output) || (position && !call.plan)) {
      call.outputs.emplace_back();  // only an elementwise kernel can skip an absent target
    } else if (auto* buffer = fitting_buffer(buffers, output, sizes, dtype, device)) {
      call.dense &= layout.is_model_for(*buffer);
      call.outputs.push_back(*buffer);
    } else {
      call.outputs.push_back(layout.allocate(op, arguments, output, dtype));
    }
  }
  return call;
}

void execute(const Op& op, Arguments arguments, Prepared& call, bool in_place) {
  if (has_work(call)) {
    run_driver(op, arguments, call);
    if (call.plan) {
      fill_tails(call.plan->placed, arguments, call.outputs);
    }
  }
  // An elementwise kernel has written to the targets themselves.
  for (size_t output = 0; in_place && call.plan && output < op.num_outputs(); ++output) {
    if (const std::optional<size_t> position = op.targets[output]) {
      const at::Tensor* target = tensor_in(arguments[*position]);
      if (target && !target->is_same(call.outputs[output])) {
        target->copy_(call.outputs[output]);
      }
      call.outputs[output] = target ? *target : at::Tensor();
    }
  }
}

void run_formula(const Call& call) {
  separate_written(call);
  const Arguments arguments = call.arguments();
  Prepared prepared = prepare(call.op, arguments, call.in_place(), call.buffers);
  execute(call.op, arguments, prepared, call.in_place());
  call.finish(prepared.outputs);
}

}  // namespace opwright
