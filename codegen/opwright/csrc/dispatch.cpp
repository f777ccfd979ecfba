// Connects table entries to PyTorch's dispatcher.
#include <map>

#include "attributes.h"
#include "op.h"
#include "second_part.h"
#include "tensors/layout.h"
#include "transforms/autocast.h"

namespace opwright {
namespace {

// A schema is never removed, so a reload swaps the op behind it.
struct Entry {
  std::atomic<const Op*> op{nullptr};
  std::vector<c10::RegistrationHandleRAII> kernels;
};

using Runner = void (*)(const Call&);

class BoxedKernel final : public c10::OperatorKernel {
 public:
  BoxedKernel(const Entry& entry, Form form, c10::DispatchKey key, Runner run)
      : entry_(entry), form_(form), key_(key), run_(run) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
    const Call call{*entry_.op.load(std::memory_order_acquire), form_, handle, key_, keys, *stack};
    // At every key, since autocast and autograd copy tensors before any kernel sees them.
    check_storage(call.op, call.arguments(), call.in_place());
    restore_empty_lists(call);
    call.op.check_requirements(call.arguments());
    run_(call);
  }

 private:
  const Entry& entry_;
  Form form_;
  c10::DispatchKey key_;
  Runner run_;
};

template <Runner kRun>
void run_with_numbers(const Call& call) {
  read_deferred(call);
  if (call.key != c10::DispatchKey::Meta) {  // where the numbers are only placeholders
    call.op.check_requirements(call.arguments());
  }
  kRun(call);
}

struct Registrar {
  Entry& entry;
  const Overload& overload;
  Form form;

  [[gnu::noinline]] void add(c10::DispatchKey key, Runner run) const {
    auto kernel = std::make_unique<BoxedKernel>(entry, form, key, run);
    entry.kernels.push_back(c10::Dispatcher::singleton().registerImpl(
        overload.handle.operator_name(), key,
        c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)), std::nullopt, nullptr,
        "opwright runtime"));
  }

  // For a kernel that needs the values of the attributes.
  template <Runner kRun>
  void add_with_numbers(c10::DispatchKey key) const {
    add(key, overload.is_deferred ? run_with_numbers<kRun> : kRun);
  }
};

// For the devices that a formula has no kernels for.
void refuse_backend(const Call& call) {
  if (tensor_operands(call.op, call.arguments()).empty() && call.op.item) {
    return run_over_lists(call);  // empty lists name no backend
  }
  TORCH_CHECK_NOT_IMPLEMENTED(false, call.op.name, " has no kernel for the backend ",
                              call.keys.highestPriorityTypeId());
}

// torch.func takes whatever an op overwrites to be one tensor that is present.
bool has_unusual_target(const Op& op) {
  return std::any_of(op.targets.begin(), op.targets.end(), [&](std::optional<size_t> position) {
    return position &&
           op.schema().arguments()[*position].type()->kind() != c10::TypeKind::TensorType;
  });
}

// A formula is traced as a copy of its result, which Inductor fuses. But its CPU backend fails on a
// reduction that overwrites two of its inputs, and a `put` must not cost a whole copy.
bool is_fused_with_its_writes(const Op& op) {
  const auto written = std::count_if(op.targets.begin(), op.targets.end(),
                                     [](auto position) { return position.has_value(); });
  return op.formula && !op.formula->writes_positions && (op.is_elementwise() || written < 2);
}

// Whether torch traces a writing overload by itself, as `auto_functionalized`, which Inductor then
// runs on the caller's memory.
bool is_traced_as_it_is(const Op& op, const Overload& overload, Form form) {
  const std::vector<c10::Argument>& results = overload.handle.schema().returns();
  return form == Form::Writing && !is_fused_with_its_writes(op) && !op.has_side_effects &&
         std::all_of(results.begin(), results.end(), [](const c10::Argument& result) {
           return result.type()->kind() == c10::TypeKind::TensorType;
         });
}

void register_backends(const Op& op, const Registrar& registrar) {
  using Key = c10::DispatchKey;
  if (op.formula || op.item) {
    for (const Key key : {Key::CPU, Key::CUDA, Key::Meta}) {
      op.item ? registrar.add_with_numbers<run_over_lists>(key)
              : registrar.add_with_numbers<run_formula>(key);
    }
    return registrar.add(Key::CompositeExplicitAutograd, refuse_backend);
  }
  // It serves every device, and calls with no tensor to dispatch on.
  registrar.add_with_numbers<run_hand_written>(Key::CompositeExplicitAutograd);
  for (const auto& kernels : op.devices) {
    registrar.add_with_numbers<run_hand_written>(
        c10::computeDispatchKey(std::nullopt, at::kStrided, c10::Device(kernels->device)));
  }
}

