// The one autograd node that serves every op with a backward entry.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "op.h"

namespace opwright {

namespace autograd = torch::autograd;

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

// The forward's argument that an edge leads to. `item` counts within a list.
struct Input {
  uint32_t position;
  uint32_t item;
  bool is_complex;
};

using Inputs = c10::SmallVector<Input, 4>;

// One value that the backward op takes: an argument, or an item of one that is a list.
struct Slot {
  uint32_t argument;
  uint32_t item;
  bool in_list;
  // Set if a tensor of this dtype is to be made up, from nothing or from the sizes saved for it.
  c10::ScalarType unsaved;
};

// What a backward pass knows of the forward call, apart from saved values.
struct RecordedCall {
  const Op* op;
  Inputs inputs;
  c10::SmallVector<uint32_t, 4> first_grads;  // where each output's gradients start, and the end
  c10::SmallVector<Slot, 8> slots;
  Positions lists;  // the arguments of the backward op that are given a list of tensors
};

// The gradient for each edge. The engine then sums it to the input's shape and casts it.
// `values` has what was saved for each slot. With the `node`, it may do that sum itself.
// With `reductions`, it calls the reader in place of the backward op, if nothing watches the call.
autograd::variable_list differentiate(const RecordedCall& recording,
                                      const autograd::variable_list& grads,
                                      c10::ArrayRef<bool> wanted_edges, Stack values,
                                      const autograd::Node* node = nullptr,
                                      const Reductions& reductions = {});

class BackwardNode final : public autograd::Node {
 public:
  // Saves the inputs that the gradients in `edges` need. `target` is about to be overwritten.
  BackwardNode(const Op& op, Inputs inputs, autograd::edge_list&& edges, Arguments arguments,
               const at::Tensor* target);

  void save_reductions(const Reductions& reductions);

  // Call it once the results point at this node.
  void save_outputs(Arguments results, bool in_place);

  std::string name() const override { return recording_.op->backward->node_name; }
  void release_variables() override;
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override;
  autograd::variable_list apply_with_saved(
      const autograd::variable_list& grads,
      torch::dynamo::autograd::SwapSavedVariables& saved) override;

 protected:
  autograd::variable_list apply(autograd::variable_list&& grads) override;

 private:
  struct Saved {
    std::optional<autograd::SavedVariable> tensor;
    c10::IValue other;
  };

  // Adds the slots for `value`. `save(tensor)` is called for each tensor whose values are needed.
  template <typename Save>
  void add_slots(size_t argument, const c10::IValue& value, const Save& save);

  c10::SmallVector<bool, 8> wanted_edges() const;
  Stack unpack();
  Reductions unpack_reductions() const;

  RecordedCall recording_;
  Positions needed_;          // the arguments of the backward op whose values matter
  std::vector<Saved> saved_;  // one for each slot
  std::vector<autograd::SavedVariable> reductions_;
  bool has_placeholders_ = false;
};

}  // namespace opwright
