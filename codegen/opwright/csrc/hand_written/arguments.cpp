// Gives arguments the dtypes, shapes and strides that a hand-written kernel expects.
#include <ATen/native/TypeProperties.h>

#include "hand_written/hand_written.h"
#include "kernels.h"

namespace opwright {
namespace {

bool is_inexact(c10::ScalarType dtype) { return kind_of(dtype) >= Kind::Floating; }

// Only a template needs tensors of one dtype. For other kernels that write, converting a cache
// would cost far more than the write.
bool takes_tensors_as_given(const Op& op) {
  const auto is_python = [](const auto& kernels) { return static_cast<bool>(kernels->python); };
  return op.hand_written.is_launcher ||
         (op.mutates() && std::all_of(op.devices.begin(), op.devices.end(), is_python));
}

// Contiguous, so that a kernel which asks for that makes no copy.
at::Tensor without_memory(const at::Tensor& like, std::string message) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), like.numel() * like.element_size(),
                       c10::DataPtr(nullptr, like.device()));
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      std::move(message));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(like.options().computeDispatchKey()), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(like.sizes());
  return tensor;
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
  c10::ScalarType apart = c10::ScalarType::Undefined;
  for (const size_t position : op.hand_written.promoted) {
    for_each_tensor(arguments[position], [&](const at::Tensor& tensor) {
      if (takes_part(position, tensor)) {
        state = at::native::update_result_type_state(tensor, state);
      } else {
        apart = tensor.scalar_type();
      }
    });
  }
  c10::ScalarType dtype = at::native::result_type(state);
  if (dtype == c10::ScalarType::Undefined) {
    return apart == c10::ScalarType::Undefined ? unselected_dtype(op, arguments) : apart;
  }
  if (as_given) {
    return dtype;
  }
  if (op.mutates()) {
    dtype = widened_for_writes(op, arguments, Positions{~op.hand_written.promoted.bits}, dtype);
  }
  for (const size_t position : op.hand_written.promoted) {
    replace_tensors(arguments[position], [&](const at::Tensor& tensor) {
      // Masks stay masks, and indices beside floats stay indices.
      const c10::ScalarType own = tensor.scalar_type();
      const bool stays = own == dtype || own == at::kBool || is_inexact(own) != is_inexact(dtype);
      return stays || !takes_part(position, tensor) ? tensor : tensor.to(dtype);
    });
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

void withhold_values(const Op& op, Stack& arguments) {
  for (const size_t position : op.is_backward ? op.unread : Positions()) {
    replace_tensors(arguments[position], [&](const at::Tensor& tensor) {
      return !has_own_memory(*tensor.unsafeGetTensorImpl())
                 ? tensor
                 : without_memory(tensor, op.name + ": it reads `" + op.argument_name(position) +
                                              "`, whose values were not kept. Remove it from "
                                              "`no_need_buffer`, or use only its shape and dtype.");
    });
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
