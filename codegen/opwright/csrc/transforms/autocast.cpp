// Casts an op's floating-point arguments inside a torch.autocast region.
#include "transforms/autocast.h"

#include "kernels.h"
#include "second_part.h"

// From ATen/autocast_mode.h, which would add seconds to the runtime's build.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device);
TORCH_API Tensor cached_cast(ScalarType to, const Tensor& tensor, DeviceType device);
}  // namespace at::autocast

namespace opwright {

void run_with_autocast(const Call& call) {
  const Op& op = call.op;
  const auto [key, device] = *std::find_if(autocast_keys().begin(), autocast_keys().end(),
                                           [&](auto each) { return each.first == call.key; });
  const c10::impl::ExcludeDispatchKeyGuard below(key);
  Stack stack = call.arguments().vec();
  c10::ScalarType dtype =
      op.autocast == Autocast::Float32 ? at::kFloat : at::autocast::get_autocast_dtype(device);
  for (const c10::IValue& value : stack) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (op.autocast == Autocast::Widest && tensor.scalar_type() == at::kFloat) {
        dtype = at::kFloat;
      }
    });
  }
  const bool has_kernel =
      !op.formula || op.autocast != Autocast::Lower || find_kernels(op, device, dtype);
  for (size_t position = 0; has_kernel && position < stack.size(); ++position) {
    // It leaves float64, integers and other devices alone, and casts a weight once a region.
    replace_tensors(stack[position], [&, device = device](const at::Tensor& tensor) {
      return op.uncast.has(position) ? tensor : at::autocast::cached_cast(dtype, tensor, device);
    });
  }
  call.handle.callBoxed(stack);
  call.finish(stack);
}

}  // namespace opwright
