// Calls in which a kernel for floats would round integer operands. formula/mixed.py explains them.
#pragma once

#include "formula/promotion.h"

namespace opwright {

// Sets `needs_exact_form` or `has_wide_integers`, if the call has such operands.
void find_integers(const Op& op, Arguments arguments, Promotion& promotion);

// The same call of the op's exact form.
struct ExactCall {
  ExactCall(const Op& original, const Promotion& chosen, Arguments given);

  const Op& op;
  Promotion promotion;
  Stack arguments;
};

// The kernel that the call runs. A half one would round wide integers, so it is then a wider one.
const Kernel& kernel_of(const Op& op, const Promotion& promotion, size_t nesting = 0);

}  // namespace opwright
