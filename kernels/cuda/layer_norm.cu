#include "norms.cuh"

namespace kernels {

template <typename T>
void layer_norm(const at::Tensor& x, const std::optional<at::Tensor>& scale,
                const std::optional<at::Tensor>& bias, double epsilon, int64_t begin_norm_axis,
                at::Tensor& out, at::Tensor& mean, at::Tensor& variance) {
  normalise<T>(rows_of(x, begin_norm_axis), x.const_data_ptr<T>(), {scale, 1}, {bias, 0}, epsilon,
               out.mutable_data_ptr<T>(), mean.mutable_data_ptr<Acc<T>>(),
               variance.mutable_data_ptr<Acc<T>>());
}

template <typename T>
void layer_norm_grad(const at::Tensor& x, const std::optional<at::Tensor>& scale,
                     const std::optional<at::Tensor>& /*bias*/, const at::Tensor& mean,
                     const at::Tensor& variance, const at::Tensor& out_grad, double epsilon,
                     int64_t begin_norm_axis, std::optional<at::Tensor>& x_grad,
                     std::optional<at::Tensor>& scale_grad, std::optional<at::Tensor>& bias_grad) {
  const Rows rows = rows_of(x, begin_norm_axis);
  const Statistics<Acc<T>> statistics{mean.const_data_ptr<Acc<T>>(),
                                      variance.const_data_ptr<Acc<T>>(), Acc<T>(epsilon)};
  const T *values = x.const_data_ptr<T>(), *grads = out_grad.const_data_ptr<T>();
  normalise_input_grad<T>(rows, values, grads, {scale, 1}, statistics, mutable_data_of<T>(x_grad));
  normalise_weight_grad<T>(rows, values, grads, statistics, scale_grad);
  normalise_weight_grad<T>(rows, nullptr, grads, statistics, bias_grad);
}

}  // namespace kernels
