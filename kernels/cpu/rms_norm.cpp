#include "norms.h"

namespace kernels {

template <typename T>
void rms_norm(const at::Tensor& x, const at::Tensor& scale, double epsilon, at::Tensor& out,
              at::Tensor& inv_var) {
  using V = Vector<T>;
  const Rows rows = rows_of(x);
  const Scratch<T> weights = widened<T>(scale, rows.size, 1);
  for_each_run(rows, [&](int64_t first, int64_t end) {
    const int64_t size = rows.size;
    const Acc<T>* const weight = weights.data();
    const T* values = x.const_data_ptr<T>() + first * size;
    T* results = out.mutable_data_ptr<T>() + first * size;
    Acc<T>* const inverses = inv_var.mutable_data_ptr<Acc<T>>();
    for (int64_t row = first; row < end; ++row, values += size, results += size) {
      const Acc<T> squares = row_sum<T>(size, [&](int64_t i, auto n) {
        const V value = load(values + i, n);
        return value * value;
      });
      const V inverse(inverses[row] = 1 / std::sqrt(squares / size + Acc<T>(epsilon)));
      for_each_vector<T>(size, [&](int64_t i, auto n) {
        store(results + i, load(values + i, n) * inverse * load(weight + i, n), n);
      });
    }
  });
}

template <typename T>
void rms_norm_grad(const at::Tensor& x, const at::Tensor& scale, const at::Tensor& inv_var,
                   const at::Tensor& out_grad, std::optional<at::Tensor>& x_grad,
                   std::optional<at::Tensor>& scale_grad) {
  const Acc<T>* inverses = inv_var.const_data_ptr<Acc<T>>();
  normalise_grad<T, /*kCentred=*/false>(
      rows_of(x), x.const_data_ptr<T>(), out_grad.const_data_ptr<T>(), scale,
      [=](int64_t row) { return Statistics<Acc<T>>{0, inverses[row]}; }, mutable_data_of<T>(x_grad),
      scale_grad, std::nullopt);
}

}  // namespace kernels
