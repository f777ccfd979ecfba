// Records a call in the autograd graph.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "backward_node.h"

namespace opwright {
namespace {

template <typename T, typename... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>(std::forward<Args>(args)...);
  } else {
    // Older releases hold nodes by shared_ptr, with a deleter that spares the stack.
    return std::shared_ptr<T>(new T(std::forward<Args>(args)...),
                              [](T* node) { deleteNode(node); });
  }
}

using NodePointer = decltype(autograd::Edge::function);

void run_below_autograd(const Call& call) {
  if (call.in_place) {
    const at::AutoDispatchBelowAutograd below;
    call.redispatch(c10::after_autograd_keyset);
  } else {
    const at::AutoDispatchBelowADInplaceOrView below;
    call.redispatch(c10::after_autograd_keyset);
  }
}

// A comparison has no tangent to lose.
bool gives_only_bools(const Call& call) {
  const auto& variants = call.op.formula.variants;
  return !call.in_place && std::all_of(variants.begin(), variants.end(), [](const auto& variant) {
    return !variant || std::all_of(variant->outputs.begin(), variant->outputs.end(),
                                   [](Kind kind) { return kind == Kind::Bool; });
  });
}

bool needs_recording(const Call& call) {
  const Arguments arguments = call.arguments();
  bool requires_grad = false;
  for (const size_t position : call.op.operands) {
    if (const at::Tensor* tensor = tensor_in(arguments[position])) {
      TORCH_CHECK_NOT_IMPLEMENTED(
          !tensor->_fw_grad(/*level=*/0).defined() || gives_only_bools(call), call.op.name,
          " does not support forward-mode automatic differentiation");
      requires_grad |= tensor->requires_grad();
    }
  }
  return requires_grad && at::GradMode::is_enabled();
}

autograd::edge_list collect_edges(const Call& call, EdgeOrder order) {
  autograd::edge_list edges;
  edges.reserve(call.op.operands.size());
  for (size_t edge = 0; edge < call.op.operands.size(); ++edge) {
    const at::Tensor* tensor = tensor_in(call.arguments()[order.position(call.op, edge)]);
    edges.push_back(tensor ? autograd::impl::gradient_edge(*tensor) : autograd::Edge());
  }
  return edges;
}

void attach_results(const Call& call, const NodePointer& node) {
  for (const c10::IValue& value : call.results()) {
    const at::Tensor* result = tensor_in(value);
    if (result && autograd::isDifferentiableType(result->scalar_type())) {
      autograd::set_history(*result, node);
    } else {
      node->add_input_metadata(autograd::Node::undefined_input());
    }
  }
}

void record_without_backward(const Call& call) {
  const auto node = make_node<autograd::Error>(
      "the derivative of " + call.op.name +
          " is not implemented: its spec has no `backward`. Name a backward entry there, or write "
          "`backward : auto`.",
      collect_edges(call, {}));
  run_below_autograd(call);
  attach_results(call, node);
}

void record(const Call& call) {
  const auto node = make_node<BackwardNode>(call.op, EdgeOrder{}, collect_edges(call, {}),
                                            call.arguments(), nullptr);
  run_below_autograd(call);
  attach_results(call, node);
  node->save_outputs(call.results(), /*in_place=*/false);
}

void record_in_place(const Call& call) {
  const Op& op = call.op;
  for (const std::optional<size_t>& position : op.targets) {
    if (position) {
      autograd::check_inplace(call.arguments()[*position].toTensor(), /*requires_grad=*/true);
    }
  }
  // A node that overwrites a view must have one differentiable output.
  const at::Tensor target =
      op.num_outputs() == 1 ? call.arguments()[*op.targets[0]].toTensor() : at::Tensor();
  if (!op.backward || !target.defined() || !autograd::isDifferentiableType(target.scalar_type())) {
    return run_and_copy_back(call);
  }
  const auto operand = std::find(op.operands.begin(), op.operands.end(), *op.targets[0]);
  const EdgeOrder order{static_cast<size_t>(operand - op.operands.begin())};
  const auto node =
      make_node<BackwardNode>(op, order, collect_edges(call, order), call.arguments(), &target);
  run_below_autograd(call);
  autograd::rebase_history(target, node);
  node->save_outputs(call.results(), /*in_place=*/true);
}

}  // namespace

void run_with_autograd(const Call& call) {
  if (!needs_recording(call)) {
    run_below_autograd(call);
  } else if (call.in_place) {
    record_in_place(call);
  } else if (call.op.backward) {
    record(call);
  } else {
    record_without_backward(call);
  }
}

}  // namespace opwright
