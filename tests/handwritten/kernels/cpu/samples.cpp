#include <ATen/core/Tensor.h>
#include <offset.h>

#include <optional>
#include <vector>

namespace kernels {

// Writes something of each argument, so that a test can see that all arrived.
template <typename T>
void describe(const std::vector<at::Tensor>& many, const std::optional<at::Tensor>& maybe,
              const at::Scalar& number, const std::vector<int64_t>& sizes, at::ScalarType dtype,
              const std::string& text, const std::vector<double>& reals,
              const std::vector<bool>& flags, const std::vector<std::string>& words,
              const std::vector<int64_t>& shape, int64_t constant, const std::string& quoted,
              at::Tensor& facts, std::vector<at::Tensor>& copies, std::optional<at::Tensor>& echo) {
  const std::vector<double> found = {double(sizeof(T)),     number.toDouble(),
                                     double(sizes.back()),  double(c10::elementSize(dtype)),
                                     double(text.size()),   reals.at(1),
                                     double(flags.at(0)),   double(words.at(1).size()),
                                     double(shape.at(0)),   double(constant),
                                     double(quoted.size()), offset()};
  std::copy(found.begin(), found.end(), facts.mutable_data_ptr<double>());
  for (size_t i = 0; i < many.size(); ++i) {
    std::copy_n(many[i].const_data_ptr<T>(), many[i].numel(), copies[i].mutable_data_ptr<T>());
  }
  if (echo) {
    echo->copy_(*maybe);
  }
}

template <typename T>
void count_up(int64_t size, std::optional<at::ScalarType>, at::Device, at::Tensor& out) {
  for (int64_t i = 0; i < size; ++i) {
    out.mutable_data_ptr<T>()[i] = static_cast<T>(i);
  }
}

template <typename T>
void running_sum(const at::Tensor& x, bool reverse, at::Tensor& out) {
  const int64_t size = x.size(-1);
  for (int64_t start = 0; start < x.numel(); start += size) {
    T total = 0;
    for (int64_t step = 0; step < size; ++step) {
      const int64_t i = start + (reverse ? size - 1 - step : step);
      out.mutable_data_ptr<T>()[i] = total += x.const_data_ptr<T>()[i];
    }
  }
}

}  // namespace kernels
