// The reductions of a tensor formula on a GPU. Each holds one thread's part of one result:
//
//   take(term)     takes one more term
//   merge(later)   takes the terms of another
//   merged(count)  gives the `part()`s of so many threads, merged
//   result(count)  gives the result, or for a mean the result over `count`
#pragma once

#include <opwright/tensor/cuda/teams.cuh>

#include <limits>

namespace opwright::tensor {

// What an accumulator needs for a loop along the axis that it reduces.
template <typename Self, typename Real>
struct Reduction {
  using Part = Self;

  static constexpr int kWidth = kLanes<Real>;
  // Whether `merge` gives the same bits in either order.
  static constexpr bool kCommutes = true;

  template <typename Lanes, typename... Terms>
  OPWRIGHT_DEVICE void add(Lanes lanes, const Terms&... terms) {
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) {
      if (lanes.has(lane)) {
        static_cast<Self*>(this)->take(terms[lane]...);
      }
    }
  }

  OPWRIGHT_DEVICE Self part() const { return *static_cast<const Self*>(this); }

  // Each of those threads must call it.
  OPWRIGHT_DEVICE Self merged(int threads = team::size()) const {
    return team::merged(part(), threads);
  }
};

template <typename Real>
OPWRIGHT_DEVICE Real sum_of_lanes(Floats<Real> terms) {
  OPWRIGHT_UNROLL
  for (int lane = kLanes<Real> - 1; lane > 0; --lane) {
    terms.lanes[lane & (lane - 1)] += terms[lane];
  }
  return terms[0];
}

// For sums of few terms.
template <typename Real>
struct ShortSum : Reduction<ShortSum<Real>, Real> {
  Real sum = 0;

  OPWRIGHT_DEVICE void take(Real term) { sum += term; }
  OPWRIGHT_DEVICE void merge(const ShortSum& later) { sum += later.sum; }
  OPWRIGHT_DEVICE Real result(int64_t count) const { return sum / static_cast<Real>(count); }
};

// The rounding error of an infinite sum is no number, and must not spoil it.
template <typename Real>
OPWRIGHT_DEVICE Real finite_or_zero(Real error) {
  return std::abs(error) < Real(math::kInfinity) ? error : 0;
}

// A sum with about twice the digits of its terms, so that the mean of equal terms is exact.
template <typename Real>
struct ExactSum : Reduction<ExactSum<Real>, Real> {
  Real sum = 0, error = 0;  // the error is what the additions have rounded away

  OPWRIGHT_DEVICE void take(Real term) {
    const Real next = sum + term, taken = next - sum;
    const Real lost = finite_or_zero(error + ((sum - (next - taken)) + (term - taken)));
    sum = next + lost;  // or the error would grow, until its own additions round
    error = lost - (sum - next);
  }

