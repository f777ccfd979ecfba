#include "hand_written/recording.h"

#include <ATen/record_function.h>

namespace opwright {
namespace {

bool reads_values(const c10::OperatorHandle& handle) {
  // `tolist` and `numpy` read the memory themselves, after a call of resolve_conj.
  return handle.hasTag(at::Tag::data_dependent_output) ||
         handle.hasTag(at::Tag::dynamic_output_shape) ||
         handle.operator_name().name == "aten::resolve_conj";
}

}  // namespace

// Observes this thread's calls as a profiler does, for as long as it lives.
class Recording::Recorder {
 public:
  Recorder(Recording& recording, Stack arguments)
      : recording_(recording),
        values_(std::move(arguments)),
        outer_(std::exchange(current_, this)) {
    if (outer_ == nullptr) {
      observer_ = at::addThreadLocalCallback(at::RecordFunctionCallback(&entered, &left)
                                                 .needsInputs(true)
                                                 .needsOutputs(true)
                                                 .scopes({at::RecordScope::FUNCTION}));
    }
  }

  ~Recorder() {
    current_ = outer_;
    if (outer_ == nullptr) {
      at::removeCallback(observer_);
    }
  }

  Operand operand(const c10::IValue& value) {
    if (value.isTensorList()) {
      std::vector<Operand> items;
      for (const c10::IValue& item : value.toListRef()) {
        items.push_back(operand(item));
      }
      return {std::nullopt, {}, std::move(items)};
    }
    const at::Tensor* tensor = tensor_in(value);
    for (size_t slot = 0; tensor && slot < values_.size(); ++slot) {
      if (values_[slot].is(value)) {
        return {slot};
      }
    }
    // Python's factories, such as `arange`, return a shallow copy of a result that is held here.
    for (const size_t slot : made_) {
      if (tensor && tensor->is_alias_of(values_[slot].toTensor())) {
        return {slot};
      }
    }
    // A tensor from elsewhere, such as a global one, may be another at the next call.
    recording_.can_replay_ &=
        tensor ? tensor->unsafeGetTensorImpl()->is_wrapped_number() : !value.isOptionalTensorList();
    return {std::nullopt, value};
  }

 private:
  static std::unique_ptr<at::ObserverContext> entered(const at::RecordFunction& call) {
    current_->enter(call);
    return nullptr;
  }

  static void left(const at::RecordFunction& call, at::ObserverContext*) {
    if (--current_->depth_ == 0) {
      current_->keep(call.outputs());
    }
  }

  void enter(const at::RecordFunction& call) {
    const auto name = call.operator_name();
    const auto handle = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    recording_.can_replay_ &= handle && !reads_values(*handle);
    if (depth_++ == 0 && handle) {
      Step& step = recording_.steps_.emplace_back(Step{*handle, {}});
      for (const c10::IValue& input : call.inputs()) {
        step.operands.push_back(operand(input));
      }
    }
  }

  void keep(Arguments outputs) {
    // A call that raised has no outputs, and the kernel may have caught its error.
    recording_.can_replay_ &=
        !recording_.steps_.empty() &&
        outputs.size() == recording_.steps_.back().handle.schema().returns().size();
    if (recording_.can_replay_ && outputs.size() == 1 && outputs[0].isTensor() &&
        recording_.steps_.back().handle.schema().argumentIndexWithName("pin_memory")) {
      made_.push_back(values_.size());
    }
    for (const c10::IValue& output : outputs) {
      recording_.can_replay_ &= output.isTensor() || output.isTensorList() || output.isNone();
      values_.insert(values_.end(), items_in(output).begin(), items_in(output).end());
    }
  }

  static inline thread_local Recorder* current_ = nullptr;

  Recording& recording_;
  Stack values_;
  std::vector<size_t> made_;  // the slots of what factories gave
  Recorder* outer_;
  at::CallbackHandle observer_ = 0;
  int depth_ = 0;
};

c10::IValue Recording::Operand::in(Arguments values) const {
  if (!items) {
    return slot ? values[*slot] : constant;
  }
  Stack found;
  for (const Operand& item : *items) {
    found.push_back(item.in(values));
  }
  return tensor_list(found);
}

Recording::Recording(const Callback& kernel, Arguments arguments, c10::Device device,
                     Stack& results)
    : device_(device) {
  // One tensor that is given for two arguments must still look like two.
  Stack distinct = arguments.vec();
  for (c10::IValue& argument : distinct) {
    replace_tensors(argument, [](const at::Tensor& tensor) { return tensor.alias(); });
  }
  const at::RecordFunctionGuard observed(true);
  Recorder recorder(*this, distinct);
  results = kernel(distinct);
  for (c10::IValue& result : results) {
    const Operand& found = results_.emplace_back(recorder.operand(result));
    if (found.slot && *found.slot < arguments.size()) {
      result = arguments[*found.slot];
    }
  }
}

Stack Recording::replay(Arguments arguments) const {
  c10::SmallVector<c10::IValue, 24> values(arguments.begin(), arguments.end());
  Stack stack;
  stack.reserve(12);
  for (const Step& step : steps_) {
    for (const Operand& operand : step.operands) {
      stack.push_back(operand.in(values));
    }
    step.handle.callBoxed(stack);
    for (const c10::IValue& output : stack) {
      values.append(items_in(output).begin(), items_in(output).end());
    }
    stack.clear();
  }
  for (const Operand& result : results_) {
    stack.push_back(result.in(values));
  }
  return stack;
}

}  // namespace opwright
