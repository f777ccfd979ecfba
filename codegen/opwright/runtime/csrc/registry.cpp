// Connects table entries to PyTorch's dispatcher.
#include <map>

#include "op.h"

namespace opwright {
namespace {

// A registration is never removed, so a reload swaps the entry behind it.
using Slot = std::atomic<const Op*>;

template <void (*kRun)(const Call&)>
class BoxedKernel final : public c10::OperatorKernel {
 public:
  BoxedKernel(const Slot& slot, bool in_place) : slot_(slot), in_place_(in_place) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
    kRun(Call{*slot_.load(std::memory_order_acquire), in_place_, handle, keys, *stack});
  }

 private:
  const Slot& slot_;
  bool in_place_;
};

template <void (*kRun)(const Call&)>
void register_kernel(const Overload& overload, c10::DispatchKey key, const Slot& slot,
                     bool in_place) {
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>();
  auto kernel = std::make_unique<BoxedKernel<kRun>>(slot, in_place);
  registrations.push_back(c10::Dispatcher::singleton().registerImpl(
      overload.handle.operator_name(), key,
      c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)), std::nullopt, nullptr,
      "opwright runtime"));
}

void install_overload(const Op& op, const Overload& overload, bool in_place) {
  using Key = c10::DispatchKey;
  static auto& slots = *new std::map<std::string, Slot>();
  Slot& slot = slots[c10::toString(overload.handle.operator_name())];
  if (slot.exchange(&op) != nullptr) {
    return;
  }
  for (const Key key : {Key::CPU, Key::CUDA, Key::Meta}) {
    register_kernel<run_formula>(overload, key, slot, in_place);
  }
  register_kernel<run_with_autograd>(overload, Key::Autograd, slot, in_place);
  register_kernel<run_batched>(overload, Key::FuncTorchBatched, slot, in_place);
  if (in_place) {
    register_kernel<run_and_bump_versions>(overload, Key::ADInplaceOrView, slot, in_place);
    register_kernel<run_and_copy_back>(overload, Key::Functionalize, slot, in_place);
  }
}

}  // namespace

void install(const Op& op) {
  for (const Overload& overload : op.functional) {
    install_overload(op, overload, false);
  }
  for (const Overload& overload : op.inplace) {
    install_overload(op, overload, true);
  }
}

void Call::redispatch(c10::DispatchKeySet below) const {
  if (!in_place) {
    return handle.redispatchBoxed(keys & below, &stack);
  }
  // Layers below, such as torch.func's, may hand back a new wrapper for a target. History and
  // versions belong to the tensor that came in.
  const c10::SmallVector<c10::IValue, 6> given(arguments().begin(), arguments().end());
  handle.redispatchBoxed(keys & below, &stack);
  for (size_t output = 0; output < op.num_outputs(); ++output) {
    if (op.targets[output]) {
      torch::jit::peek(stack, output, op.num_outputs()) = given[*op.targets[output]];
    }
  }
}

const Overload* Op::find(Arguments arguments, bool in_place) const {
  Positions numbers;
  for (const size_t position : operands) {
    if (arguments[position].isScalar()) {
      numbers.add(position);
    }
  }
  for (const Overload& overload : in_place ? inplace : functional) {
    if (overload.numbers.bits == numbers.bits) {
      return &overload;
    }
  }
  return nullptr;
}

void Op::call(Stack& stack, bool in_place) const {
  const Overload* overload = find(stack, in_place);
  TORCH_INTERNAL_ASSERT(overload, name, " has no overload for these numbers");
  overload->handle.callBoxed(stack);
}

}  // namespace opwright
