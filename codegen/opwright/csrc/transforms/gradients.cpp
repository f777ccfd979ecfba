// Calls a backward op with what its node saved, and hands its results to the node's edges.
#include <ATen/ops/real.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ParallelGuard.h>

#include <numeric>

#include "attributes.h"
#include "formula/summing.h"
#include "tensors/buffers.h"
#include "transforms/autograd.h"
#include "transforms/saved_products.h"

namespace opwright {
namespace {

using autograd::variable_list;

// A wanted gradient that the backward entry leaves out must not pass for a zero.
void check_complete(const RecordedCall& recording, const variable_list& grads, Positions wanted) {
  const Op& op = *recording.op;
  const Backward& backward = *op.backward;
  for (const size_t position : op.operands) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !wanted.has(position) || backward.covered.has(position), op.name, ": the gradient of `",
        op.argument_name(position), "` is needed, but ", backward.op->name, " does not give it. ",
        op.mutates() && op.written.has(position) ? state_hint(op, position)
                                                 : "Add it there, or detach that input.");
  }
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    for (size_t i = recording.first_grads[output]; i < recording.first_grads[output + 1]; ++i) {
      TORCH_CHECK_NOT_IMPLEMENTED(!grads[i].defined() || backward.taken.has(output), op.name,
                                  ": output ", output, " has a gradient, but ", backward.op->name,
                                  " does not take it. Add it there, or detach that output.");
    }
  }
}

// Fills the place of a tensor whose values the backward op does not use.
at::Tensor stand_in(const at::Tensor& grad, c10::ScalarType dtype, const c10::IValue& sizes) {
  if (sizes.isNone() && grad.scalar_type() == dtype) {
    return grad.requires_grad() ? grad.detach() : grad;
  }
  if (dtype == at::kFloat4_e2m1fn_x2) {  // torch cannot fill one
    return stand_in(grad, at::kByte, sizes).view(dtype);
  }
  const bool has_nan = c10::isFloatingType(dtype) && c10::elementSize(dtype) > 1;
  const double value = has_nan && !sizes.isNone() ? NAN : 0;
  const auto options = grad.options().dtype(dtype);
  // Beside a DTensor, a tensor that has dims must be one too.
  const bool is_subclass = grad.key_set().has(c10::DispatchKey::Python) && !sizes.isNone();
  const at::Tensor one =
      is_subclass ? grad.new_full({}, value, options) : at::scalar_tensor(value, options);
  return sizes.isNone() ? one : one.expand_symint(sizes.toSymIntVector());
}

c10::IValue fill(const RecordedCall& recording, const Slot& slot, const variable_list& grads,
                 const at::Tensor& some_grad, c10::IValue value) {
  const Op& backward_op = *recording.op->backward->op;
  const Source& source = recording.op->backward->sources[slot.argument];
  if (source.of == Source::Of::OutputGrad) {
    const at::Tensor& grad = grads[recording.first_grads[source.index] + slot.item];
    if (grad.defined() || (!slot.in_list && backward_op.is_optional(slot.argument))) {
      return grad.defined() ? c10::IValue(grad) : c10::IValue();
    }
    return value.isNone() ? some_grad.new_zeros({})
                          : some_grad.new_zeros_symint(value.toSymIntVector(),
                                                       some_grad.options().dtype(slot.unsaved));
  }
  if (slot.unsaved != c10::ScalarType::Undefined) {
    return stand_in(some_grad, slot.unsaved, value);
  }
  const c10::Argument& declared = backward_op.schema().arguments()[slot.argument];
  // Only elementwise ops take Python numbers for tensors.
  if (!backward_op.is_elementwise() && is_number(value) && holds_tensors(declared)) {
    return at::scalar_tensor(value.toScalar(), some_grad.options());
  }
  if (source.of == Source::Of::Input && recording.op->deferrable.has(source.index) &&
      !backward_op.deferrable.has(slot.argument) && value.isTensor()) {
    return deferred_value(declared, value.toTensor());
  }
  return value;
}

Stack backward_arguments(const RecordedCall& recording, const variable_list& grads,
                         const at::Tensor& some_grad, Stack values) {
  const std::vector<Source>& sources = recording.op->backward->sources;
  Stack stack;
  stack.reserve(sources.size() + 1);
  for (const Source& source : sources) {
    stack.push_back(recording.lists.has(stack.size()) ? tensor_list({}) : source.constant);
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const Slot& slot = recording.slots[i];
    c10::IValue value = fill(recording, slot, grads, some_grad, std::move(values[i]));
    if (slot.in_list) {
      stack[slot.argument].toTensorList().push_back(std::move(value).toTensor());
    } else {
      stack[slot.argument] = std::move(value);
    }
  }
  return stack;
}

at::Tensor gradient_of(const Op& op, const Input& input, const c10::IValue& result) {
  const Arguments items = items_in(result);
  TORCH_CHECK(result.isNone() || input.item < items.size(), op.backward->op->name,
              " gave too few gradients for `", op.argument_name(input.position), "`");
  return result.isNone() ? at::Tensor() : items[input.item].toTensor();
}

