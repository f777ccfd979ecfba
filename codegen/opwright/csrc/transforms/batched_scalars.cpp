// Under vmap, a tensor that is 0-d in each sample may gain a dim. It then has a say in promotion,
// and an elementwise kernel rounds it to the kernel's dtype, where it took a 0-d one by value.
#include "transforms/batching.h"

#include "formula/promotion.h"

namespace opwright {
namespace {

// The tensor at this position of `batch` if it has gained a dim, and is no mask.
const at::Tensor* grown_scalar(Arguments sample, Arguments batch, size_t position) {
  const at::Tensor *before = tensor_in(sample[position]), *after = tensor_in(batch[position]);
  const bool has_grown = before && before->dim() == 0 && after->dim() > 0;
  return has_grown && after->scalar_type() != at::kBool ? after : nullptr;
}

// Whether the kernel computes with the same value after a conversion from `own` to `dtype`.
bool survives(c10::ScalarType own, c10::ScalarType dtype, const Variant& variant) {
  if (own == dtype || dtype == at::kDouble || dtype == at::kComplexDouble || dtype == at::kLong) {
    return true;
  }
  if (kind_of(own) == kind_of(dtype) && c10::elementSize(own) < c10::elementSize(dtype)) {
    return c10::isSignedType(dtype) || !c10::isSignedType(own);
  }
  // A kernel for halves computes in float32, so only these two round a value in any case.
  return (dtype == at::kFloat || dtype == at::kComplexFloat) && !variant.in_double;
}

// Whether the formula, or an output, takes a dtype from this argument.
bool gives_its_dtype(const Op& op, const Variant& variant, size_t position) {
  return op.formula->models.has(position) ||
         std::any_of(variant.dtypes.begin(), variant.dtypes.end(),
                     [&](const Stated& stated) { return stated.like == position; });
}

}  // namespace

bool has_odd_scalar(const Op& op, Arguments sample, Arguments batch) {
  return std::any_of(op.operands.begin(), op.operands.end(), [&](size_t position) {
    const at::Tensor* scalar = grown_scalar(sample, batch, position);
    return scalar && scalar->scalar_type() != common_dtype(op, sample);
  });
}

bool settle_scalars(const Op& op, Arguments sample, Stack& batch) {
  if (!has_odd_scalar(op, sample, batch)) {
    return true;
  }
  const c10::ScalarType dtype = common_dtype(op, sample);
  const Promotion promotion = promote(op, sample, at::kMeta);
  const Variant& variant = promotion.variant;
  const bool promotes_differently = common_dtype(op, batch) != dtype;
  for (const size_t position : op.operands) {
    const at::Tensor* scalar = grown_scalar(sample, batch, position);
    if (scalar == nullptr || scalar->scalar_type() == dtype) {
      continue;
    }
    const c10::ScalarType own = scalar->scalar_type();
    const bool is_read = variant.reads.has(position);
    if (is_read && op.is_elementwise() && !survives(own, promotion.dtype, variant)) {
      return false;
    }
    if (promotes_differently && kind_of(own) == kind_of(dtype) &&
        !op.formula->unpromoted.has(position)) {
      if ((is_read && !survives(own, dtype, variant)) || gives_its_dtype(op, variant, position)) {
        return false;
      }
      batch[position] = scalar->to(dtype);
    }
  }
  return common_dtype(op, batch) == dtype;
}

}  // namespace opwright
