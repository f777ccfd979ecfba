#include "norms.h"

namespace kernels {

template <typename T>
void layer_norm(const at::Tensor& x, const std::optional<at::Tensor>& scale,
                const std::optional<at::Tensor>& bias, double epsilon, int64_t begin_norm_axis,
                at::Tensor& out, at::Tensor& mean, at::Tensor& variance) {
  using V = Vector<T>;
  const Rows rows = rows_of(x, begin_norm_axis);
  const Scratch<T> weights = widened<T>(scale, rows.size, 1);
  const Scratch<T> shifts = widened<T>(bias, rows.size, 0);
  for_each_run(rows, [&](int64_t first, int64_t end) {
    const int64_t size = rows.size;
    const Acc<T>*const weight = weights.data(), *const shift = shifts.data();
    const T* values = x.const_data_ptr<T>() + first * size;
    T* results = out.mutable_data_ptr<T>() + first * size;
    Acc<T>* const means = mean.mutable_data_ptr<Acc<T>>();
    Acc<T>* const variances = variance.mutable_data_ptr<Acc<T>>();
    for (int64_t row = first; row < end; ++row, values += size, results += size) {
      // Two passes, as the mean of the squares loses the variance of values far from zero. The
      // first sums distances from one element, so that it is exact for a constant row.
      const Acc<T> pivot = size > 0 ? Acc<T>(values[0]) : 0;
      const auto distance = [&](int64_t i, auto n) { return load(values + i, n) - V(pivot); };
      const Acc<T> guess = pivot + row_sum<T>(size, distance) / size;
      Total<V> deviations, squares;
      for_each_vector<T>(size, [&](int64_t i, auto n) {
        prefetch(size, values + i);  // this pass leaves the memory idle
        const V deviation = padded(load(values + i, n) - V(guess), n, 0);
        deviations += deviation;
        squares += deviation * deviation;
      });
      const Acc<T> error = sum_of_lanes(deviations.value()) / size;
      const V centre(means[row] = guess + error);
      variances[row] = std::max<Acc<T>>(sum_of_lanes(squares.value()) / size - error * error, 0);
      const V inverse(1 / std::sqrt(variances[row] + Acc<T>(epsilon)));
      for_each_vector<T>(size, [&](int64_t i, auto n) {
        const V normalised = (load(values + i, n) - centre) * inverse;
        store(results + i, normalised * load(weight + i, n) + load(shift + i, n), n);
      });
    }
  });
}

template <typename T>
void layer_norm_grad(const at::Tensor& x, const std::optional<at::Tensor>& scale,
                     const std::optional<at::Tensor>& /*bias*/, const at::Tensor& mean,
                     const at::Tensor& variance, const at::Tensor& out_grad, double epsilon,
                     int64_t begin_norm_axis, std::optional<at::Tensor>& x_grad,
                     std::optional<at::Tensor>& scale_grad, std::optional<at::Tensor>& bias_grad) {
  const Acc<T>* means = mean.const_data_ptr<Acc<T>>();
  const Acc<T>* variances = variance.const_data_ptr<Acc<T>>();
  const auto statistics = [=](int64_t row) {
    return Statistics<Acc<T>>{means[row], 1 / std::sqrt(variances[row] + Acc<T>(epsilon))};
  };
  normalise_grad<T, /*kCentred=*/true>(rows_of(x, begin_norm_axis), x.const_data_ptr<T>(),
                                       out_grad.const_data_ptr<T>(), scale, statistics,
                                       mutable_data_of<T>(x_grad), scale_grad, bias_grad);
}

}  // namespace kernels
