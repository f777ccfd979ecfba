#include "tensors/buffers.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include "tensors/overlap.h"
#include "transforms/inplace.h"

namespace opwright {
namespace {

bool has_only(c10::DispatchKeySet keys, c10::DispatchKeySet allowed) {
  return (keys - allowed).highestFunctionalityKey() == c10::DispatchKey::Undefined;
}

// Whether a kernel may write to `buffer` while it reads its arguments.
bool is_safe(const Op& op, Arguments arguments, const at::Tensor& buffer) {
  bool safe = buffer.numel() > 0 && holds_its_elements(*buffer.unsafeGetTensorImpl());
  TORCH_CHECK(safe || buffer.numel() == 0, op.name, ": the storage of `out` was freed or shrunk");
  TORCH_CHECK(!repeats_elements(buffer), op.name, ": cannot write to `out`, since more than one ",
              "of its elements refers to a single memory location. Clone it first.");
  for (const size_t position : op.operands) {
    for_each_tensor(arguments[position], [&](const at::Tensor& tensor) {
      if (!op.unread.has(position) && overlap(buffer, tensor)) {
        TORCH_CHECK(is_same_view(buffer, tensor), op.name, ": some elements of `out` and of `",
                    op.argument_name(position), "` refer to a single memory location. Clone one ",
                    "of the two.");
        safe &= op.is_elementwise();
      }
    });
  }
  return safe;
}

}  // namespace

bool has_plain_keys(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain{Key::Dense, Key::AutogradFunctionality, Key::ADInplaceOrView,
                                       Key::AutocastCPU, Key::AutocastCUDA};
  return has_only(tensor.key_set(), kPlain) && (tensor.is_cpu() || tensor.is_cuda());
}

bool has_modes() {
  return !has_only(c10::impl::tls_local_dispatch_key_set().included_, c10::default_included_set);
}

bool needs_only_backend(Arguments values) {
  bool holds = !has_modes();
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      holds = holds && has_plain_keys(tensor) &&
              !(tensor.requires_grad() && c10::GradMode::is_enabled()) &&
              !tensor._fw_grad(/*level=*/0).defined();
    });
  }
  return holds;
}

bool run_with_buffers(const Op& op, const Overload& overload, Stack& stack, Stack buffers) {
  if (op.is_composite() || op.item || !needs_only_backend(stack) || !needs_only_backend(buffers)) {
    return false;
  }
  RECORD_FUNCTION(op.name, Arguments(stack));
  check_storage(op, stack, /*in_place=*/false);
  op.check_requirements(stack);
  for (size_t output = buffers.size(); output-- > 0;) {
    const at::Tensor* buffer = tensor_in(buffers[output]);
    const bool is_offered = buffer && is_safe(op, stack, *buffer);
    for (const c10::IValue& other : buffer ? Arguments(buffers).slice(0, output) : Arguments()) {
      TORCH_CHECK(!tensor_in(other) || !overlap(*buffer, other.toTensor()), op.name,
                  ": two tensors of `out` overlap in memory");
    }
    if (!is_offered) {
      buffers[output] = c10::IValue();
    }
  }
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    const auto run = op.formula ? run_formula : run_hand_written;
    run({op, Form::Functional, overload.handle, c10::DispatchKey::Undefined, {}, stack, buffers});
  }
  for (size_t output = 0; output < buffers.size(); ++output) {
    if (tensor_in(buffers[output]) && stack[output].is(buffers[output])) {
      bump_versions(buffers[output].toTensor());
    }
  }
  return true;
}

}  // namespace opwright
