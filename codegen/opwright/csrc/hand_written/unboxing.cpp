// The C++ type of each schema type. base/types.py has the same ones.
#include <variant>

#include "hand_written/hand_written.h"

namespace opwright {
namespace {

template <typename... T>
using OrOptional = std::variant<T..., std::optional<T>...>;

using Unboxed =
    OrOptional<at::Tensor, bool, int64_t, double, std::string, c10::Scalar, c10::ScalarType,
               c10::Device, std::vector<at::Tensor>, std::vector<bool>, std::vector<int64_t>,
               std::vector<double>, std::vector<std::string>, std::vector<c10::Scalar>>;

template <typename T>
T unbox_item(const c10::IValue& value) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    return value.isNone() ? T() : value.toTensor();
  } else {
    return value.to<T>();
  }
}

template <typename T>
std::vector<T> unbox_items(const c10::IValue& value) {
  std::vector<T> items;
  for (const c10::IValue& item : value.isNone() ? Arguments() : value.toListRef()) {
    items.push_back(unbox_item<T>(item));
  }
  return items;
}

template <typename T, T (*kRead)(const c10::IValue&) = unbox_item<T>>
Unboxed maybe_optional(const c10::Argument& declared, const c10::IValue& value) {
  if (!is_optional(declared)) {
    return Unboxed(std::in_place_type<T>, kRead(value));
  }
  return Unboxed(std::in_place_type<std::optional<T>>,
                 is_given(value) ? std::optional<T>(kRead(value)) : std::nullopt);
}

template <typename T>
Unboxed maybe_list(const c10::Argument& declared, const c10::IValue& value) {
  return required_type(declared).kind() == c10::TypeKind::ListType
             ? maybe_optional<std::vector<T>, unbox_items<T>>(declared, value)
             : maybe_optional<T>(declared, value);
}

Unboxed unbox(const c10::Argument& declared, const c10::IValue& value) {
  const c10::Type& type = required_type(declared);
  const auto* list = type.castRaw<c10::ListType>();
  switch (list ? list->getElementType()->kind() : type.kind()) {
    case c10::TypeKind::TensorType:
      return list ? unbox_items<at::Tensor>(value) : maybe_optional<at::Tensor>(declared, value);
    case c10::TypeKind::ScalarTypeType:
      return maybe_optional<c10::ScalarType>(declared, value);
    case c10::TypeKind::DeviceObjType:
      return maybe_optional<c10::Device>(declared, value);
    case c10::TypeKind::BoolType:
      return maybe_list<bool>(declared, value);
    case c10::TypeKind::FloatType:
      return maybe_list<double>(declared, value);
    case c10::TypeKind::StringType:
      return maybe_list<std::string>(declared, value);
    case c10::TypeKind::NumberType:
      return maybe_list<c10::Scalar>(declared, value);
    default:
      return maybe_list<int64_t>(declared, value);
  }
}

c10::IValue box_result(Unboxed& result) {
  if (auto* list = std::get_if<std::vector<at::Tensor>>(&result)) {
    return std::move(*list);
  }
  auto* optional = std::get_if<std::optional<at::Tensor>>(&result);
  return optional ? c10::IValue(std::move(*optional)) : std::move(std::get<at::Tensor>(result));
}

}  // namespace

void call_function(const Op& op, const Kernel& kernel, Arguments arguments, Stack& results) {
  c10::SmallVector<Unboxed, 16> values;
  for (size_t i = 0; i < arguments.size(); ++i) {
    values.push_back(unbox(op.schema().arguments()[i], arguments[i]));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    values.push_back(unbox(op.schema().returns()[i], results[i]));
  }
  c10::SmallVector<void*, 16> pointers;
  for (Unboxed& value : values) {
    pointers.push_back(std::visit([](auto& held) -> void* { return &held; }, value));
  }
  try {
    kernel.call(pointers.data());
  } catch (c10::Error& error) {
    error.add_context("in the kernel of " + op.name);
    throw;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].isNone() || !is_optional(op.schema().returns()[i]) || op.views.has(i)) {
      results[i] = box_result(values[arguments.size() + i]);
    }
  }
}

}  // namespace opwright