// For an input that was broadcast along `...`. The engine's own sum would depend on the threads.
at::Tensor summed_in_order(at::Tensor gradient, const autograd::Edge& next) {
  const auto& input = next.function->input_metadata(next.input_nr);
  if (input.is_same_shape(gradient) || !input.is_expandable_to_shape(gradient)) {
    return gradient;
  }
  const c10::ParallelGuard one_thread(true);
  // The engine drops dims by a view, which a DTensor refuses if a dim of size 1 is sharded.
  std::vector<int64_t> added(gradient.dim() - input.shape_as_dim_vector().size());
  if (!added.empty() && gradient.key_set().has(c10::DispatchKey::Python)) {
    std::iota(added.begin(), added.end(), 0);
    gradient = gradient.sum(added);
  }
  return input.is_same_shape(gradient) ? gradient : input.reduce_grad(gradient);
}

// False if the backward op is still to be called.
bool run_summing_for(const autograd::Node& node, const RecordedCall& recording, Positions wanted,
                     const at::Tensor& some_grad, Stack& stack) {
  const Backward& backward = *recording.op->backward;
  if (!recording.op->is_elementwise() || !backward.op->is_elementwise() ||
      !(some_grad.is_cpu() || some_grad.is_cuda()) ||
      some_grad.key_set().has(c10::DispatchKey::Python) || has_deferred(*backward.op, stack)) {
    return false;
  }
  c10::SmallVector<std::optional<c10::IntArrayRef>, 4> shapes(backward.gradients.size());
  Positions known;
  bool is_broadcast = false;
  for (size_t edge = 0; edge < recording.inputs.size(); ++edge) {
    const autograd::Edge& next = node.next_edge(edge);
    for (size_t i = 0; next.is_valid() && i < shapes.size(); ++i) {
      const Gradient& gradient = backward.gradients[i];
      if (wanted.has(gradient.input) && gradient.input == recording.inputs[edge].position) {
        known.bits |= uint64_t{gradient.same_as.has_value()} << i;
        shapes[i] = c10::asIntArrayRefSlowOpt(
            next.function->input_metadata(next.input_nr).shape_as_dim_vector());
        if (!shapes[i]) {
          return false;
        }
        is_broadcast |= *shapes[i] != some_grad.sizes();
      }
    }
  }
  return is_broadcast && run_summing(*backward.op, stack, shapes, known);
}

}  // namespace

variable_list differentiate(const RecordedCall& recording, const variable_list& grads,
                            c10::ArrayRef<bool> wanted_edges, Stack values,
                            const autograd::Node* node, const Reductions& reductions) {
  const Op& op = *recording.op;
  const Backward& backward = *op.backward;
  variable_list edges(recording.inputs.size());
  const auto some_grad = std::find_if(grads.begin(), grads.end(),
                                      [](const at::Tensor& grad) { return grad.defined(); });
  if (some_grad == grads.end()) {
    return edges;
  }
  Positions wanted, computed;
  for (size_t edge = 0; edge < edges.size(); ++edge) {
    if (wanted_edges[edge]) {
      wanted.add(recording.inputs[edge].position);
    }
  }
  check_complete(recording, grads, wanted);
  for (size_t i = 0; i < backward.gradients.size(); ++i) {
    if (wanted.has(backward.gradients[i].input) && !backward.gradients[i].same_as) {
      computed.add(i);
    }
  }

  Stack stack;
  bool has_sums = false;
  if (computed.bits != 0) {
    stack = backward_arguments(recording, grads, *some_grad, std::move(values));
    check_saved_tangents(op, stack);
    const bool is_plain = !reductions.empty() && needs_only_backend(stack);
    const bool reads = is_plain && backward.reader;
    if (reads) {
      stack.insert(stack.end(), reductions.begin(), reductions.end());
    }
    if (backward.op->output_mask) {
      const bool may_skip = backward.separable || !at::GradMode::is_enabled();
      stack.emplace_back(may_skip ? static_cast<int64_t>(computed.bits) : int64_t{-1});
    }
    const bool is_scaled =
        is_plain && !reads && scale_early_gradients(backward, reductions, computed, stack);
    has_sums = !is_scaled && node && run_summing_for(*node, recording, wanted, *some_grad, stack);
    if (!is_scaled && !has_sums) {
      (reads ? backward.reader : backward.op)->call(stack);
    }
  }

  for (size_t edge = 0; edge < edges.size(); ++edge) {
    const Input& input = recording.inputs[edge];
    for (size_t i = 0; wanted_edges[edge] && i < backward.gradients.size(); ++i) {
      const Gradient& gradient = backward.gradients[i];
      if (gradient.input == input.position) {
        const bool is_given = gradient.same_as && !(has_sums && tensor_in(stack[i]));
        edges[edge] = is_given ? grads[recording.first_grads[*gradient.same_as]]
                               : gradient_of(op, input, stack[i]);
      }
    }
    if (wanted_edges[edge] && backward.constant_in.has(input.position)) {
      edges[edge] = some_grad->new_zeros({}).expand_symint(some_grad->sym_sizes());
    }
    if (node && edges[edge].defined() && op.formula && op.formula->has_axes) {
      edges[edge] = summed_in_order(edges[edge], node->next_edge(edge));
    }
    if (edges[edge].defined() && edges[edge].is_complex() && !input.is_complex) {
      edges[edge] = at::real(edges[edge]);
    }
  }
  return edges;
}

}  // namespace opwright
