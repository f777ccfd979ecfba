// The sum of the squared distances of some terms from their mean, in one read of the terms.
#pragma once

#include <opwright/tensor/accumulators.h>

namespace opwright::tensor {

// The sums of `x - pivot` and of its square, for so many terms.
struct Moments {
  double count = 0, pivot = 0, distances = 0, squares = 0;

  Moments around(double other) const {
    const double shift = other - pivot;
    return {count, other, distances - count * shift,
            squares + shift * (count * shift - 2 * distances)};
  }

  // The pivot of the result is the `Real` that is nearest to the mean of all terms.
  template <typename Real>
  __attribute__((noinline)) static Moments joined(Moments first, Moments later) {
    const double count = first.count + later.count;
    if (later.count == 0) {
      return first;
    }
    first.pivot = first.count > 0 ? first.pivot : later.pivot;
    const double excess = first.distances + later.around(first.pivot).distances;
    const double mean = static_cast<Real>(first.pivot + excess / count);
    const Moments a = first.around(mean), b = later.around(mean);
    return {count, mean, a.distances + b.distances, a.squares + b.squares};
  }
};

// Squares around a pivot lose digits once that pivot is further from the mean than the terms are.
// So the pivot is the mean of the first quarter or more of the terms, which is never that far by
// more than a factor of 2.
template <typename Real>
struct Deviations : InRegisters {
  using InRegisters::InRegisters;
  using Value = Floats<Real>;

  Sum<Real> distances, squares;
  Value pivot = Value(0);
  int64_t recent = 0, most_recent = 0;
  Moments earlier;

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(Lanes lanes, Value value) {
    if (C10_UNLIKELY(recent >= most_recent)) {
      settle();
      pivot = earlier.count > 0 ? Value(static_cast<Real>(earlier.pivot)) : mean_of(lanes, value);
    }
    const Value distance = value - pivot;
    recent += count_of<Real>(lanes);
    distances.add(lanes, distance);
    squares.add(lanes, distance * distance);
  }

  C10_ALWAYS_INLINE void carry() {
    distances.carry();
    squares.carry();
  }

  void merge(Deviations later) {
    settle();
    later.settle();
    earlier = Moments::joined<Real>(earlier, later.earlier);
    most_recent = 0;
  }

  C10_ALWAYS_INLINE Value total(int64_t count = 1) {
    settle();
    const double excess = earlier.distances / std::max(earlier.count, 1.0);
    const double sum = earlier.squares - excess * earlier.distances;
    return Value(static_cast<Real>((sum < 0 ? 0 : sum) / static_cast<double>(count)));
  }

 private:
  template <typename Lanes>
  C10_ALWAYS_INLINE static Value mean_of(Lanes lanes, Value value) {
    ExactSum<Real> sum;
    sum.add(lanes, value);
    return sum.total(count_of<Real>(lanes));
  }

  // As means, since the sums may not fit a `Real`.
  C10_ALWAYS_INLINE void settle() {
    const auto n = static_cast<double>(recent);
    const Moments own{n, first_of(pivot), n * first_of(distances.total(recent)),
                      n * first_of(squares.total(recent))};
    earlier = Moments::joined<Real>(earlier, own);
    distances = squares = Sum<Real>();
    recent = 0;
    most_recent = std::max<int64_t>(3 * earlier.count, 1);
  }
};

}  // namespace opwright::tensor