void register_kernels(const Op& op, const Registrar& registrar) {
  using Key = c10::DispatchKey;
  const bool in_place = registrar.form != Form::Functional;
  if (op.autocast != Autocast::Off && !in_place) {
    for (const auto& [key, device] : autocast_keys()) {
      registrar.add(key, run_with_autocast);
    }
  }
  if (registrar.form == Form::Writing || (in_place && has_unusual_target(op))) {
    registrar.add(Key::FuncTorchDynamicLayerFrontMode, run_and_copy_back);
  }
  if (op.views.bits == 0) {
    registrar.add(Key::Batched, run_legacy_batched);
  }
  if (op.is_composite()) {
    for (const Key key :
         {Key::CompositeImplicitAutograd, Key::FuncTorchBatched, Key::Functionalize}) {
      registrar.add(key, run_composite);
    }
    if (op.autocast == Autocast::Off) {  // `vmap` must see a draw even if no argument is batched
      registrar.add(Key::FuncTorchVmapMode, run_composite);
    }
    return;
  }
  register_backends(op, registrar);
  registrar.add(Key::Autograd, run_with_autograd);
  op.item ? registrar.add(Key::FuncTorchBatched, run_item_by_item)
          : registrar.add_with_numbers<run_batched>(Key::FuncTorchBatched);
  if (in_place) {
    registrar.add(Key::ADInplaceOrView, run_and_bump_versions);
  }
  if (in_place && !is_traced_as_it_is(op, registrar.overload, registrar.form)) {
    registrar.add(Key::Functionalize, run_and_copy_back);
  }
}

void install_overload(const Op& op, const Overload& overload, Form form) {
  static auto& entries = *new std::map<std::string, Entry>();
  Entry& entry = entries[c10::toString(overload.handle.operator_name())];
  const auto keys_depend_on = [](const Op& each) {
    std::vector<c10::DeviceType> devices;
    for (const auto& kernels : each.devices) {
      devices.push_back(kernels->device);
    }
    return std::tuple(each.is_composite(), each.formula.has_value(), each.is_elementwise(),
                      each.item != nullptr, each.has_side_effects, each.autocast, devices);
  };
  const Op* before = entry.op.exchange(&op);
  if (before == nullptr || keys_depend_on(*before) != keys_depend_on(op)) {
    entry.kernels.clear();
    register_kernels(op, {entry, overload, form});
  }
}

}  // namespace

[[gnu::cold]] void install(const Op& op) {
  for (const Form form : {Form::Functional, Form::InPlace, Form::Writing}) {
    for (const Overload& overload : op.overloads(form)) {
      install_overload(op, overload, form);
    }
  }
}

bool run_distributed(const Call& call) {
  const Callback* distribute = call.op.distribute.load(std::memory_order_acquire);
  bool has_subclass = false;
  for (size_t i = 0; distribute && i < call.op.operands.size(); ++i) {
    for_each_tensor(call.arguments()[call.op.operands[i]], [&](const at::Tensor& tensor) {
      has_subclass |= tensor.key_set().has(c10::DispatchKey::Python);
    });
  }
  if (has_subclass && call.in_place()) {
    run_and_copy_back(call);
    return true;
  }
  Stack results = has_subclass ? (*distribute)(call.arguments()) : Stack();
  if (!results.empty()) {
    call.finish(results);
  }
  return !results.empty();
}

void Call::redispatch(c10::DispatchKeySet below) const {
  if (form != Form::InPlace) {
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

const Overload* Op::find(Arguments arguments, Form form) const {
  Positions numbers;
  for (const size_t position : operands) {
    if (is_number(arguments[position])) {
      numbers.add(position);
    }
  }
  const bool is_deferred = has_deferred(*this, arguments);
  for (const Overload& overload : overloads(form)) {
    if (overload.numbers.bits == numbers.bits && overload.is_deferred == is_deferred) {
      return &overload;
    }
  }
  return nullptr;
}

void Op::call(Stack& stack, Form form) const {
  const Overload* overload = find(stack, form);
  TORCH_INTERNAL_ASSERT(overload, name, " has no overload for these numbers");
  if (overload->is_deferred) {
    defer_numbers(*this, stack);
  }
  overload->handle.callBoxed(stack);
}

}  // namespace opwright
