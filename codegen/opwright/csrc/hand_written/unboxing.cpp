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

template <typename T, typename Read>
Unboxed unbox_maybe_optional(const c10::Argument& declared, const c10::IValue& value,
                             const Read& read) {
  if (!is_optional(declared)) {
    return Unboxed(std::in_place_type<T>, read(value));
  }
  const bool absent = value.isNone() || (value.isTensor() && !tensor_in(value));
  return Unboxed(std::in_place_type<std::optional<T>>,
                 absent ? std::nullopt : std::optional<T>(read(value)));
}

template <typename T, typename Read>
std::vector<T> unbox_items(const c10::IValue& value, const Read& read) {
  std::vector<T> items;
  for (const c10::IValue& item : value.isNone() ? Arguments() : value.toListRef()) {
    items.push_back(read(item));
  }
  return items;
}

template <typename T, typename Read>
Unboxed unbox_one_or_list(const c10::Argument& declared, const c10::IValue& value,
                          const Read& read) {
  if (required_type(declared).kind() != c10::TypeKind::ListType) {
    return unbox_maybe_optional<T>(declared, value, read);
  }
  return unbox_maybe_optional<std::vector<T>>(
      declared, value, [&](const c10::IValue& list) { return unbox_items<T>(list, read); });
}

Unboxed unbox(const c10::Argument& declared, const c10::IValue& value) {
  using Value = const c10::IValue&;
  const c10::Type& type = required_type(declared);
  const auto* list = type.castRaw<c10::ListType>();
  const auto tensor = [](Value each) { return each.isNone() ? at::Tensor() : each.toTensor(); };
  switch (list ? list->getElementType()->kind() : type.kind()) {
    case c10::TypeKind::TensorType:
      return list ? Unboxed(std::in_place_type<std::vector<at::Tensor>>,
                            unbox_items<at::Tensor>(value, tensor))
                  : unbox_maybe_optional<at::Tensor>(declared, value, tensor);
    case c10::TypeKind::ScalarTypeType:
      return unbox_maybe_optional<c10::ScalarType>(declared, value,
                                                   [](Value v) { return v.toScalarType(); });
    case c10::TypeKind::DeviceObjType:
      return unbox_maybe_optional<c10::Device>(declared, value,
                                               [](Value v) { return v.toDevice(); });
    case c10::TypeKind::BoolType:
      return unbox_one_or_list<bool>(declared, value, [](Value v) { return v.toBool(); });
    case c10::TypeKind::FloatType:
      return unbox_one_or_list<double>(declared, value, [](Value v) { return v.toDouble(); });
    case c10::TypeKind::StringType:
      return unbox_one_or_list<std::string>(declared, value,
                                            [](Value v) { return v.toStringRef(); });
    case c10::TypeKind::NumberType:
      return unbox_one_or_list<c10::Scalar>(declared, value, [](Value v) { return v.toScalar(); });
    default:
      return unbox_one_or_list<int64_t>(declared, value, [](Value v) { return v.toInt(); });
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