  // A tree of additions is exact for a whole pack of equal terms.
  OPWRIGHT_DEVICE void add(Whole, const Floats<Real>& terms) { take(sum_of_lanes<Real>(terms)); }
  OPWRIGHT_DEVICE void add(Some lanes, const Floats<Real>& terms) {
    ExactSum::Reduction::add(lanes, terms);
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

// Its error does not grow with its length, though packs and threads are added in plain trees.
template <typename Real>
struct Sum : ExactSum<Real> {
  using Part = ShortSum<Real>;

  // Kahan's summation.
  OPWRIGHT_DEVICE void take(Real term) {
    const Real whole = term + finite_or_zero(this->error), next = this->sum + whole;
    this->error = whole - (next - this->sum);
    this->sum = next;
  }

  template <typename Lanes>
  OPWRIGHT_DEVICE void add(Lanes lanes, const Floats<Real>& terms) {
    take(sum_of_lanes<Real>(padded(terms, lanes, 0)));
  }

  OPWRIGHT_DEVICE ShortSum<Real> part() const {
    return {{}, this->sum + finite_or_zero(this->error)};
  }

  OPWRIGHT_DEVICE ShortSum<Real> merged(int threads = team::size()) const {
    return part().merged(threads);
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
  static constexpr bool kCommutes = false;  // zeros of both signs tie

  T best = kWorst<T, kIsMax>;

  OPWRIGHT_DEVICE void take(T term) { best = math::extreme<kIsMax>(term, best); }
  OPWRIGHT_DEVICE void merge(const Extreme& later) { take(later.best); }
  OPWRIGHT_DEVICE T result(int64_t) const { return best; }
};

// The first position of the extreme, or of a NaN.
template <typename Real, typename T, bool kIsMax>
struct PositionOf : Reduction<PositionOf<Real, T, kIsMax>, Real> {
  static constexpr bool kCommutes = false;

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

// A maximum that is only the shift in front of an `exp`. It overlooks a NaN.
template <typename Real, typename V>
struct Peak : Reduction<Peak<Real, V>, Real> {
  Real best = kWorst<Real, true>;

  // The largest of a pack is found first, since `Powers` needs the same.
  template <typename Lanes>
  OPWRIGHT_DEVICE void add(Lanes lanes, const Floats<Real>& given) {
    Floats<Real> terms = padded(given, lanes, kWorst<Real, true>);
    OPWRIGHT_UNROLL
    for (int lane = 1; lane < kLanes<Real>; ++lane) {
      terms.lanes[0] = fmax(terms[0], terms[lane]);
    }
    take(terms[0]);
  }

  OPWRIGHT_DEVICE void take(Real term) { best = fmax(best, term); }
  OPWRIGHT_DEVICE void merge(const Peak& later) { take(later.best); }
  OPWRIGHT_DEVICE Real result(int64_t) const { return best; }
};

// The sum of `exp(term - shift)`, where the shift is the largest term unless that is infinite. It
// needs no pass for the shift, since it scales its sum whenever that rises.
template <typename Real>
struct Powers : Reduction<Powers<Real>, Real> {
  Peak<Real, Floats<Real>> peak;
  Sum<Real> sum;

  template <typename Lanes>
  OPWRIGHT_DEVICE void add(Lanes lanes, const Floats<Real>& terms) {
    auto higher = peak;
    higher.add(lanes, terms);
    const Real shift = raise_to(higher.best);
    sum.add(lanes, terms.made([&](int lane) { return power(terms[lane] - shift); }));
  }

  OPWRIGHT_DEVICE void take(Real term) {
    const Real shift = raise_to(fmax(peak.best, term));
    sum.take(power(term - shift));
  }

  OPWRIGHT_DEVICE void merge(Powers later) {
    const Real top = fmax(peak.best, later.peak.best);
    raise_to(top);
    later.raise_to(top);
    sum.merge(later.sum);
  }

  OPWRIGHT_DEVICE Powers merged(int threads = team::size()) const {
    Powers all = *this;
    all.raise_to(peak.merged(threads).best);
    all.sum.sum = all.sum.merged(threads).sum;
    all.sum.error = 0;
    return all;
  }

  OPWRIGHT_DEVICE Real result(int64_t) const { return sum.part().sum; }

  // The quick function loses digits only for a term that is too small to change the sum.
  OPWRIGHT_DEVICE static Real power(Real exponent) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<Real, float>) {
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(exponent) : "f"(exponent * 1.4426950408889634f));
      return exponent;
    }
#endif
    return math::exp(exponent);
  }

  // Returns the new shift.
  OPWRIGHT_DEVICE Real raise_to(Real top) {
    const Real shift = std::abs(top) == Real(math::kInfinity) ? 0 : top;
    // Beside an infinite term, the factor may be infinite too, and must not meet a sum of 0.
    const Real factor = top == Real(math::kInfinity) ? 1 : power(peak.best - shift);
    sum.sum *= factor;
    sum.error *= factor;
    peak.best = top;
    return shift;
  }
};

template <typename Real, typename V>
using Max = Extreme<Real, typename V::value_type, true>;
template <typename Real, typename V>
using Min = Extreme<Real, typename V::value_type, false>;
template <typename Real, typename V>
using ArgMax = PositionOf<Real, typename V::value_type, true>;
template <typename Real, typename V>
using ArgMin = PositionOf<Real, typename V::value_type, false>;

// The result of some merged accumulators, in all lanes. A mean is given its `divisor`.
template <typename Part>
OPWRIGHT_DEVICE auto total_of(const Part& all, int64_t divisor = 1) {
  return Pack<decltype(all.result(divisor)), Part::kWidth>(all.result(divisor));
}

// Adds a value that is the same in all lanes and threads, once.
template <typename Accumulator, typename... Terms>
OPWRIGHT_DEVICE void add_one(Accumulator& accumulator, const Terms&... terms) {
  accumulator.add(Some{team::leads()}, terms...);
}

}  // namespace opwright::tensor
