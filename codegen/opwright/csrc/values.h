// The arguments and results of a boxed call.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include "shared.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

using Arguments = c10::ArrayRef<c10::IValue>;
using Stack = torch::jit::Stack;

// A set of arguments or of outputs.
struct Positions {
  uint64_t bits = 0;

  bool has(size_t position) const { return position < 64 && (bits >> position & 1); }
  void add(size_t position) { bits |= uint64_t{1} << position; }

  // It is its own iterator, from the lowest position up.
  Positions begin() const { return *this; }
  Positions end() const { return {}; }
  size_t operator*() const { return __builtin_ctzll(bits); }
  void operator++() { bits &= bits - 1; }
  bool operator!=(Positions other) const { return bits != other.bits; }
};

// The tensor in `value`, or null for a number or an absent tensor.
inline const at::Tensor* tensor_in(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() ? &value.toTensor() : nullptr;
}

// An undefined tensor is absent too.
inline bool is_given(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor().defined() : !value.isNone();
}

// IValue::isScalar leaves out the integers that only a uint64 holds.
inline bool is_number(const c10::IValue& value) { return value.isScalar() || value.isUnsigned(); }

// The items of a list of tensors, or else the value alone.
inline Arguments items_in(const c10::IValue& value) {
  return value.isTensorList() ? value.toListRef() : Arguments(value);
}

template <typename Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  for (const c10::IValue& item : items_in(value)) {
    if (const at::Tensor* tensor = tensor_in(item)) {
      visit(*tensor);
    }
  }
}

inline c10::IValue tensor_list(Arguments items) {
  c10::List<at::Tensor> list;
  for (const c10::IValue& item : items) {
    list.push_back(item.isTensor() ? item.toTensor() : at::Tensor());
  }
  return list;
}

// A list is replaced and not changed, since its caller still holds it.
template <typename Map>
void replace_tensors(c10::IValue& value, const Map& map) {
  if (const at::Tensor* tensor = tensor_in(value)) {
    value = map(*tensor);
  } else if (value.isTensorList()) {
    Stack items = value.toListRef().vec();
    for (c10::IValue& item : items) {
      replace_tensors(item, map);
    }
    value = tensor_list(items);
  }
}

inline bool is_optional(const c10::Argument& argument) {
  return argument.type()->kind() == c10::TypeKind::OptionalType;
}

// Its type as the schema spells it, without the `?`.
inline const c10::Type& required_type(const c10::Argument& argument) {
  const c10::Type& type = *argument.real_type();
  return is_optional(argument) ? *type.expectRef<c10::OptionalType>().getElementType() : type;
}

inline bool is_tensor_list(const c10::Argument& argument) {
  return required_type(argument) == *c10::ListType::ofTensors();
}

inline bool holds_tensors(const c10::Argument& argument) {
  return required_type(argument).kind() == c10::TypeKind::TensorType || is_tensor_list(argument);
}

inline std::string dtype_name(c10::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

}  // namespace opwright
OPWRIGHT_END_SHARED
