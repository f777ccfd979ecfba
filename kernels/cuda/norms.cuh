// Layer norm, and RMS norm, which is layer norm about a mean of zero.
#pragma once

#include "chunks.cuh"

namespace kernels {

// A scale or a bias, which may be absent, or stored in T or in Acc<T>.
template <typename T>
struct Weights {
  const T* narrow = nullptr;
  const Acc<T>* wide = nullptr;
  Acc<T> absent;

  Weights(const std::optional<at::Tensor>& tensor, Acc<T> absent) : absent(absent) {
    if (tensor && tensor->scalar_type() == c10::CppTypeToScalarType<Acc<T>>::value) {
      wide = tensor->const_data_ptr<Acc<T>>();
    } else {
      narrow = data_of<T>(tensor);
    }
  }

  __device__ Chunk<Acc<T>, kLanes<T>> load(Span<T> span) const {
    if (wide) {
      return span.load(wide);
    }
    const Chunk<T> stored = narrow ? span.load(narrow) : Chunk<T>{};
    Chunk<Acc<T>, kLanes<T>> chunk{};
    span.for_each_lane([&](int lane) { chunk.items[lane] = narrow ? stored[lane] : absent; });
    return chunk;
  }
};

// What the forward pass keeps of each row: a mean and a variance, or only an inverse deviation.
template <typename Real>
struct Statistics {
  const Real* means;
  const Real* spreads;
  Real epsilon;

  __device__ Real mean(int64_t row) const { return means ? means[row] : 0; }
  __device__ Real inverse_deviation(int64_t row) const {
    return means ? 1 / std::sqrt(spreads[row] + epsilon) : spreads[row];
  }
};

// With no `means`, it is RMS norm. Several passes keep the variance of values far from zero.
template <typename T>
void normalise(Rows rows, const T* x, Weights<T> scale, Weights<T> bias, Acc<T> epsilon, T* out,
               Acc<T>* means, Acc<T>* spreads) {
  using Real = Acc<T>;
  const int64_t size = rows.size;
  for_each_block(rows.count, [=] __device__(Block block, int64_t row) {
    const T* values = x + row * size;
    const auto mean_from = [&](Real start) {
      const auto distance = [&](Real value) { return value - start; };
      return start + row_sum(block, values, size, distance) / size;
    };
    // The first estimate is exact for a constant row, and the second mends its rounding.
    const Real mean = means ? mean_from(mean_from(size > 0 ? Real(values[0]) : 0)) : 0;
    const auto square = [&](Real value) { return (value - mean) * (value - mean); };
    const Real variance = row_sum(block, values, size, square) / size;
    const Real inverse = 1 / std::sqrt(variance + epsilon);
    if (block.thread() == 0) {
      spreads[row] = means ? variance : inverse;
      if (means) {
        means[row] = mean;
      }
    }
    for_each_span<T>(block, size, [&](Span<T> span) {
      const auto value = span.load(values);
      const auto weight = scale.load(span), shift = bias.load(span);
      span.store(out + row * size,
                 [&](int i) { return (value[i] - mean) * inverse * weight[i] + shift[i]; });
    });
  });
}

template <typename T>
void normalise_input_grad(Rows rows, const T* x, const T* out_grad, Weights<T> scale,
                          Statistics<Acc<T>> statistics, T* x_grad) {
  using Real = Acc<T>;
  const int64_t size = rows.size;
  for_each_block(x_grad ? rows.count : 0, [=] __device__(Block block, int64_t row) {
    const Real mean = statistics.mean(row), inverse = statistics.inverse_deviation(row);
    Total<Real> along, total;
    for_each_span<T>(block, size, [&](Span<T> span) {
      const auto value = span.load(x + row * size), grad = span.load(out_grad + row * size);
      const auto weight = scale.load(span);
      span.for_each_lane([&](int i) {
        along += grad[i] * weight[i] * (value[i] - mean) * inverse;
        total += grad[i] * weight[i];
      });
    });
    const Real slope = block.reduce(along.value(), Add()) / size;
    const Real shift = statistics.means ? block.reduce(total.value(), Add()) / size : 0;
    for_each_span<T>(block, size, [&](Span<T> span) {
      const auto value = span.load(x + row * size), grad = span.load(out_grad + row * size);
      const auto weight = scale.load(span);
      span.store(x_grad + row * size, [&](int i) {
        return (grad[i] * weight[i] - shift - (value[i] - mean) * inverse * slope) * inverse;
      });
    });
  });
}

// The gradient of a scale, or with no `x` of a bias. It uses no atomics, so every run agrees.
template <typename T>
void normalise_weight_grad(Rows rows, const T* x, const T* out_grad, Statistics<Acc<T>> statistics,
                           const std::optional<at::Tensor>& weight_grad) {
  if (!weight_grad) {
    return;
  }
  const int64_t count = rows.count, size = rows.size;
  const int64_t parts = std::min<int64_t>((count + 15) / 16, 128);
  const auto wide = weight_grad->options().dtype(c10::CppTypeToScalarType<Acc<T>>::value);
  const at::Tensor partial = weight_grad->new_empty({parts, size}, wide);
  Acc<T>* const sums = partial.mutable_data_ptr<Acc<T>>();
  for_each_thread(parts * size, [=] __device__(int64_t index) {
    Total<Acc<T>> total;
    for (int64_t row = index / size, i = index; row < count; row += parts, i += parts * size) {
      const Acc<T> factor =
          x ? (Acc<T>(x[i]) - statistics.mean(row)) * statistics.inverse_deviation(row) : 1;
      total += Acc<T>(out_grad[i]) * factor;
    }
    sums[index] = total.value();
  });
  weight_grad->view({size}).copy_(partial.sum(0));
}

}  // namespace kernels
