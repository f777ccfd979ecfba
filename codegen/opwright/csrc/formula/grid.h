// Walks CPU operands that broadcast together, in blocks of rows and columns, on torch's threads.
// TensorIterator does this too, but takes longer to set up than a small formula takes to run.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "shared.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

// Calls `body(begin, end)` for runs of elements. A thread gets about `grain` of them, or more.
void on_threads(int64_t numel, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body);

// Calls `body(begin, end)` for runs of `count` tasks, on at most `most` threads.
void share_tasks(int64_t count, int64_t most, c10::function_ref<void(int64_t, int64_t)> body);

class Grid {
 public:
  // It gets each tensor's data, then their strides in bytes for columns and for rows, and the
  // sizes.
  using Body = c10::function_ref<void(char** data, const int64_t* strides, int64_t, int64_t)>;

  // The first tensor has the whole shape, and at least one element.
  explicit Grid(c10::ArrayRef<const at::Tensor*> tensors);

  // For the elements from `begin` to `end`.
  void run(int64_t begin, int64_t end, Body body) const;

 private:
  int64_t* strides_of(size_t dim) { return &strides_[dim * data_.size()]; }
  bool is_inside(size_t dim, size_t other);
  void sort_dims();
  void join_dims();

  c10::SmallVector<char*, 8> data_;
  at::DimVector sizes_;                    // the fastest dim first
  c10::SmallVector<int64_t, 32> strides_;  // indexed [dim][tensor]
};

}  // namespace opwright
OPWRIGHT_END_SHARED
