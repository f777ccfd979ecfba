// Calls in which a kernel for floats would round integer operands.
#include <ATen/OpMathType.h>

#include "formula/promotion.h"
#include "kernels.h"

namespace opwright {
namespace {

constexpr const char* kListIt =
    ": an integer tensor would be rounded to a float. Give the op `infer_meta.axes`, and list that "
    "tensor under `infer_meta.dtypes`.";

// Whether an int64 holds it.
bool is_integer(const c10::IValue& value) {
  const at::Tensor* tensor = tensor_in(value);
  return tensor ? c10::isIntegralType(tensor->scalar_type(), /*includeBool=*/true) &&
                      tensor->scalar_type() != at::kUInt64
                : value.isInt() || value.isBool();
}

const Op& exact_form(const Op& op) {
  TORCH_CHECK(op.formula->exact != nullptr, op.name, kListIt);
  return *op.formula->exact;
}

Promotion promotion_of(const Op& exact, const Promotion& chosen) {
  const auto kind = c10::isComplexType(chosen.dtype) ? Kind::Complex : Kind::Floating;
  return {chosen.dtype, *find_kernels(exact, chosen.kernels.device, chosen.dtype),
          exact.formula->variants[static_cast<size_t>(kind)].value()};
}

}  // namespace

void find_integers(const Op& op, Arguments arguments, Promotion& promotion) {
  Positions given;
  bool is_wide = false;
  for (const size_t position : op.formula->integers) {
    if (const c10::IValue& value = arguments[position]; is_integer(value)) {
      given.add(position);
      is_wide |= value.isTensor() && value.toTensor().element_size() > 1;
    }
  }
  const auto are_given = [&](Positions set) { return (set.bits & ~given.bits) == 0; };
  const std::vector<Positions>& sets = op.formula->exact_sets;
  promotion.needs_exact_form = std::any_of(sets.begin(), sets.end(), are_given);
  promotion.has_wide_integers = is_wide && at::toOpMathType(promotion.dtype) != promotion.dtype;
}

ExactCall::ExactCall(const Op& original, const Promotion& chosen, Arguments given)
    : op(exact_form(original)),
      promotion(promotion_of(op, chosen)),
      arguments(given.begin(), given.end() - original.output_mask.has_value()) {
  for (const size_t position : original.formula->integers) {
    arguments.push_back(is_integer(given[position]) ? given[position] : c10::IValue());
  }
  if (op.output_mask) {
    arguments.emplace_back(-1);
  }
}

const Kernel& kernel_of(const Op& op, const Promotion& promotion, size_t nesting) {
  c10::ScalarType dtype = promotion.dtype;
  if (C10_UNLIKELY(promotion.has_wide_integers && op.formula->widens)) {
    dtype = at::toOpMathType(dtype);
    if (!find_kernels(op, promotion.kernels.device, dtype)) {
      dtype = c10::isComplexType(dtype) ? at::kComplexDouble : at::kDouble;
    }
  }
  const Kernel& kernel = compiled_kernel(op, promotion.kernels, dtype, nesting);
  // Only on a device are the operands of a tensor formula converted to the kernel's dtype.
  TORCH_CHECK(!promotion.has_wide_integers || op.formula->widens || !kernel.run_on_device, op.name,
              kListIt);
  return kernel;
}

}  // namespace opwright
