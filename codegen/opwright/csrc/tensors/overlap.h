// Tells exactly whether tensors share memory. torch's own test gives up on any that have gaps, such
// as the query and the key inside one projection.
#pragma once

#include "op.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

// These take tensors with memory of their own, and compare addresses, since two storages may hold
// the same memory. `overlap` also takes two traced views of one storage.
bool overlap(const at::Tensor& a, const at::Tensor& b);
void check_apart(const Op& op, const at::Tensor& target, const at::Tensor& other);
bool has_same_elements(const at::Tensor& a, const at::Tensor& b);  // perhaps in another dtype
bool is_same_view(const at::Tensor& a, const at::Tensor& b);
bool repeats_elements(const at::Tensor& tensor);

// Whether `tensor` may be a view of one among `values`.
bool shares_memory(const at::Tensor& tensor, Arguments values);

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
OPWRIGHT_END_SHARED
