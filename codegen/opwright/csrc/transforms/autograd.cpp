// Records a call in the autograd graph.
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "tensors/buffers.h"
#include "tensors/overlap.h"
#include "transforms/autograd.h"
#include "transforms/saved_products.h"
#include "transforms/saved_reductions.h"

namespace opwright {
namespace {

using NodePointer = decltype(autograd::Edge::function);

// torch takes a byte with two 4-bit floats for one float, which it cannot compute with.
bool has_gradients(c10::ScalarType dtype) {
  return autograd::isDifferentiableType(dtype) && dtype != at::kFloat4_e2m1fn_x2;
}

// One edge for each tensor among the arguments.
struct Edges {
  Inputs inputs;
  autograd::edge_list edges;

  // Autograd requires that a view which is overwritten has the first edge.
  explicit Edges(const Call& call, std::optional<size_t> first = std::nullopt) {
    edges.reserve(call.op.operands.size());
    for (const size_t position : call.op.operands) {
      uint32_t item = 0;
      for_each_tensor(call.arguments()[position], [&](const at::Tensor& tensor) {
        inputs.push_back({static_cast<uint32_t>(position), item++, tensor.is_complex()});
        edges.push_back(autograd::impl::gradient_edge(tensor));
      });
      if (position == first) {
        std::swap(inputs.front(), inputs.back());
        std::swap(edges.front(), edges.back());
      }
    }
  }
};

void attach_results(const Call& call, const NodePointer& node) {
  for (const c10::IValue& value : call.results()) {
    for (const c10::IValue& item : items_in(value)) {
      const at::Tensor* result = tensor_in(item);
      if (result && has_gradients(result->scalar_type())) {
        autograd::set_history(*result, node);
      } else {
        node->add_input_metadata(autograd::Node::undefined_input());
      }
    }
  }
}

// Callers get intermediates with no history. The saved ones keep theirs, so that a higher order
// which depends on one cannot take it for a constant.
void detach_intermediates(const Call& call, bool has_tangents) {
  const Op& op = call.op;
  // What a formula writes may vary with what else it writes.
  const bool keeps_state = has_tangents && op.formula;
  for (size_t output = 0; output < (keeps_state ? op.num_declared : op.num_outputs()); ++output) {
    if (op.intermediates.has(output)) {
      replace_tensors(torch::jit::peek(call.stack, output, op.num_outputs()),
                      [](const at::Tensor& result) { return result.detach(); });
    }
  }
}

void record_without_backward(const Call& call) {
  const auto node = make_node<autograd::Error>(
      "the derivative of " + call.op.name +
          " is not implemented: its spec has no `backward`. Name a backward entry there, or for a "
          "formula write `backward : auto`.",
      Edges(call).edges);
  run_below_autograd(call);
  attach_results(call, node);
  // State has no gradient, so a backward pass through its new value needs no backward op.
  const Op& op = call.op;
  for (size_t output = op.num_declared; !call.in_place() && output < op.num_outputs(); ++output) {
    if (op.intermediates.has(output)) {
      replace_tensors(torch::jit::peek(call.stack, output, op.num_outputs()),
                      [](const at::Tensor& result) { return result.detach(); });
    }
  }
}

// `duals` has the arguments if the results need tangents, which autograd must save with them.
void record(const Call& call, Arguments duals = {}) {
  Edges edges(call);
  const auto node = make_node<BackwardNode>(call.op, std::move(edges.inputs),
                                            std::move(edges.edges), call.arguments(), nullptr);
  if (may_save_products(call)) {
    node->save_reductions(run_saving_products(call));
  } else if (!may_save_reductions(call)) {
    run_below_autograd(call);
  } else if (has_modes()) {
    node->save_reductions(placeholders_for_reductions(call));
    run_below_autograd(call);
  } else {
    node->save_reductions(run_saving_reductions(call));
  }
  attach_results(call, node);
  if (!duals.empty()) {
    attach_tangents(call.op, duals, call.results());
  }
  node->save_outputs(call.results(), /*in_place=*/false);
  detach_intermediates(call, !duals.empty());
}

void record_in_place(const Call& call) {
  const Op& op = call.op;
  for (const std::optional<size_t>& position : op.targets) {
    if (position) {
      for_each_tensor(call.arguments()[*position], [](const at::Tensor& target) {
        autograd::check_inplace(target, /*requires_grad=*/true);
      });
    }
  }
  // A node that overwrites a view must have one differentiable output.
  const at::Tensor* only =
      op.num_outputs() == 1 ? tensor_in(call.arguments()[*op.targets[0]]) : nullptr;
  if (!op.backward || !only || !has_gradients(only->scalar_type())) {
    return run_and_copy_back(call);
  }
  const at::Tensor target = *only;
  Edges edges(call, op.targets[0]);
  const auto node = make_node<BackwardNode>(op, std::move(edges.inputs), std::move(edges.edges),
                                            call.arguments(), &target);
  run_below_autograd(call);
  autograd::rebase_history(target, node);
  node->save_outputs(call.results(), /*in_place=*/true);
}

void record_writing(const Call& call) {
  const Op& op = call.op;
  // The written tensors that a gradient could be lost in, each with the position of its argument.
  std::vector<std::pair<size_t, at::Tensor>> marked;
  for (size_t output = op.num_declared; output < op.num_outputs(); ++output) {
    for_each_tensor(call.arguments()[*op.targets[output]], [&](const at::Tensor& target) {
      // State, such as a running mean, has an intermediate for its output.
      if (!op.intermediates.has(output) && has_gradients(target.scalar_type())) {
        autograd::check_inplace(target, /*requires_grad=*/true);
        marked.emplace_back(*op.targets[output], target);
      }
    });
  }
  const autograd::edge_list inputs = Edges(call).edges;
  if (op.backward) {
    separate_written(call);
    Stack results = results_before_writing(call);
    for (size_t output = op.num_declared; output < op.num_outputs(); ++output) {
      replace_tensors(results[output], [](const at::Tensor& result) { return result.detach(); });
    }
    // A compiled function hands on the history of an argument only if it is written in grad mode.
    const at::AutoGradMode mode(!marked.empty());
    copy_back(op, call.arguments(), results);
    call.finish(results);
  } else {
    record_without_backward(call);
  }
  for (const auto& [position, target] : marked) {
    mark_unrecorded_write(op, position, target, inputs);
  }
}

// Whether it has run the call, as the ops of torch that autograd can differentiate.
bool run_in_torch(const Call& call) {
  if (!is_transposing() || !call.op.formula || call.op.backward || call.in_place() ||
      !needs_recording(call)) {
    return false;
  }
  Stack results = call.op.in_torch(call.arguments());
  if (!results.empty()) {
    call.finish(results);
  }
  return !results.empty();
}

void run_with_tangents(const Call& call) {
  if (call.op.item) {
    return run_item_by_item(call);
  }
  if (call.in_place()) {
    return run_and_copy_back(call);
  }
  const Stack duals = call.arguments().vec();
  if (!needs_recording(call)) {
    run_below_autograd(call);
  } else if (call.op.backward) {
    return record(call, duals);
  } else {
    record_without_backward(call);
  }
  attach_tangents(call.op, duals, call.results());
  detach_intermediates(call, /*has_tangents=*/true);
}

}  // namespace

void run_differentiably(const Call& call) {
  if (run_in_torch(call)) {
    return;
  }
  if (needs_tangents(call)) {
    return run_with_tangents(call);
  }
  check_unrecorded(call);
  if (call.op.item) {
    run_item_by_item(call);
  } else if (call.form == Form::Writing) {
    call.op.mutates() ? record_writing(call) : run_and_copy_back(call);
  } else if (!call.op.is_composite() && run_distributed(call)) {
    return;
  } else if (call.in_place()) {
    record_in_place(call);
  } else if (call.op.backward) {
    record(call);
  } else {
    record_without_backward(call);
  }
}

}  // namespace opwright
