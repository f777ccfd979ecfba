#include "formula/promotion.h"

#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

#include "formula/staging.h"
#include "kernels.h"

namespace opwright {
namespace {

// The dtype that a value of `kind` has among operands of `dtype`.
c10::ScalarType dtype_of(Kind kind, c10::ScalarType dtype) {
  const Kind own = kind_of(dtype);
  if (kind == own) {
    return dtype;
  }
  switch (kind) {
    case Kind::Bool:
      return at::kBool;
    case Kind::Integer:
      return at::kLong;
    case Kind::Floating:
      return own == Kind::Complex ? c10::toRealValueType(dtype)
                                  : c10::get_default_dtype_as_scalartype();
    default:
      return c10::toComplexType(dtype_of(Kind::Floating, dtype));
  }
}

void check_masks(const Op& op, Arguments arguments, const Variant& variant) {
  for (const size_t position : op.operands) {
    const c10::IValue& value = arguments[position];
    if (variant.masks.has(position) && !value.isNone()) {
      const auto dtype =
          value.isTensor() ? value.toTensor().scalar_type() : value.toScalar().type();
      TORCH_CHECK(dtype == at::kBool, op.name, ": `", op.argument_name(position),
                  "` is a condition, so its dtype must be bool, but it is ", dtype_name(dtype));
    }
  }
}

// torch would take an integer beyond int64 for a uint64, which it refuses to promote.
c10::Scalar for_promotion(const c10::IValue& number) {
  return number.isUnsigned() ? c10::Scalar(0) : number.toScalar();
}

bool holds(c10::ScalarType dtype, const c10::IValue& number) {
  const size_t bits = 8 * c10::elementSize(dtype) - c10::isSignedType(dtype);
  if (number.isUnsigned()) {
    return bits == 64 || number.toUInt() >> bits == 0;
  }
  return !number.isInt() || (c10::isSignedType(dtype) && number.toInt() >> bits == -1);
}

// The dtype of an integer kernel that has room for the numbers among its operands. Only if no
// result would show it may that be int64 in place of `dtype`.
c10::ScalarType with_room(const Op& op, Arguments arguments, const Variant& variant,
                          c10::DeviceType device, c10::ScalarType dtype) {
  for (const size_t position : op.operands) {
    const c10::IValue& value = arguments[position];
    if (variant.exact.has(position) && is_number(value) && !holds(dtype, value)) {
      const bool widens =
          c10::elementSize(dtype) < 8 && value.isInt() && find_kernels(op, device, at::kLong) &&
          std::count(variant.outputs.begin(), variant.outputs.end(), Kind::Integer) == 0;
      TORCH_CHECK(widens, op.name, ": `", op.argument_name(position), "` is ", value.toScalar(),
                  ", which ", dtype_name(dtype), " cannot hold");
      dtype = at::kLong;
    }
  }
  return dtype;
}

// Whether the formula goes on with a value that it has cast to float64, as the caller chose.
bool chooses_double(const Op& op, Arguments arguments) {
  bool is_double = false;
  for (const size_t position : op.formula->choices) {
    const c10::ScalarType chosen = dtype_chosen(arguments[position], at::kFloat);
    TORCH_CHECK(c10::isFloatingType(chosen) && is_supported(chosen), op.name,
                ": the formula computes with a value that it casts to `",
                op.argument_name(position),
                "`, so that must be a float of 8 bits or more, but it is ", dtype_name(chosen));
    is_double |= chosen == at::kDouble;
  }
  return is_double;
}

// For the tensors to whose dtypes the formula casts, or whose bits it reads. The `text` of the
// latter is the number of bits.
void check_models(const Op& op, Arguments arguments, c10::ScalarType dtype) {
  for (const auto& [position, reads, text] : op.formula->attributes) {
    if (reads != Attribute::Reads::Dtype) {
      continue;
    }
    const c10::ScalarType model = dtype_like(arguments[position], dtype);
    const std::string& name = op.argument_name(position);
    const bool fits = op.formula->unpromoted.has(position) || kind_of(model) == kind_of(dtype);
    if (text.empty()) {
      TORCH_CHECK(fits, op.name, ": the formula casts to the dtype of `", name, "`, which is ",
                  dtype_name(model), ", in a kernel for ", dtype_name(dtype),
                  ". Convert it first.");
    } else if (!arguments[position].isNone()) {
      TORCH_CHECK(tensor_in(arguments[position]), op.name, ": `bitcast` reads the bits of `", name,
                  "`, so that must be a tensor");
      TORCH_CHECK(fits, op.name, ": `bitcast` reads the bits of `", name, "`, but its ",
                  dtype_name(model), " would be converted to ", dtype_name(dtype),
                  ". List that dtype under `kernel.dtypes` or `infer_meta.dtypes`.");
      TORCH_CHECK(8 * c10::elementSize(model) == std::stoul(text), op.name, ": `bitcast` reads ",
                  text, " bits of `", name, "`, but its dtype is ", dtype_name(model));
    }
  }
}

}  // namespace

c10::ScalarType Promotion::output_dtype(size_t output, Arguments arguments) const {
  if (!variant.dtypes.empty()) {
    const Stated& stated = variant.dtypes[output];
    if (stated.like) {
      return dtype_like(arguments[*stated.like], dtype);
    }
    if (stated.chosen_by) {
      const c10::ScalarType chosen = dtype_chosen(arguments[*stated.chosen_by], dtype);
      TORCH_CHECK_NOT_IMPLEMENTED(is_supported(chosen), "a `DataType` of a formula cannot be ",
                                  dtype_name(chosen));
      return chosen;
    }
    if (stated.dtype || stated.accumulates) {
      const bool is_narrow = c10::isFloatingType(dtype) && c10::elementSize(dtype) < 4;
      return stated.dtype.value_or(is_narrow ? at::kFloat : dtype);
    }
  }
  return dtype_of(variant.outputs[output], dtype);
}

c10::ScalarType common_dtype(const Op& op, Arguments arguments) {
  at::native::ResultTypeState state;
  bool is_decided = false;
  for (const size_t position : op.operands) {
    const c10::IValue& value = arguments[position];
    // torch promotes no 8-bit float, and one that is only written is a quantiser's buffer.
    const bool is_buffer = op.unread.has(position) && op.mutates() && op.written.has(position) &&
                           tensor_in(value) && c10::isFloat8Type(value.toTensor().scalar_type());
    if (op.formula->unpromoted.has(position) || is_buffer) {
      continue;
    }
    if (const at::Tensor* tensor = tensor_in(value)) {
      is_decided = true;
      // A bool never decides, and torch refuses to promote one with a uint16 or a float8.
      if (tensor->scalar_type() != state.dimResult && tensor->scalar_type() != at::kBool) {
        state = at::native::update_result_type_state(*tensor, state);
      }
    } else if (is_number(value)) {
      state = at::native::update_result_type_state(for_promotion(value), state);
    }
  }
  for (const size_t position : op.formula->scalars) {
    if (!arguments[position].isNone()) {
      state = at::native::update_result_type_state(for_promotion(arguments[position]), state);
    }
  }
  const c10::ScalarType dtype = at::native::result_type(state);
  if (dtype != c10::ScalarType::Undefined) {
    return op.mutates() ? widened_for_writes(op, arguments, op.formula->unpromoted, dtype) : dtype;
  }
  return is_decided ? at::kBool : unselected_dtype(op, arguments);
}

Promotion promote(const Op& op, Arguments arguments, c10::DeviceType device) {
  const Formula& formula = *op.formula;
  const c10::ScalarType common = common_dtype(op, arguments);
  c10::ScalarType dtype = common;
  const DeviceKernels* kernels;
  while (!(kernels = find_kernels(op, device, dtype))) {
    const std::optional<Kind> higher = formula.promotes_to[static_cast<size_t>(kind_of(dtype))];
    if (!higher) {
      refuse_dtype(op, device, dtype, common);
    }
    dtype = dtype_of(*higher, dtype);
  }
  if (formula.choices.bits != 0 && chooses_double(op, arguments) && c10::isFloatingType(dtype)) {
    if (!(kernels = find_kernels(op, device, dtype = at::kDouble))) {
      refuse_dtype(op, device, dtype, dtype);
    }
  }
  const Variant& variant = formula.variants[static_cast<size_t>(kind_of(dtype))].value();
  if (variant.masks.bits != 0) {
    check_masks(op, arguments, variant);
  }
  if (variant.exact.bits != 0) {
    dtype = with_room(op, arguments, variant, device, dtype);
    kernels = find_kernels(op, device, dtype);
  }
  if (formula.models.bits != 0) {
    check_models(op, arguments, dtype);
  }
  Promotion promotion{dtype, *kernels, variant};
  if (!formula.integers.empty() && kind_of(dtype) >= Kind::Floating) {
    find_integers(op, arguments, promotion);
  }
  return promotion;
}

}  // namespace opwright
