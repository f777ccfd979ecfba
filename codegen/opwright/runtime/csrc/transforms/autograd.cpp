// Records a call in the autograd graph.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "overlap.h"
#include "transforms/backward_node.h"
#include "transforms/unrecorded_write.h"

namespace opwright {
namespace {

using NodePointer = decltype(autograd::Edge::function);

void run_below_autograd(const Call& call) {
  if (call.op.is_composite()) {
    const at::AutoDispatchBelowAutograd below;
    run_hand_written(call);
  } else if (call.in_place()) {
    const at::AutoDispatchBelowAutograd below;
    call.redispatch(c10::after_autograd_keyset);
  } else {
    const at::AutoDispatchBelowADInplaceOrView below;
    call.redispatch(c10::after_autograd_keyset);
  }
}

// A comparison has no tangent to lose.
bool gives_only_bools(const Call& call) {
  if (!call.op.formula || call.in_place()) {
    return false;
  }
  const auto& variants = call.op.formula->variants;
  return std::all_of(variants.begin(), variants.end(), [](const auto& variant) {
    return !variant || std::all_of(variant->outputs.begin(), variant->outputs.end(),
                                   [](Kind kind) { return kind == Kind::Bool; });
  });
}

bool needs_recording(const Call& call) {
  const Arguments arguments = call.arguments();
  bool requires_grad = false;
  for (const size_t position : call.op.operands) {
    for_each_tensor(arguments[position], [&](const at::Tensor& tensor) {
      TORCH_CHECK_NOT_IMPLEMENTED(!tensor._fw_grad(/*level=*/0).defined() || gives_only_bools(call),
                                  call.op.name,
                                  " does not support forward-mode automatic differentiation");
      requires_grad |= tensor.requires_grad();
    });
  }
  return requires_grad && at::GradMode::is_enabled();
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
      if (result && autograd::isDifferentiableType(result->scalar_type())) {
        autograd::set_history(*result, node);
      } else {
        node->add_input_metadata(autograd::Node::undefined_input());
      }
    }
  }
}

// Callers get intermediates with no history. The saved ones keep theirs, so that a higher order
// which depends on one cannot take it for a constant.
void detach_intermediates(const Call& call) {
  for (size_t output = 0; output < call.op.num_outputs(); ++output) {
    if (call.op.intermediates.has(output)) {
      replace_tensors(torch::jit::peek(call.stack, output, call.op.num_outputs()),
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
}

void record(const Call& call) {
  Edges edges(call);
  const auto node = make_node<BackwardNode>(call.op, std::move(edges.inputs),
                                            std::move(edges.edges), call.arguments(), nullptr);
  run_below_autograd(call);
  attach_results(call, node);
  node->save_outputs(call.results(), /*in_place=*/false);
  detach_intermediates(call);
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
  if (!op.backward || !only || !autograd::isDifferentiableType(only->scalar_type())) {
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
  std::vector<std::pair<size_t, at::Tensor>> marked;
  for (size_t output = op.num_declared; output < op.num_outputs(); ++output) {
    for_each_tensor(call.arguments()[*op.targets[output]], [&](const at::Tensor& target) {
      // What is state, such as a running mean, has an intermediate for its output.
      if (!op.intermediates.has(output) && autograd::isDifferentiableType(target.scalar_type())) {
        autograd::check_inplace(target, /*requires_grad=*/true);
        marked.emplace_back(*op.targets[output], target);
      }
    });
  }
  const autograd::edge_list inputs = Edges(call).edges;
  if (op.backward) {
    separate_written(call);
    Stack results = results_before_writing(call);
    const at::NoGradGuard unrecorded;
    copy_back(op, call.arguments(), results);
    call.finish(results);
  } else {
    record_without_backward(call);
  }
  for (const auto& [position, target] : marked) {
    mark_unrecorded_write(op, position, target, inputs);
  }
}

}  // namespace

void run_with_autograd(const Call& call) {
  if (!needs_recording(call)) {
    return run_below_autograd(call);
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
