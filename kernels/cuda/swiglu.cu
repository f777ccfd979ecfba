#include "chunks.cuh"

namespace kernels {

template <typename Real>
__device__ Real sigmoid(Real x) {
  return 1 / (1 + std::exp(-x));
}

// Each thread takes one chunk of one row.
template <typename T>
struct Pieces {
  int64_t size;
  int64_t in_a_row;

  explicit Pieces(int64_t size) : size(size), in_a_row((size + kLanes<T> - 1) / kLanes<T>) {}

  __device__ int64_t row(int64_t index) const { return index / in_a_row; }
  __device__ Span<T> span(int64_t index) const {
    const int64_t start = index % in_a_row * kLanes<T>;
    return {start, size - start};
  }
};

template <typename T>
void swiglu(const at::Tensor& x, const std::optional<at::Tensor>& y, at::Tensor& out) {
  const Rows rows = rows_of(out);
  const Pieces<T> pieces(rows.size);
  const Halves<const T> in(x.const_data_ptr<T>(), data_of<T>(y), y.has_value(), rows.size);
  T* const results = out.mutable_data_ptr<T>();
  for_each_thread(rows.count * pieces.in_a_row, [=] __device__(int64_t index) {
    const int64_t row = pieces.row(index);
    const Span<T> span = pieces.span(index);
    const auto gate = span.load(in.gate + row * in.stride),
               value = span.load(in.value + row * in.stride);
    span.store(results + row * rows.size,
               [&](int i) { return gate[i] * sigmoid(gate[i]) * value[i]; });
  });
}

template <typename T>
void swiglu_grad(const at::Tensor& x, const std::optional<at::Tensor>& y,
                 const at::Tensor& out_grad, at::Tensor& x_grad,
                 std::optional<at::Tensor>& y_grad) {
  const Rows rows = rows_of(out_grad);
  const Pieces<T> pieces(rows.size);
  const Halves<const T> in(x.const_data_ptr<T>(), data_of<T>(y), y.has_value(), rows.size);
  const Halves<T> out(x_grad.mutable_data_ptr<T>(), mutable_data_of<T>(y_grad), y.has_value(),
                      rows.size);
  const T* const grads = out_grad.const_data_ptr<T>();
  for_each_thread(rows.count * pieces.in_a_row, [=] __device__(int64_t index) {
    const int64_t row = pieces.row(index), start = row * in.stride;
    const Span<T> span = pieces.span(index);
    const auto gate = span.load(in.gate + start), value = span.load(in.value + start);
    const auto grad = span.load(grads + row * rows.size);
    span.store(out.gate + start, [&](int i) {
      const Acc<T> share = sigmoid(gate[i]);
      return grad[i] * share * value[i] * (1 + gate[i] * (1 - share));
    });
    if (out.value) {
      span.store(out.value + start, [&](int i) { return grad[i] * sigmoid(gate[i]) * gate[i]; });
    }
  });
}

}  // namespace kernels
