// Along the last axis a block takes a row. Along another a thread takes a line, so that the
// threads of a warp still read adjacent elements.
#include "chunks.cuh"

namespace kernels {

// It may drop a NaN, which then reaches every result through the sum.
struct Larger {
  template <typename Real>
  __device__ Real operator()(Real a, Real b) const {
    return a > b ? a : b;
  }
};

__device__ inline int64_t start_of(Lines lines, int64_t line) {
  return line / lines.inner * lines.size * lines.inner + line % lines.inner;
}

template <typename T>
void softmax_of_rows(int64_t count, int64_t size, const T* x, T* out) {
  using Real = Acc<T>;
  for_each_block(count, [=] __device__(Block block, int64_t row) {
    const T* values = x + row * size;
    Real top = -INFINITY;
    for_each_span<T>(block, size, [&](Span<T> span) {
      const auto value = span.load(values);
      span.for_each_lane([&](int i) { top = Larger()(top, value[i]); });
    });
    top = block.reduce(top, Larger());
    const auto power = [&](Real value) { return std::exp(value - top); };
    const Real inverse = 1 / row_sum(block, values, size, power);
    for_each_span<T>(block, size, [&](Span<T> span) {
      const auto value = span.load(values);
      span.store(out + row * size, [&](int i) { return power(value[i]) * inverse; });
    });
  });
}

template <typename T>
void softmax_of_lines(Lines lines, const T* x, T* out) {
  using Real = Acc<T>;
  for_each_thread(lines.outer * lines.inner, [=] __device__(int64_t line) {
    const int64_t start = start_of(lines, line), end = start + lines.size * lines.inner;
    Real top = -INFINITY;
    Total<Real> total;
    for (int64_t i = start; i < end; i += lines.inner) {
      top = Larger()(top, Real(x[i]));
    }
    for (int64_t i = start; i < end; i += lines.inner) {
      total += std::exp(Real(x[i]) - top);
    }
    for (int64_t i = start; i < end; i += lines.inner) {
      out[i] = static_cast<T>(std::exp(Real(x[i]) - top) / total.value());
    }
  });
}

template <typename T>
void softmax(const at::Tensor& x, int64_t axis, at::Tensor& out) {
  const Lines lines = lines_of(x, axis);
  if (lines.inner == 1) {
    softmax_of_rows(lines.outer, lines.size, x.const_data_ptr<T>(), out.mutable_data_ptr<T>());
  } else {
    softmax_of_lines(lines, x.const_data_ptr<T>(), out.mutable_data_ptr<T>());
  }
}

template <typename T>
void softmax_grad_of_rows(int64_t count, int64_t size, const T* shares, const T* grads, T* x_grad) {
  for_each_block(count, [=] __device__(Block block, int64_t row) {
    Total<Acc<T>> total;
    for_each_span<T>(block, size, [&](Span<T> span) {
      const auto share = span.load(shares + row * size), grad = span.load(grads + row * size);
      span.for_each_lane([&](int i) { total += share[i] * grad[i]; });
    });
    const Acc<T> mean = block.reduce(total.value(), Add());
    for_each_span<T>(block, size, [&](Span<T> span) {
      const auto share = span.load(shares + row * size), grad = span.load(grads + row * size);
      span.store(x_grad + row * size, [&](int i) { return share[i] * (grad[i] - mean); });
    });
  });
}

template <typename T>
void softmax_grad_of_lines(Lines lines, const T* shares, const T* grads, T* x_grad) {
  using Real = Acc<T>;
  for_each_thread(lines.outer * lines.inner, [=] __device__(int64_t line) {
    const int64_t start = start_of(lines, line), end = start + lines.size * lines.inner;
    Total<Real> mean;
    for (int64_t i = start; i < end; i += lines.inner) {
      mean += Real(shares[i]) * Real(grads[i]);
    }
    for (int64_t i = start; i < end; i += lines.inner) {
      x_grad[i] = static_cast<T>(Real(shares[i]) * (Real(grads[i]) - mean.value()));
    }
  });
}

template <typename T>
void softmax_grad(const at::Tensor& out, const at::Tensor& out_grad, int64_t axis,
                  at::Tensor& x_grad) {
  const Lines lines = lines_of(out, axis);
  const T *shares = out.const_data_ptr<T>(), *grads = out_grad.const_data_ptr<T>();
  if (lines.inner == 1) {
    softmax_grad_of_rows(lines.outer, lines.size, shares, grads, x_grad.mutable_data_ptr<T>());
  } else {
    softmax_grad_of_lines(lines, shares, grads, x_grad.mutable_data_ptr<T>());
  }
}

}  // namespace kernels
