// Reductions along an outer axis, which add each row to an array as the loops walk through memory.
#pragma once

#include <opwright/tensor/accumulators.h>

#include <optional>

namespace opwright::tensor {

// An accumulator for each of `rows` by `width` results. A vector's lanes are neighbours in a row.
template <typename Accumulator>
class Columns {
 public:
  using Value = typename Accumulator::Value;
  using Real = typename RealOf<Value>::type;
  static constexpr uint64_t kWidth = kLanes<Real>;

  struct Row {
    Accumulator* vectors;

    // `column` starts a vector. Counting in bytes saves a turn the shifts of a division.
    template <typename Lanes, typename... Terms>
    C10_ALWAYS_INLINE void add(int64_t column, Lanes lanes, const Terms&... terms) const {
      static_assert(sizeof(Accumulator) % kWidth == 0);
      char* const place = reinterpret_cast<char*>(vectors) + column * (sizeof(*vectors) / kWidth);
      reinterpret_cast<Accumulator*>(place)->add(lanes, terms...);
    }
  };

  explicit Columns(Extent extent)
      : extent_(extent), per_row_((extent.width + kWidth - 1) / kWidth), memory_(size()) {
    clear();
  }

  Extent extent() const { return extent_; }
  int64_t size() const { return extent_.rows * per_row_; }
  Accumulator& operator[](int64_t vector) const { return memory_.data()[vector]; }
  C10_ALWAYS_INLINE Row row(int64_t row) const {
    return {memory_.data() + row * per_row_ - extent_.first / kWidth};
  }

  void clear() {
    for (int64_t vector = 0, end = size(); vector < end; ++vector) {
      new (&(*this)[vector]) Accumulator();
    }
  }

  template <typename... Terms>
  C10_ALWAYS_INLINE void add_one(int64_t row_number, int64_t column, const Terms&... terms) {
    const int64_t lane = column % kWidth;
    row(row_number).add(column - lane, Only{lane}, terms...);
  }

  // It is told how many terms the last loop has added.
  void count(int64_t) {}

  void merge(const Columns& later) {
    for (int64_t vector = 0, end = size(); vector < end; ++vector) {
      (*this)[vector].merge(later[vector]);
    }
  }

  // Writes the results, with no gap between the rows. A mean is given its `divisor`.
  template <typename T, typename... Divisor>
  void finish(T* results, Divisor... divisor) const {
    const int64_t whole = extent_.width / kWidth, rest = extent_.width % kWidth;
    for (int64_t number = 0; number < extent_.rows; ++number, results += extent_.width) {
      const Accumulator* const vectors = &(*this)[number * per_row_];
      for (int64_t vector = 0; vector < whole; ++vector) {
        Elements<Real, T>::store(results + vector * kWidth, vectors[vector].each(divisor...));
      }
      if (rest > 0) {
        Elements<Real, T>::store_some(results + whole * kWidth, rest,
                                      vectors[whole].each(divisor...));
      }
    }
  }

 private:
  Extent extent_;
  int64_t per_row_;
  Buffer<Accumulator> memory_;
};

template <typename Real>
struct ShortSum {
  using Value = Floats<Real>;

  Value sum = Value(0);

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(Lanes lanes, Value value) {
    sum = sum + padded(value, lanes, 0);
  }

  C10_ALWAYS_INLINE Value each() const { return sum; }
  C10_ALWAYS_INLINE Value each(int64_t count) const {
    return sum / Value(static_cast<Real>(count));
  }
};

// The recent terms have an array of their own, which is small enough to stay in the cache. Most
// sums over a short axis never need the other.
template <typename Real>
class Columns<Sum<Real>> {
 public:
  explicit Columns(Extent extent)
      : recent_(extent),
        most_terms_(extent.rows ? kShort * extent.rows * extent.width - 1 : INT64_MAX) {}

  Extent extent() const { return recent_.extent(); }
  C10_ALWAYS_INLINE auto row(int64_t row) const { return recent_.row(row); }

  C10_ALWAYS_INLINE void add_one(int64_t row, int64_t column, Floats<Real> value) {
    recent_.add_one(row, column, value);
    count(1);
  }

  C10_ALWAYS_INLINE void count(int64_t terms) {
    if (C10_UNLIKELY((terms_ += terms) > most_terms_)) {
      carry();
    }
  }

  void merge(const Columns& later) {
    take(later.recent_);
    if (later.earlier_) {
      earlier_->merge(*later.earlier_);
    }
  }

  template <typename... Divisor>
  void finish(Real* results, Divisor... divisor) {
    if (earlier_) {
      take(recent_);
    }
    earlier_ ? earlier_->finish(results, divisor...) : recent_.finish(results, divisor...);
  }

 private:
  static constexpr int64_t kShort = 32;

  __attribute__((noinline)) void take(const Columns<ShortSum<Real>>& sums) {
    if (!earlier_) {
      earlier_.emplace(extent());
    }
    ExactSum<Real>* const totals = &(*earlier_)[0];
    const ShortSum<Real>* const terms = &sums[0];
    for (int64_t vector = 0, end = sums.size(); vector < end; ++vector) {
      totals[vector].add(Whole{}, terms[vector].sum);
    }
  }

  __attribute__((noinline)) void carry() {
    take(recent_);
    recent_.clear();
    terms_ = 0;
  }

  Columns<ShortSum<Real>> recent_;
  std::optional<Columns<ExactSum<Real>>> earlier_;
  int64_t terms_ = 0;
  int64_t most_terms_;
};

}  // namespace opwright::tensor
