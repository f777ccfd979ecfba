// Tells exactly whether tensors share memory. torch's own test gives up on any that have gaps, such
// as the query and the key inside one projection.
#pragma once

#include "op.h"

namespace opwright {

// All three take tensors with memory of their own. `overlap` also takes two traced views of one.
bool overlap(const at::Tensor& a, const at::Tensor& b);
bool is_same_view(const at::Tensor& a, const at::Tensor& b);
bool repeats_elements(const at::Tensor& tensor);

struct Overlaps {
  Positions read;  // the arguments that are only read, and hold a view that is also written
  int64_t pairs_tested = 0;
};

// Raises if an argument that the op writes overlaps itself or another one. Only an argument that is
// read may be the very same view.
Overlaps check_overlaps(const Op& op, Arguments arguments);

// Makes that check, and replaces such an argument by a copy.
void separate_written(const Call& call);

// Raises if a trace writes to an element twice, since compiled code would keep only one write.
void check_traced_writes(const Call& call);

}  // namespace opwright
