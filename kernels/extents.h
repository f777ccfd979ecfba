// How the kernels of every device see a contiguous tensor: as rows, or as lines along one axis.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include <optional>

namespace kernels {

// The type that T is computed and summed in.
template <typename T>
using Acc = at::opmath_type<T>;

struct Rows {
  int64_t count;
  int64_t size;
};

// A row has the dims from `first` on.
inline Rows rows_of(const at::Tensor& x, int64_t first = -1) {
  first = c10::maybe_wrap_dim(first, x.dim());
  return {c10::multiply_integers(x.sizes().slice(0, first)),
          c10::multiply_integers(x.sizes().slice(first))};
}

// The dims before an axis, the axis, and the dims after it.
struct Lines {
  int64_t outer;
  int64_t size;
  int64_t inner;
};

inline Lines lines_of(const at::Tensor& x, int64_t axis) {
  if (x.dim() == 0) {
    return {1, 1, 1};
  }
  axis = c10::maybe_wrap_dim(axis, x.dim());
  return {c10::multiply_integers(x.sizes().slice(0, axis)), x.size(axis),
          c10::multiply_integers(x.sizes().slice(axis + 1))};
}

// Null for an absent tensor.
template <typename T>
const T* data_of(const std::optional<at::Tensor>& tensor) {
  return tensor ? tensor->const_data_ptr<T>() : nullptr;
}

template <typename T>
T* mutable_data_of(const std::optional<at::Tensor>& tensor) {
  return tensor ? tensor->mutable_data_ptr<T>() : nullptr;
}

// The gate and the value of a swiglu, or their gradients: two tensors, or the halves of one.
template <typename T>
struct Halves {
  T* gate;
  T* value;
  int64_t stride;

  Halves(T* x, T* y, bool has_y, int64_t size)
      : gate(x), value(has_y ? y : x + size), stride(has_y ? size : 2 * size) {}
};

}  // namespace kernels
