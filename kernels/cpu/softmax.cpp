#include <limits>

#include "vectors.h"

namespace kernels {

// A line along the last axis. Its vectors hold neighbours, so a reduction ends across the lanes.
template <typename T>
struct Row {
  int64_t size;

  // Calls `body(offset, count, scratch offset)`.
  template <typename Body>
  C10_ALWAYS_INLINE void for_each(const Body& body) const {
    for_each_vector<T>(size, [&](int64_t i, auto n) { body(i, n, i); });
  }

  template <typename Combine>
  Vector<T> across(const Vector<T>& lanes, const Combine& combine) const {
    return Vector<T>(at::vec::vec_reduce_all<Acc<T>>(combine, combine(lanes[0], lanes[1])));
  }
};

// Adjacent lines along another axis, one in each lane.
template <typename T, typename Count>
struct Columns {
  int64_t size;
  int64_t stride;
  Count count;

  template <typename Body>
  C10_ALWAYS_INLINE void for_each(const Body& body) const {
    for (int64_t i = 0; i < size; ++i) {
      body(i * stride, count, i * Vector<T>::size());
    }
  }

  template <typename Combine>
  Vector<T> across(const Vector<T>& lanes, const Combine&) const {
    return lanes;
  }
};

// Calls `body(line, offset, scratch)` for each Row or Columns.
template <typename T, typename Body>
void for_each_line(Lines lines, bool needs_scratch, const Body& body) {
  constexpr int64_t kWidth = Vector<T>::size();
  const int64_t groups = at::divup(lines.inner, kWidth);
  const int64_t elements = lines.inner == 1 ? lines.size : lines.size * kWidth;
  for_each_run({lines.outer * groups, elements}, [&](int64_t first, int64_t end) {
    Scratch<T> scratch(needs_scratch ? elements : 0);
    for (int64_t index = first; index < end; ++index) {
      const int64_t column = index % groups * kWidth;
      const int64_t offset = index / groups * lines.size * lines.inner + column;
      if (lines.inner == 1) {
        body(Row<T>{lines.size}, offset, scratch.data());
      } else if (column + kWidth <= lines.inner) {
        using Whole = std::integral_constant<int64_t, kWidth>;
        body(Columns<T, Whole>{lines.size, lines.inner, {}}, offset, scratch.data());
      } else {
        body(Columns<T, int64_t>{lines.size, lines.inner, lines.inner - column}, offset,
             scratch.data());
      }
    }
  });
}

template <typename T>
void softmax(const at::Tensor& x, int64_t axis, at::Tensor& out) {
  using V = Vector<T>;
  constexpr Acc<T> kLowest = -std::numeric_limits<Acc<T>>::infinity();
  // This maximum may drop a NaN, which then reaches every result through the sum.
  const auto larger = [](const auto& a, const auto& b) { return at::vec::clamp_min(a, b); };
  const T* const source = x.const_data_ptr<T>();
  T* const target = out.mutable_data_ptr<T>();
  for_each_line<T>(lines_of(x, axis), true, [&](auto line, int64_t offset, Acc<T>* powers) {
    const T* const values = source + offset;
    T* const results = target + offset;
    V top(kLowest);
    Total<V> total;
    line.for_each([&](int64_t i, auto n, int64_t) {
      top = larger(top, padded(load(values + i, n), n, kLowest));
    });
    top = line.across(top, larger);
    line.for_each([&](int64_t i, auto n, int64_t kept) {
      const V power = exp_of(load(values + i, n) - top);
      store(powers + kept, power, n);
      total += padded(power, n, 0);
    });
    const V inverse = V(1) / line.across(total.value(), std::plus<>());
    line.for_each([&](int64_t i, auto n, int64_t kept) {
      store(results + i, load(powers + kept, n) * inverse, n);
    });
  });
}

template <typename T>
void softmax_grad(const at::Tensor& out, const at::Tensor& out_grad, int64_t axis,
                  at::Tensor& x_grad) {
  const T *const all_shares = out.const_data_ptr<T>(), *const all_grads =
                                                           out_grad.const_data_ptr<T>();
  T* const target = x_grad.mutable_data_ptr<T>();
  for_each_line<T>(lines_of(out, axis), false, [&](auto line, int64_t offset, Acc<T>*) {
    const T *const shares = all_shares + offset, *const grads = all_grads + offset;
    T* const results = target + offset;
    Total<Vector<T>> total;
    line.for_each([&](int64_t i, auto n, int64_t) {
      total += padded(load(shares + i, n) * load(grads + i, n), n, 0);
    });
    const Vector<T> mean = line.across(total.value(), std::plus<>());
    line.for_each([&](int64_t i, auto n, int64_t) {
      store(results + i, load(shares + i, n) * (load(grads + i, n) - mean), n);
    });
  });
}

}  // namespace kernels
