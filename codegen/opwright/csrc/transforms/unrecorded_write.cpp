// What autograd knows of a write to an argument under `mutates`.
#include "transforms/autograd.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/functions/tensor.h>

namespace opwright {
namespace {

struct UnrecordedWrite final : autograd::Node {
  UnrecordedWrite(const Op& op, size_t position, autograd::edge_list&& edges)
      : Node(std::move(edges)),
        message(c10::str(op.name, " wrote to `", op.argument_name(position), "`, and no gradient ",
                         "flows through a write. Make that value an output of the op, or call the ",
                         "op under torch.no_grad(). ", state_hint(op, position))) {}

  // A compiler traces the backward of every call, so there the error waits until that is run.
  autograd::variable_list apply(autograd::variable_list&& grads) override {
    using c10::impl::TorchDispatchModeKey, c10::impl::TorchDispatchModeTLS;
    autograd::variable_list results(num_outputs());
    if (!grads[0].defined()) {
      return results;
    }
    TORCH_CHECK(TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FUNCTIONAL), message);
    Stack stack{grads[0], message};
    c10::Dispatcher::singleton()
        .findSchemaOrThrow("opwright::refuse_gradient", "")
        .callBoxed(stack);
    for (size_t i = 0; i < results.size(); ++i) {
      if (const autograd::Edge& edge = next_edge(i); edge.is_valid()) {
        results[i] =
            edge.function->input_metadata(edge.input_nr).zeros_like().add(stack[0].toTensor());
      }
    }
    return results;
  }

  std::string message;
};

bool has_unrecorded_write(const at::Tensor& tensor) {
  const autograd::Node* node = (tensor.is_view() ? tensor._base() : tensor).grad_fn().get();
  const auto* to_view = dynamic_cast<const autograd::CopySlices*>(node);
  return dynamic_cast<const UnrecordedWrite*>(to_view ? to_view->fn.get() : node) != nullptr;
}

}  // namespace

std::string state_hint(const Op& op, size_t position) {
  const std::string& name = op.argument_name(position);
  for (size_t output = op.num_declared; output < op.num_outputs(); ++output) {
    if (op.targets[output] == position && op.intermediates.has(output)) {
      return c10::str("It is state, which has no gradient, so pass `", name, ".detach()`.");
    }
  }
  return c10::str("If it is state that needs no gradient, such as a running mean, pass `", name,
                  ".detach()`",
                  op.formula || op.item ? ", or compute it from `detach(...)` in the formula."
                  : op.is_composite()   ? "."
                                        : ", or add `state : " + name + "` to the op's spec.");
}

void mark_unrecorded_write(const Op& op, size_t position, const at::Tensor& target,
                           const autograd::edge_list& inputs) {
  autograd::edge_list edges{autograd::impl::gradient_edge(target)};
  edges.insert(edges.end(), inputs.begin(), inputs.end());
  autograd::rebase_history(target, make_node<UnrecordedWrite>(op, position, std::move(edges)));
}

void check_unrecorded(const Call& call) {
  const Op& op = call.op;
  if (!call.in_place() || !at::GradMode::is_enabled()) {
    return;
  }
  for (size_t output = op.num_declared; output < op.num_outputs(); ++output) {
    for_each_tensor(call.arguments()[*op.targets[output]], [&](const at::Tensor& target) {
      TORCH_CHECK(!target.requires_grad() || has_unrecorded_write(target), op.name,
                  ": cannot write to `", op.argument_name(*op.targets[output]),
                  "`, which requires grad. Call the op under torch.no_grad(). ",
                  state_hint(op, *op.targets[output]));
    });
  }
}

}  // namespace opwright
