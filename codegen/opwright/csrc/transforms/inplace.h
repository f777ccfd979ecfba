// What the in-place form of an op needs, beyond its kernel.
#pragma once

#include "second_part.h"

namespace opwright {

// Raises if autograd would have to record a write to an argument under `mutates`.
void check_unrecorded(const Call& call);

// The tensors that the call overwrites.
using Written = c10::SmallVector<at::Tensor, 4>;
Written written_tensors(const Call& call);

void bump_versions(c10::ArrayRef<at::Tensor> tensors);

// What the functional form gives for the arguments of a call in place.
Stack results_before_writing(const Call& call);

// Overwrites the targets among `arguments` with `results`, and puts them in their place.
void copy_back(const Op& op, Arguments arguments, Stack& results);

}  // namespace opwright
