#include "attributes.h"

#include <ATen/ops/scalar_tensor.h>

namespace opwright {
namespace {

// No shape depends on a deferrable number, but a dtype may depend on its kind.
c10::Scalar placeholder(c10::ScalarType dtype) {
  return c10::isFloatingType(dtype) ? c10::Scalar(1.0)
         : dtype == at::kBool       ? c10::Scalar(true)
                                    : c10::Scalar(1);
}

}  // namespace

bool has_deferred(const Op& op, Arguments arguments) {
  bool found = false;
  for (const size_t at : op.deferrable) {
    found |= arguments[at].isTensor();
  }
  return found;
}

void defer_numbers(const Op& op, Stack& arguments) {
  for (const size_t at : op.deferrable) {
    if (is_number(arguments[at])) {
      const c10::Scalar number = arguments[at].toScalar();
      arguments[at] = at::scalar_tensor(number, at::device(at::kCPU).dtype(number.type()));
    }
  }
}

c10::IValue deferred_value(const c10::Argument& declared, const at::Tensor& tensor) {
  const c10::Scalar number = tensor.is_meta() ? placeholder(tensor.scalar_type()) : tensor.item();
  const bool is_float = required_type(declared).kind() == c10::TypeKind::FloatType;
  return is_float ? c10::IValue(number.toDouble()) : c10::IValue(number);
}

void read_deferred(const Call& call) {
  for (const size_t at : call.op.deferrable) {
    c10::IValue& value = torch::jit::peek(call.stack, at, call.num_arguments());
    const at::Tensor* tensor = tensor_in(value);
    value = tensor ? deferred_value(call.op.schema().arguments()[at], *tensor) : c10::IValue();
  }
}

void restore_empty_lists(const Call& call) {
  for (const size_t at : call.op.lists) {
    c10::IValue& value = torch::jit::peek(call.stack, at, call.num_arguments());
    if (value.isNone()) {
      const c10::TypePtr& type = call.op.schema().arguments()[at].type();
      value = c10::impl::GenericList(type->expectRef<c10::ListType>().getElementType());
    }
  }
}

}  // namespace opwright
