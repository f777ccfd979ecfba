// Narrows many tensors down to the few pairs that may share memory, in about n log n steps.
#pragma once

#include <c10/util/FunctionRef.h>

#include "values.h"

namespace opwright {

// A tensor that a call reads or writes.
struct Use {
  const at::Tensor* tensor;
  size_t position, item;
  bool is_written;
  intptr_t address;
  // Its bytes lie between these: as addresses, or as their remainders by some period.
  intptr_t begin = 0, end = 0;
};

using VisitPair = c10::function_ref<void(const Use&, const Use&)>;

// Visits at least each pair that shares a byte and of which one is written. It reorders `uses`.
void for_each_suspect(c10::SmallVectorImpl<Use>& uses, VisitPair visit);

}  // namespace opwright
