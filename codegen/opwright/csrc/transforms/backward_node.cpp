#include "transforms/backward_node.h"

#include <torch/csrc/dynamo/compiled_autograd.h>

#include "transforms/saved_reductions.h"

namespace opwright {

namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;

namespace {

// Whether torch traces through code that may read this argument, though its values are not kept.
// A traced read does not raise, as one of a tensor from `withhold_values` does.
bool may_trace_a_read(const Op& op, size_t argument) {
  return op.backward->op->is_composite() && op.backward->op->unread.has(argument);
}

}  // namespace

template <typename Save>
void BackwardNode::add_slots(size_t argument, const c10::IValue& value, const Save& save) {
  const Op& op = *recording_.op;
  // Between elementwise ops everything broadcasts, so a made-up tensor needs no sizes.
  const bool keeps_sizes = !op.is_elementwise() || !op.backward->op->is_elementwise();
  if (value.isTensorList()) {
    recording_.lists.add(argument);
  }
  uint32_t item = 0;
  for (const c10::IValue& each : items_in(value)) {
    Slot slot{static_cast<uint32_t>(argument), item++, value.isTensorList(),
              c10::ScalarType::Undefined};
    Saved& saved = saved_.emplace_back();
    if (const at::Tensor* tensor = tensor_in(each); tensor == nullptr) {
      saved.other = each.isTensor() ? c10::IValue() : each;
    } else if (needed_.has(argument)) {
      saved.tensor = save(*tensor);
    } else if (may_trace_a_read(op, argument) && !has_own_memory(*tensor->unsafeGetTensorImpl())) {
      // The caller may overwrite an input. A compiler drops the copy if nothing reads it.
      const bool is_input = op.backward->sources[argument].of == Source::Of::Input;
      saved.tensor = save(is_input ? tensor->clone() : *tensor);
    } else {
      slot.unsaved = tensor->scalar_type();
      saved.other = keeps_sizes ? c10::IValue(tensor->sym_sizes()) : c10::IValue();
    }
    recording_.slots.push_back(slot);
  }
}

BackwardNode::BackwardNode(const Op& op, Inputs inputs, autograd::edge_list&& edges,
                           Arguments arguments, const at::Tensor* target)
    : Node(std::move(edges)), recording_{&op, std::move(inputs), {}, {}, {}} {
  const Backward& backward = *op.backward;
  for (size_t edge = 0; edge < num_outputs(); ++edge) {
    for (const Gradient& gradient : backward.gradients) {
      if (gradient.input == recording_.inputs[edge].position && should_compute_output(edge)) {
        needed_.bits |= gradient.needs.bits;
      }
    }
  }
  saved_.reserve(backward.sources.size());
  at::Tensor original;
  for (size_t i = 0; i < backward.sources.size(); ++i) {
    if (backward.sources[i].of == Source::Of::Input) {
      if (op.deferrable.has(backward.sources[i].index)) {
        needed_.add(i);
      }
      add_slots(i, arguments[backward.sources[i].index], [&](const at::Tensor& tensor) {
        const bool overwritten = target && tensor.is_same(*target);
        if (overwritten && !original.defined()) {
          original = target->clone();
        }
        return autograd::SavedVariable(overwritten ? original : tensor, /*is_output=*/false);
      });
    }
  }
}

void BackwardNode::save_reductions(const Reductions& reductions) {
  has_placeholders_ = are_placeholders(reductions);
  reductions_.reserve(reductions.size());
  for (const at::Tensor& each : reductions) {
    reductions_.emplace_back(each, /*is_output=*/false);
  }
}

void BackwardNode::save_outputs(Arguments results, bool in_place) {
  recording_.first_grads.push_back(0);
  for (const c10::IValue& result : results) {
    recording_.first_grads.push_back(recording_.first_grads.back() + items_in(result).size());
  }
  const std::vector<Source>& sources = recording_.op->backward->sources;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].of == Source::Of::Output || sources[i].of == Source::Of::OutputGrad) {
      // A gradient is never `needed_`, so it keeps the sizes for the zeros that may replace it.
      add_slots(i, results[sources[i].index], [&](const at::Tensor& result) {
        const bool has_history = result.requires_grad();
        return autograd::SavedVariable(result, has_history,
                                       has_history && in_place && result.is_view());
      });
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
  reductions_.clear();
}

c10::SmallVector<bool, 8> BackwardNode::wanted_edges() const {
  c10::SmallVector<bool, 8> wanted;
  for (size_t edge = 0; edge < num_outputs(); ++edge) {
    wanted.push_back(task_should_compute_output(edge));
  }
  return wanted;
}

Stack BackwardNode::unpack() {
  Stack values;
  values.reserve(saved_.size());
  for (const Saved& saved : saved_) {
    values.push_back(saved.tensor ? c10::IValue(saved.tensor->unpack(getptr())) : saved.other);
  }
  return values;
}

// Empty unless both the forward and any repetition of it by a checkpoint have computed them.
Reductions BackwardNode::unpack_reductions() const {
  Reductions reductions;
  for (size_t i = 0; !has_placeholders_ && i < reductions_.size(); ++i) {
    reductions.push_back(reductions_[i].unpack());
  }
  return are_placeholders(reductions) ? Reductions() : reductions;
}

variable_list BackwardNode::apply(variable_list&& grads) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const Reductions reductions = unpack_reductions();
  if (!recording_.op->backward->reader) {
    reductions_.clear();  // they are gradients, which the first backward hands over
  }
  return differentiate(recording_, grads, wanted_edges(), unpack(), this, reductions);
}

void BackwardNode::compiled_args(compiled::CompiledNodeArgs& args) const {
  args.collect(static_cast<uint64_t>(reinterpret_cast<uintptr_t>(recording_.op)));
  args.collect(recording_.lists.bits);
  for (const Input& input : recording_.inputs) {
    args.collect(input.position);
    args.collect(input.is_complex);
  }
  for (const uint32_t first : recording_.first_grads) {
    args.collect(first);
  }
  for (size_t i = 0; i < saved_.size(); ++i) {
    const Slot& slot = recording_.slots[i];
    args.collect(slot.argument);
    args.collect(slot.unsaved);
    args.collect(saved_[i].tensor.has_value());
    if (saved_[i].tensor) {
      const Source& source = recording_.op->backward->sources[slot.argument];
      args.collect(*saved_[i].tensor, source.of == Source::Of::Output);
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
  const bool is_traceable =
      std::none_of(recording_.slots.begin(), recording_.slots.end(), [&](const Slot& slot) {
        return slot.unsaved != c10::ScalarType::Undefined &&
               may_trace_a_read(*recording_.op, slot.argument);
      });
  const auto& compiler = compiled::getPyCompilerInterface();
  const std::string function = compiler->bind_function(
      swap.get_py_compiler(), name(),
      [recording = recording_, wanted = wanted_edges()](const variable_list& grads,
                                                        const Stack& values) {
        return differentiate(recording, grads, wanted, values);
      },
      types, /*is_custom_function=*/true, is_traceable);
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
