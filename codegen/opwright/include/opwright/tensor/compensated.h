// Adds to a sum in memory, whose error must not grow with the number of its terms.
#pragma once

#include <opwright/casts.h>

namespace opwright::tensor {

// Kahan's summation. `lost` is what earlier additions have rounded away. It counts only once the
// sum is not zero, so its memory needs no clearing.
template <typename V>
OPWRIGHT_INLINE void add_compensated(V& sum, V& lost, const V& term) {
  const V whole = term + math::where(sum == V(0), V(0), lost);
  const V next = sum + whole, error = whole - (next - sum);
  lost = math::where(next - next == V(0), error, V(0));  // an infinite sum has no error
  sum = next;
}

}  // namespace opwright::tensor
