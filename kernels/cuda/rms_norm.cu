#include "norms.cuh"

namespace kernels {

template <typename T>
void rms_norm(const at::Tensor& x, const at::Tensor& scale, double epsilon, at::Tensor& out,
              at::Tensor& inv_var) {
  normalise<T>(rows_of(x), x.const_data_ptr<T>(), {scale, 1}, {std::nullopt, -0.0f}, epsilon,
               out.mutable_data_ptr<T>(), nullptr, inv_var.mutable_data_ptr<Acc<T>>());
}

template <typename T>
void rms_norm_grad(const at::Tensor& x, const at::Tensor& scale, const at::Tensor& inv_var,
                   const at::Tensor& out_grad, std::optional<at::Tensor>& x_grad,
                   std::optional<at::Tensor>& scale_grad) {
  const Statistics<Acc<T>> statistics{nullptr, inv_var.const_data_ptr<Acc<T>>(), 0};
  const T *values = x.const_data_ptr<T>(), *grads = out_grad.const_data_ptr<T>();
  normalise_input_grad<T>(rows_of(x), values, grads, {scale, 1}, statistics,
                          mutable_data_of<T>(x_grad));
  normalise_weight_grad<T>(rows_of(x), values, grads, statistics, scale_grad);
}

}  // namespace kernels
