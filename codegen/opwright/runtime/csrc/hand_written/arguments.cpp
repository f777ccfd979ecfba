// Gives arguments the dtypes, shapes and strides that a hand-written kernel expects.
#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

#include "hand_written/hand_written.h"
#include "kernels.h"

namespace opwright {
namespace {

bool is_inexact(c10::ScalarType dtype) {
  return c10::isFloatingType(dtype) || c10::isComplexType(dtype);
}

// Only a template needs tensors of one dtype. For other kernels that write, converting a cache
// would cost far more than the write.
bool takes_tensors_as_given(const Op& op) {
  const auto is_python = [](const auto& kernels) { return static_cast<bool>(kernels->python); };
  return op.hand_written.is_launcher ||
         (op.mutates() && std::all_of(op.devices.begin(), op.devices.end(), is_python));
}

}  // namespace

c10::ScalarType promote_arguments(const Op& op, Stack& arguments) {
  if (op.hand_written.fixed_dtype) {
    return *op.hand_written.fixed_dtype;
  }
  for (const size_t position : op.hand_written.data_type) {
    for (const c10::IValue& item : items_in(arguments[position])) {
      if (tensor_in(item) || item.isInt() || item.isSymInt()) {
        return item.isTensor() ? item.toTensor().scalar_type() : item.toScalarType();
      }
    }
  }
  const bool as_given = takes_tensors_as_given(op);
  // torch promotes no 8-bit float, and one that is written is a quantiser's buffer or a cache.
  const auto takes_part = [&](size_t position, const at::Tensor& tensor) {
    const bool is_apart = as_given || (op.mutates() && op.written.has(position));
    return !(is_apart && c10::isFloat8Type(tensor.scalar_type()));
  };
  at::native::ResultTypeState state;
  c10::ScalarType apart = c10::get_default_dtype_as_scalartype();
  for (const size_t position : op.operands) {
    if (op.hand_written.promoted.has(position)) {
      for_each_tensor(arguments[position], [&](const at::Tensor& tensor) {
        if (takes_part(position, tensor)) {
          state = at::native::update_result_type_state(tensor, state);
        } else {
          apart = tensor.scalar_type();
        }
      });
    }
  }
  c10::ScalarType dtype = at::native::result_type(state);
  if (dtype == c10::ScalarType::Undefined || as_given) {
    return dtype == c10::ScalarType::Undefined ? apart : dtype;
  }
  if (op.mutates()) {
    dtype = widened_for_writes(op, arguments, Positions{~op.hand_written.promoted.bits}, dtype);
  }
  for (const size_t position : op.operands) {
    if (op.hand_written.promoted.has(position)) {
      replace_tensors(arguments[position], [&](const at::Tensor& tensor) {
        // Masks stay masks, and indices beside floats stay indices.
        const c10::ScalarType own = tensor.scalar_type();
        const bool stays = own == dtype || own == at::kBool || is_inexact(own) != is_inexact(dtype);
        return stays || !takes_part(position, tensor) ? tensor : tensor.to(dtype);
      });
    }
  }
  return dtype;
}

void expand_arguments(const Plan& plan, Stack& arguments) {
  for (const auto& [position, sizes] : plan.leading) {
    const at::Tensor* tensor = tensor_in(arguments[position]);
    if (!plan.kernel_broadcasts && tensor && sizes &&
        tensor->sym_sizes() != c10::SymIntArrayRef(*sizes)) {
      arguments[position] = tensor->expand_symint(*sizes);
    }
  }
}

void make_contiguous(const Op& op, Stack& arguments) {
  for (const size_t position : op.operands) {
    if (!op.hand_written.strided.has(position)) {
      replace_tensors(arguments[position], [](auto& tensor) { return tensor.contiguous(); });
    }
  }
}

}  // namespace opwright
