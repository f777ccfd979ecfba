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

// Sums over rows. Each thread adds to rows of its own, so that no lock is needed. It has one for
// each level of a Total.
template <typename T>
class ColumnSums {
 public:
  ColumnSums(const std::optional<at::Tensor>& target, Rows rows)
      : target_(target),
        size_(rows.size),
        levels_(1 + (rows.count > kTermsALevel) + (rows.count > kTermsALevel * kTermsALevel)),
        parts_(target ? at::get_num_threads() * levels_ * size_ : 0) {}

  // Null if nobody wants the sums.
  Acc<T>* of_this_thread() {
    const int64_t thread = at::in_parallel_region() ? at::get_thread_num() : 0;
    return parts_.empty() ? nullptr : &parts_.at(thread * levels_ * size_);
  }

  // Call it whenever a thread has added another row to its `sums`, which now hold `count`.
  void carry(Acc<T>* sums, int64_t count) const {
    for (int level = 1; sums && level < levels_ && count % kTermsALevel == 0; ++level) {
      for_each_vector<T>(size_, [&](int64_t i, auto n) {
        store(sums + size_ + i, load(sums + size_ + i, n) + load(sums + i, n), n);
      });
      sums = std::fill_n(sums, size_, Acc<T>(0));
      count /= kTermsALevel;
    }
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
  int levels_;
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
  ColumnSums<T> scale_sums(scale_grad, rows), bias_sums(bias_grad, rows);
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
      Total<V> along, total;
      for_each_vector<T>(size, [&](int64_t i, auto n) {
        const V grad = load(grads + i, n), product = grad * normalised(i, n);
        along += padded(product * load(weight + i, n), n, 0);
        if constexpr (kCentred) {
          total += padded(grad * load(weight + i, n), n, 0);
        }
        if (scale_sum) {
          store(scale_sum + i, load(scale_sum + i, n) + product, n);
        }
        if (kCentred && bias_sum) {
          store(bias_sum + i, load(bias_sum + i, n) + grad, n);
        }
      });
      scale_sums.carry(scale_sum, row - first + 1);
      bias_sums.carry(bias_sum, row - first + 1);
      const V slope(sum_of_lanes(along.value()) / size), shift(sum_of_lanes(total.value()) / size);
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
