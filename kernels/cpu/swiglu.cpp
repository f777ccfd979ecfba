#include "vectors.h"

namespace kernels {

template <typename V>
C10_ALWAYS_INLINE V sigmoid(const V& x) {
  return {opwright::math::vector_sigmoid(x[0]), opwright::math::vector_sigmoid(x[1])};
}

// Calls `body(row, start, count)`. Long rows are cut up, so that threads can share even one.
template <typename T, typename Body>
void for_each_piece(Rows rows, const Body& body) {
  constexpr int64_t kPiece = 4096;
  const int64_t pieces = at::divup(rows.size, kPiece);
  for_each_run({rows.count * pieces, std::min(rows.size, kPiece)}, [&](int64_t first, int64_t end) {
    for (int64_t index = first; index < end; ++index) {
      const int64_t row = index / pieces, start = index % pieces * kPiece;
      for_each_vector<T>(std::min(kPiece, rows.size - start),
                         [&](int64_t i, auto n) { body(row, start + i, n); });
    }
  });
}

template <typename T>
void swiglu(const at::Tensor& x, const std::optional<at::Tensor>& y, at::Tensor& out) {
  const Rows rows = rows_of(out);
  const Halves<const T> in(x.const_data_ptr<T>(), data_of<T>(y), y.has_value(), rows.size);
  T* const results = out.mutable_data_ptr<T>();
  for_each_piece<T>(rows, [=](int64_t row, int64_t i, auto n) {
    const Vector<T> gate = load(in.gate + row * in.stride + i, n);
    const Vector<T> value = load(in.value + row * in.stride + i, n);
    store(results + row * rows.size + i, gate * sigmoid(gate) * value, n);
  });
}

template <typename T>
void swiglu_grad(const at::Tensor& x, const std::optional<at::Tensor>& y,
                 const at::Tensor& out_grad, at::Tensor& x_grad,
                 std::optional<at::Tensor>& y_grad) {
  using V = Vector<T>;
  constexpr int64_t kAhead = 512 / sizeof(T);  // with five streams, this gains a tenth or more
  const Rows rows = rows_of(out_grad);
  const Halves<const T> in(x.const_data_ptr<T>(), data_of<T>(y), y.has_value(), rows.size);
  const Halves<T> out(x_grad.mutable_data_ptr<T>(), mutable_data_of<T>(y_grad), y.has_value(),
                      rows.size);
  const T* const grads = out_grad.const_data_ptr<T>();
  for_each_piece<T>(rows, [=](int64_t row, int64_t i, auto n) {
    const int64_t at = row * in.stride + i;
    prefetch(kAhead, in.gate + at, in.value + at, grads + row * rows.size + i, out.gate + at);
    const V gate = load(in.gate + at, n), share = sigmoid(gate);
    const V grad = load(grads + row * rows.size + i, n) * share;
    store(out.gate + at, grad * load(in.value + at, n) * (V(1) + gate * (V(1) - share)), n);
    if (out.value) {
      prefetch(kAhead, out.value + at);
      store(out.value + at, grad * gate, n);
    }
  });
}

}  // namespace kernels
