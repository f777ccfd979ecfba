// Attributes that do not reach an op as the values that its kernels take.
#pragma once

#include "op.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

// Whether one of the op's deferrable attributes is a 0-d tensor.
bool has_deferred(const Op& op, Arguments arguments);

// Makes the others such tensors too, as the deferred overload takes them.
void defer_numbers(const Op& op, Stack& arguments);

// The number that a 0-d tensor holds for this attribute.
c10::IValue deferred_value(const c10::Argument& declared, const at::Tensor& tensor);

void read_deferred(const Call& call);

// AOTInductor passes None for an empty list.
void restore_empty_lists(const Call& call);

}  // namespace opwright
OPWRIGHT_END_SHARED
