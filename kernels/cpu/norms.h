// Layer norm, and RMS norm, which is layer norm about a mean of zero.
#pragma once

#include "vectors.h"

namespace kernels {

// A scale or a bias, which may be stored in T or in Acc<T>.
template <typename T>
Scratch<T> widened(const std::optional<at::Tensor>& weight, int64_t size, Acc<T> absent) {
  Scratch<T> wide(size, absent);
  if (weight && weight->scalar_type() == c10::CppTypeToScalarType<T>::value) {
    const T* source = weight->const_data_ptr<T>();
    for_each_vector<T>(size, [&](int64_t i, auto n) { store(&wide[i], load(source + i, n), n); });
  } else if (weight) {
    std::copy_n(weight->const_data_ptr<Acc<T>>(), size, wide.data());
  }
  return wide;
}

// Sums over rows. Each thread adds to a row of its own, so that no lock is needed.
template <typename T>
class ColumnSums {
 public:
  ColumnSums(const std::optional<at::Tensor>& target, int64_t size)
      : target_(target), size_(size), parts_(target ? at::get_num_threads() * size : 0) {}

  // Null if nobody wants the sums.
  Acc<T>* of_this_thread() {
    const int64_t thread = at::in_parallel_region() ? at::get_thread_num() : 0;
    return parts_.empty() ? nullptr : &parts_.at(thread * size_);
  }

  void finish() {
    if (target_ && target_->scalar_type() == c10::CppTypeToScalarType<T>::value) {
      write(target_->mutable_data_ptr<T>());
    } else if (target_) {
      write(target_->mutable_data_ptr<Acc<T>>());
    }
  }

 private:
  template <typename Stored>
  void write(Stored* target) const {
    for_each_vector<T>(size_, [&](int64_t i, auto n) {
      Vector<T> total(0);
      for (size_t start = i; start < parts_.size(); start += size_) {
        total = total + load(&parts_[start], n);
      }
      store(target + i, total, n);
    });
  }

  const std::optional<at::Tensor>& target_;
  int64_t size_;
  Scratch<T> parts_;
};

template <typename Real>
struct Statistics {
  Real mean;
  Real inverse_deviation;
};

// `statistics(row)` gives what the forward pass found. Without `kCentred` the mean is a constant.
template <typename T, bool kCentred, typename Find>
void normalise_grad(Rows rows, const T* x, const T* out_grad,
                    const std::optional<at::Tensor>& scale, const Find& statistics, T* x_grad,
                    const std::optional<at::Tensor>& scale_grad,
                    const std::optional<at::Tensor>& bias_grad) {
  using V = Vector<T>;
  const int64_t size = rows.size;
  const Scratch<T> weights = widened<T>(scale, size, 1);
  ColumnSums<T> scale_sums(scale_grad, size), bias_sums(bias_grad, size);
  for_each_run(rows, [&](int64_t first, int64_t end) {
    const Acc<T>* const weight = weights.data();
    Acc<T>* const scale_sum = scale_sums.of_this_thread();
    Acc<T>* const bias_sum = bias_sums.of_this_thread();
    for (int64_t row = first; row < end; ++row) {
      const T* const values = x + row * size;
      const T* const grads = out_grad + row * size;
      const Statistics<Acc<T>> found = statistics(row);
      const V mean(found.mean), inverse(found.inverse_deviation);
      const auto normalised = [&](int64_t i, auto n) {
        return (kCentred ? load(values + i, n) - mean : load(values + i, n)) * inverse;
      };
      V along(0), total(0);
      for_each_vector<T>(size, [&](int64_t i, auto n) {
        const V grad = load(grads + i, n), product = grad * normalised(i, n);
        along = along + padded(product * load(weight + i, n), n, 0);
        if constexpr (kCentred) {
          total = total + padded(grad * load(weight + i, n), n, 0);
        }
        if (scale_sum) {
          store(scale_sum + i, load(scale_sum + i, n) + product, n);
        }
        if (kCentred && bias_sum) {
          store(bias_sum + i, load(bias_sum + i, n) + grad, n);
        }
      });
      const V slope(sum_of_lanes(along) / size), shift(sum_of_lanes(total) / size);
      for_each_vector<T>(x_grad ? size : 0, [&](int64_t i, auto n) {
        const V scaled = load(grads + i, n) * load(weight + i, n);
        store(x_grad + row * size + i, (scaled - shift - normalised(i, n) * slope) * inverse, n);
      });
    }
  });
  scale_sums.finish();
  bias_sums.finish();
}

}  // namespace kernels
