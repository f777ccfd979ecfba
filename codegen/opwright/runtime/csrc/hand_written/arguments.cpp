// Gives arguments the dtypes, shapes and strides that a hand-written kernel expects.
#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

#include "hand_written/hand_written.h"

namespace opwright {
namespace {

bool is_inexact(c10::ScalarType dtype) {
  return c10::isFloatingType(dtype) || c10::isComplexType(dtype);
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
  // torch promotes no 8-bit float, and one that is written is a quantiser's buffer or a cache.
  const auto takes_part = [&](size_t position, const at::Tensor& tensor) {
    const bool is_apart = op.hand_written.is_launcher || (op.mutates() && op.written.has(position));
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
  const c10::ScalarType dtype = at::native::result_type(state);
  if (dtype == c10::ScalarType::Undefined) {
    return apart;
  }
  for (const size_t position :
       op.hand_written.is_launcher ? c10::ArrayRef<size_t>() : op.operands) {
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
