#include "transforms/unrecorded_write.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/graph_task.h>

namespace opwright {
namespace {

struct UnrecordedWrite final : autograd::Node {
  UnrecordedWrite(const Op& op, size_t position, autograd::edge_list&& edges)
      : Node(std::move(edges)),
        message(
            c10::str(op.name, " wrote to `", op.argument_name(position), "`, and no gradient ",
                     "flows through a write. Make that value an output of the op. If it is state ",
                     "that needs no gradient, pass `", op.argument_name(position), ".detach()`, ",
                     "or call the op under torch.no_grad().")) {}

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
  const autograd::Node* node = base_of(tensor).grad_fn().get();
  const auto* to_view = dynamic_cast<const autograd::CopySlices*>(node);
  return dynamic_cast<const UnrecordedWrite*>(to_view ? to_view->fn.get() : node) != nullptr;
}

class Unmark final : public autograd::FunctionPostHook {
 public:
  explicit Unmark(const at::Tensor& target)
      : base_(base_of(target).getIntrusivePtr()), target_(target.getIntrusivePtr()) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients,
                                     const autograd::variable_list&) override {
    const auto impl = base_.lock();
    if (!impl.defined() || autograd::get_current_graph_task_keep_graph()) {
      return gradients;
    }
    const at::Tensor base(impl);
    if (has_unrecorded_write(base)) {
      autograd::impl::set_gradient_edge(base, {});
    }
    // A view remembers the history that it has taken from its base.
    if (const auto view = target_.lock(); view.defined() && !base.requires_grad()) {
      autograd::impl::set_gradient_edge(at::Tensor(view), {});
    }
    return gradients;
  }

  // Compiled autograd refuses a hook that lacks this. It does not run the hook.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> base_, target_;
};

}  // namespace

void unmark_after_backward(const at::Tensor& target, Arguments outputs) {
  for (const c10::IValue& output : outputs) {
    for_each_tensor(output, [&](const at::Tensor& result) {
      if (result.grad_fn()) {
        result.grad_fn()->add_post_hook(std::make_unique<Unmark>(target));
      }
    });
  }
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
                  "`, which requires ",
                  "grad. Call the op under torch.no_grad(), or detach that tensor.");
    });
  }
}

}  // namespace opwright
