#include "backward_node.h"

#include <ATen/ops/real.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

namespace opwright {
namespace {

namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;

// A wanted gradient that the backward entry leaves out must not pass for a zero.
void check_complete(const Op& op, const variable_list& grads, Positions wanted) {
  const Backward& backward = *op.backward;
  Positions known = backward.constant_in;
  for (const Gradient& gradient : backward.gradients) {
    known.add(gradient.input);
  }
  for (const size_t position : op.operands) {
    TORCH_CHECK_NOT_IMPLEMENTED(!wanted.has(position) || known.has(position), op.name,
                                ": the gradient of `", op.argument_name(position),
                                "` is needed, but ", backward.op->name,
                                " does not give it. Add it there, or detach that input.");
  }
  Positions taken;
  for (const Source& source : backward.sources) {
    if (source.of == Source::Of::OutputGrad) {
      taken.add(source.index);
    }
  }
  for (size_t output = 0; output < grads.size(); ++output) {
    TORCH_CHECK_NOT_IMPLEMENTED(!grads[output].defined() || taken.has(output), op.name, ": output ",
                                output, " has a gradient, but ", backward.op->name,
                                " does not take it. Add it there, or detach that output.");
  }
}

// Fills the place of a tensor whose values the backward op will not use.
at::Tensor stand_in(const at::Tensor& grad, c10::ScalarType dtype) {
  if (grad.scalar_type() != dtype) {
    return grad.new_zeros({}, grad.options().dtype(dtype));
  }
  return grad.requires_grad() ? grad.detach() : grad;
}

void add_missing_arguments(const Recording& recording, const variable_list& grads,
                           const at::Tensor& some_grad, Stack& stack) {
  const Backward& backward = *recording.op->backward;
  for (size_t i = 0; i < stack.size(); ++i) {
    const Source& source = backward.sources[i];
    if (recording.unsaved[i] != c10::ScalarType::Undefined) {
      stack[i] = stand_in(some_grad, recording.unsaved[i]);
    } else if (source.of == Source::Of::Constant) {
      stack[i] = source.constant;
    } else if (source.of == Source::Of::OutputGrad && grads[source.index].defined()) {
      stack[i] = grads[source.index];
    } else if (source.of == Source::Of::OutputGrad && !backward.op->is_optional(i)) {
      stack[i] = some_grad.new_zeros({});
    }
  }
}

// The gradient for each edge. The engine then sums it to the input's shape and casts it.
variable_list differentiate(const Recording& recording, const variable_list& grads,
                            Positions wanted, Stack stack) {
  const Op& op = *recording.op;
  const Backward& backward = *op.backward;
  variable_list edges(op.operands.size());
  const auto some_grad = std::find_if(grads.begin(), grads.end(),
                                      [](const at::Tensor& grad) { return grad.defined(); });
  if (some_grad == grads.end()) {
    return edges;
  }
  check_complete(op, grads, wanted);

  Positions computed;
  for (size_t i = 0; i < backward.gradients.size(); ++i) {
    if (wanted.has(backward.gradients[i].input) && !backward.gradients[i].same_as) {
      computed.add(i);
    }
  }
  if (computed.bits != 0) {
    add_missing_arguments(recording, grads, *some_grad, stack);
    if (backward.op->formula.output_mask) {
      const bool may_skip = backward.separable || !at::GradMode::is_enabled();
      stack.emplace_back(may_skip ? static_cast<int64_t>(computed.bits) : int64_t{-1});
    }
    backward.op->call(stack, /*in_place=*/false);
  }

  for (size_t edge = 0; edge < edges.size(); ++edge) {
    const size_t position = recording.order.position(op, edge);
    for (size_t i = 0; i < backward.gradients.size(); ++i) {
      const Gradient& gradient = backward.gradients[i];
      if (gradient.input == position && wanted.has(position)) {
        edges[edge] = gradient.same_as ? grads[*gradient.same_as] : stack[i].toTensor();
      }
    }
    if (wanted.has(position) && backward.constant_in.has(position)) {
      edges[edge] = some_grad->new_zeros({}).expand_symint(some_grad->sym_sizes());
    }
    if (edges[edge].defined() && edges[edge].is_complex() &&
        !recording.complex_inputs.has(position)) {
      edges[edge] = at::real(edges[edge]);
    }
  }
  return edges;
}

}  // namespace

BackwardNode::BackwardNode(const Op& op, EdgeOrder order, autograd::edge_list&& edges,
                           Arguments arguments, const at::Tensor* target)
    : Node(std::move(edges)), recording_{&op, order, {}, {}}, saved_(op.backward->sources.size()) {
  const Backward& backward = *op.backward;
  for (size_t edge = 0; edge < num_outputs(); ++edge) {
    if (!should_compute_output(edge)) {
      continue;
    }
    const size_t position = order.position(op, edge);
    if (arguments[position].toTensor().is_complex()) {
      recording_.complex_inputs.add(position);
    }
    for (const Gradient& gradient : backward.gradients) {
      needed_.bits |= gradient.input == position ? gradient.needs.bits : 0;
    }
  }

  recording_.unsaved.assign(saved_.size(), c10::ScalarType::Undefined);
  at::Tensor original;
  for (size_t i = 0; i < saved_.size(); ++i) {
    if (backward.sources[i].of != Source::Of::Input) {
      continue;
    }
    const c10::IValue& value = arguments[backward.sources[i].index];
    const at::Tensor* tensor = tensor_in(value);
    if (tensor == nullptr) {
      saved_[i].other = value;
    } else if (!needed_.has(i)) {
      recording_.unsaved[i] = tensor->scalar_type();
    } else if (target && tensor->is_same(*target)) {
      original = original.defined() ? original : target->clone();
      saved_[i].tensor.emplace(original, /*is_output=*/false);
    } else {
      saved_[i].tensor.emplace(*tensor, /*is_output=*/false);
    }
  }
}

void BackwardNode::save_outputs(Arguments results, bool in_place) {
  const std::vector<Source>& sources = recording_.op->backward->sources;
  for (size_t i = 0; i < sources.size(); ++i) {
    const at::Tensor* result =
        sources[i].of == Source::Of::Output ? tensor_in(results[sources[i].index]) : nullptr;
    if (result && needed_.has(i)) {
      const bool has_history = result->requires_grad();
      saved_[i].tensor.emplace(*result, has_history, has_history && in_place && result->is_view());
    } else if (result) {
      recording_.unsaved[i] = result->scalar_type();
    }
  }
}

void BackwardNode::release_variables() {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (Saved& saved : saved_) {
    if (saved.tensor) {
      saved.tensor->reset_data();
    }
  }
}

Positions BackwardNode::wanted_inputs() const {
  Positions wanted;
  for (size_t edge = 0; edge < num_outputs(); ++edge) {
    if (task_should_compute_output(edge)) {
      wanted.add(recording_.order.position(*recording_.op, edge));
    }
  }
  return wanted;
}

Stack BackwardNode::unpack() {
  Stack stack;
  stack.reserve(saved_.size());
  for (const Saved& saved : saved_) {
    stack.push_back(saved.tensor ? c10::IValue(saved.tensor->unpack(getptr())) : saved.other);
  }
  return stack;
}

variable_list BackwardNode::apply(variable_list&& grads) {
  const std::lock_guard<std::mutex> lock(mutex_);
  return differentiate(recording_, grads, wanted_inputs(), unpack());
}

void BackwardNode::compiled_args(compiled::CompiledNodeArgs& args) const {
  args.collect(static_cast<uint64_t>(reinterpret_cast<uintptr_t>(recording_.op)));
  args.collect(static_cast<uint64_t>(recording_.order.first_operand));
  args.collect(recording_.complex_inputs.bits);
  for (size_t i = 0; i < saved_.size(); ++i) {
    args.collect(recording_.unsaved[i]);
    args.collect(saved_[i].tensor.has_value());
    if (saved_[i].tensor) {
      args.collect(*saved_[i].tensor, recording_.op->backward->sources[i].of == Source::Of::Output);
    } else {
      // A number becomes an input of the graph, but its type decides promotion.
      args.collect(saved_[i].other.tagKind());
      args.collect(saved_[i].other);
    }
  }
}

variable_list BackwardNode::apply_with_saved(const variable_list& grads,
                                             compiled::SwapSavedVariables& swap) {
  for (Saved& saved : saved_) {
    saved.tensor ? swap.before(*saved.tensor) : swap.before(saved.other);
  }
  const Stack values = unpack();
  std::vector<at::TypePtr> types;
  for (const c10::IValue& value : values) {
    types.push_back(value.isTensor() ? at::TensorType::get() : value.type());
  }
  const auto& compiler = compiled::getPyCompilerInterface();
  const std::string function = compiler->bind_function(
      swap.get_py_compiler(), name(),
      [recording = recording_, wanted = wanted_inputs()](const variable_list& grads,
                                                         const Stack& values) {
        return differentiate(recording, grads, wanted, values);
      },
      types, /*is_custom_function=*/true, /*is_traceable=*/true);
  using Metadata = std::vector<std::optional<autograd::InputMetadata>>;
  variable_list results = compiler->call_function(
      swap.get_py_compiler(), "apply_functional", function, grads, values,
      compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
  for (Saved& saved : saved_) {
    saved.tensor ? swap.after(*saved.tensor) : swap.after(saved.other);
  }
  return results;
}

}  // namespace opwright
