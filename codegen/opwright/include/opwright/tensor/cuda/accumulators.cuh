// The reductions of a tensor formula on a GPU. Each holds one thread's part of one result:
//
//   take(term)     takes one more term
//   merge(later)   takes the terms of another
//   result(count)  gives the result, or for a mean the result over `count`
#pragma once

#include <opwright/tensor/cuda/teams.cuh>

#include <limits>

namespace opwright::tensor {

// What an accumulator needs for a loop along the axis that it reduces.
template <typename Self, typename Real>
struct Reduction {
  static constexpr int kWidth = kLanes<Real>;

  template <typename Lanes, typename... Terms>
  OPWRIGHT_DEVICE void add(Lanes lanes, const Terms&... terms) {
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) {
      if (lanes.has(lane)) {
        static_cast<Self*>(this)->take(terms[lane]...);
      }
    }
  }

  // Every thread of the team must call it.
  OPWRIGHT_DEVICE auto total(int64_t count = 1) const {
    const auto result = team::merged(*static_cast<const Self*>(this)).result(count);
    return Pack<std::decay_t<decltype(result)>, kWidth>(result);
  }
};

// For sums of few terms.
template <typename Real>
struct ShortSum : Reduction<ShortSum<Real>, Real> {
  Real sum = 0;

  OPWRIGHT_DEVICE void take(Real term) { sum += term; }
  OPWRIGHT_DEVICE void merge(const ShortSum& later) { sum += later.sum; }
  OPWRIGHT_DEVICE Real result(int64_t count) const { return sum / static_cast<Real>(count); }
};

// A sum with about twice the digits of its terms, so that the mean of equal terms is exact.
template <typename Real>
struct ExactSum : Reduction<ExactSum<Real>, Real> {
  Real sum = 0, error = 0;  // the error is what the additions have rounded away

  OPWRIGHT_DEVICE void take(Real term) {
    const Real next = sum + term, taken = next - sum;
    error += (sum - (next - taken)) + (term - taken);
    sum = next;
  }

  OPWRIGHT_DEVICE void merge(const ExactSum& later) {
    error += later.error;
    take(later.sum);
  }

  OPWRIGHT_DEVICE Real result(int64_t count) const {
    const auto n = static_cast<Real>(count);
    const Real quotient = sum / n, rest = (std::fma(-quotient, n, sum) + error) / n;
    return rest == rest ? quotient + rest : quotient;  // the error of an infinite sum is NaN
  }
};

template <typename Real>
using Centre = ExactSum<Real>;

// The terms of one pack are added as they are. Its error does not grow with its length.
template <typename Real>
struct Sum : ExactSum<Real> {
  template <typename Lanes>
  OPWRIGHT_DEVICE void add(Lanes lanes, const Floats<Real>& terms) {
    Floats<Real> sums = padded(terms, lanes, 0);
    OPWRIGHT_UNROLL
    for (int lane = kLanes<Real> - 1; lane > 0; --lane) {
      sums.lanes[lane & (lane - 1)] += sums[lane];
    }
    this->take(sums[0]);
  }
};

// A sum of integers.
template <typename Real>
struct Count : Reduction<Count<Real>, Real> {
  uint64_t sum = 0;

  OPWRIGHT_DEVICE void take(int64_t term) { sum += term; }
  OPWRIGHT_DEVICE void merge(const Count& later) { sum += later.sum; }
  OPWRIGHT_DEVICE int64_t result(int64_t) const { return sum; }
};

template <typename Real, typename V, typename T = typename V::value_type>
struct Product : Reduction<Product<Real, V, T>, Real> {
  // Integers wrap around.
  std::conditional_t<std::is_integral_v<T>, uint64_t, T> product = 1;

  OPWRIGHT_DEVICE void take(T term) { product *= term; }
  OPWRIGHT_DEVICE void merge(const Product& later) { product *= later.product; }
  OPWRIGHT_DEVICE T result(int64_t) const { return product; }
};

// What every value beats, or equals.
template <typename T, bool kIsMax, typename Limits = std::numeric_limits<T>>
inline constexpr T kWorst = Limits::has_infinity ? (kIsMax ? -1 : 1) * Limits::infinity()
                            : kIsMax             ? Limits::lowest()
                                                 : Limits::max();

// A NaN beats every number.
template <bool kIsMax, typename T>
OPWRIGHT_DEVICE bool beats(T a, T b) {
  return (kIsMax ? a > b : a < b) | ((a != a) & (b == b));
}

template <typename Real, typename T, bool kIsMax>
struct Extreme : Reduction<Extreme<Real, T, kIsMax>, Real> {
  T best = kWorst<T, kIsMax>;

  OPWRIGHT_DEVICE void take(T term) { best = beats<kIsMax>(term, best) ? term : best; }
  OPWRIGHT_DEVICE void merge(const Extreme& later) { take(later.best); }
  OPWRIGHT_DEVICE T result(int64_t) const { return best; }
};

// The first position of the extreme, or of a NaN.
template <typename Real, typename T, bool kIsMax>
struct PositionOf : Reduction<PositionOf<Real, T, kIsMax>, Real> {
  T best = kWorst<T, kIsMax>;
  int64_t position = 0;

  OPWRIGHT_DEVICE void take(T term, int64_t at) {
    if (beats<kIsMax>(term, best) || (at < position && !beats<kIsMax>(best, term))) {
      best = term;
      position = at;
    }
  }

  OPWRIGHT_DEVICE void merge(const PositionOf& later) { take(later.best, later.position); }
  OPWRIGHT_DEVICE int64_t result(int64_t) const { return position; }
};

template <typename Real, typename V>
using Max = Extreme<Real, typename V::value_type, true>;
template <typename Real, typename V>
using Peak = Max<Real, V>;
template <typename Real, typename V>
using Min = Extreme<Real, typename V::value_type, false>;
template <typename Real, typename V>
using ArgMax = PositionOf<Real, typename V::value_type, true>;
template <typename Real, typename V>
using ArgMin = PositionOf<Real, typename V::value_type, false>;

// Adds a value that is the same in all lanes and threads, once.
template <typename Accumulator, typename... Terms>
OPWRIGHT_DEVICE void add_one(Accumulator& accumulator, const Terms&... terms) {
  accumulator.add(Some{team::leads()}, terms...);
}

}  // namespace opwright::tensor
