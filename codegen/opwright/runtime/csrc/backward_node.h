// The one autograd node that serves every op with a backward entry.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "op.h"

namespace opwright {

namespace autograd = torch::autograd;

// A node has one edge for each operand. The tensor that an in-place call overwrites comes first,
// which autograd requires for views, so its edge changes places with the first operand's.
struct EdgeOrder {
  size_t first_operand = 0;

  size_t position(const Op& op, size_t edge) const {
    return op.operands[edge == 0 ? first_operand : edge == first_operand ? 0 : edge];
  }
};

// What a backward pass knows of the forward call, apart from saved values.
struct Recording {
  const Op* op;
  EdgeOrder order;
  Positions complex_inputs;
  // For each argument of the backward op: its dtype if its values were not saved, or Undefined.
  c10::SmallVector<c10::ScalarType, 8> unsaved;
};

class BackwardNode final : public autograd::Node {
 public:
  // Saves the inputs that the gradients in `edges` need. `target` is about to be overwritten.
  BackwardNode(const Op& op, EdgeOrder order, autograd::edge_list&& edges, Arguments arguments,
               const at::Tensor* target);

  // Call it once the results point at this node.
  void save_outputs(Arguments results, bool in_place);

  std::string name() const override { return recording_.op->node_name; }
  void release_variables() override;
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override;
  autograd::variable_list apply_with_saved(
      const autograd::variable_list& grads,
      torch::dynamo::autograd::SwapSavedVariables& saved) override;

 protected:
  autograd::variable_list apply(autograd::variable_list&& grads) override;

 private:
  // One argument of the backward op.
  struct Saved {
    std::optional<autograd::SavedVariable> tensor;
    c10::IValue other;
  };

  Positions wanted_inputs() const;
  Stack unpack();

  Recording recording_;
  Positions needed_;  // the arguments of the backward op whose values matter
  std::vector<Saved> saved_;
};

}  // namespace opwright
