// The reductions of a tensor formula. Each works on all lanes at once, and has these functions:
//
//   add(lanes, value)   takes one more term in each of those lanes
//   carry()             is called before every few terms but the first
//   merge(later)        takes the terms of another, which came after its own
//   total(), each()     give the result of all lanes together, or of each by itself
#pragma once

#include <opwright/tensor/temporaries.h>

#include <limits>

namespace opwright::tensor {

// What a thread needs to start its own part of a reduction.
struct Extent {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t first = 0;  // the position of its first column
};

struct InRegisters {
  InRegisters(Extent = {}) {}
  Extent extent() const { return {}; }
  void carry() {}
};

// A sum with about twice the digits of its terms, so that the mean of equal terms is exact.
template <typename Real>
struct ExactSum;

template <>
struct ExactSum<float> : InRegisters {
  using InRegisters::InRegisters;
  using Value = Floats<float>;
  static constexpr int kHalf = kLanes<float> / 2;
  using Doubles = Native<double, kHalf>;

  Doubles low = {}, high = {};

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(Lanes lanes, Value value) {
    const Value x = padded(value, lanes, 0);
#if defined(CPU_CAPABILITY_AVX512)
    low += _mm512_cvtps_pd(_mm512_castps512_ps256(x));
    high += _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1));
#elif defined(CPU_CAPABILITY_AVX2)
    low += _mm256_cvtps_pd(_mm256_castps256_ps128(x));
    high += _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
#else
    const auto halves = same_bits<std::array<Native<float, kHalf>, 2>>(x);
    low += __builtin_convertvector(halves[0], Doubles);
    high += __builtin_convertvector(halves[1], Doubles);
#endif
  }

  C10_ALWAYS_INLINE void merge(const ExactSum& later) {
    low += later.low;
    high += later.high;
  }

  C10_ALWAYS_INLINE Value total(int64_t count = 1) const {
    const Doubles all = folded(low + high, [](Doubles a, Doubles b) { return a + b; });
    return Value(static_cast<float>(all[0] / static_cast<double>(count)));
  }

  C10_ALWAYS_INLINE Value each(int64_t count = 1) const {
    const Native<float, kHalf> halves[] = {
        __builtin_convertvector(low / static_cast<double>(count), Native<float, kHalf>),
        __builtin_convertvector(high / static_cast<double>(count), Native<float, kHalf>)};
    // Through memory, the load of both halves would stall.
#if defined(CPU_CAPABILITY_AVX512)
    return _mm512_insertf32x8(_mm512_castps256_ps512(halves[0]), halves[1], 1);
#elif defined(CPU_CAPABILITY_AVX2)
    return _mm256_set_m128(halves[1], halves[0]);
#else
    return same_bits<Value>(halves);
#endif
  }
};

template <>
struct ExactSum<double> : InRegisters {
  using InRegisters::InRegisters;
  using Value = Floats<double>;
  using Doubles = Native<double, kLanes<double>>;

  Doubles sum = {}, error = {};  // the error is what the additions have rounded away

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(Lanes lanes, Value value) {
    const auto term = same_bits<Doubles>(padded(value, lanes, 0));
    const Doubles next = sum + term, taken = next - sum;
    error += (sum - (next - taken)) + (term - taken);
    sum = next;
  }

  C10_ALWAYS_INLINE void merge(const ExactSum& later) {
    error += later.error;
    add(Whole{}, same_bits<Value>(later.sum));
  }

  template <int kDistance = 1>
  C10_ALWAYS_INLINE Value total(int64_t count = 1) const {
    if constexpr (kDistance == kLanes<double>) {
      return Value(same_bits<Doubles>(each(count))[0]);
    } else {
      ExactSum other;
      other.sum = shuffled<Swapped<kDistance>>(sum, sum);
      other.error = shuffled<Swapped<kDistance>>(error, error);
      other.merge(*this);
      return other.total<2 * kDistance>(count);
    }
  }

  C10_ALWAYS_INLINE Value each(int64_t count = 1) const {
    const auto n = static_cast<double>(count);
    Doubles result = sum / n;
    for (int lane = 0; lane < kLanes<double>; ++lane) {
      const double rest = (std::fma(-result[lane], n, sum[lane]) + error[lane]) / n;
      result[lane] += rest == rest ? rest : 0;  // the error of an infinite sum is NaN
    }
    return same_bits<Value>(result);
  }
};

// A few terms at a time are added as they are. Its error does not grow with its length.
template <typename Real>
struct Sum : InRegisters {
  using InRegisters::InRegisters;
  using Value = Floats<Real>;

  // They take turns, so that an addition need not wait for the one before it.
  Value recent = Value(0), other = Value(0);
  ExactSum<Real> earlier;
  bool is_long = false;

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(Lanes lanes, Value value) {
    other = std::exchange(recent, other) + padded(value, lanes, 0);
  }

  C10_ALWAYS_INLINE void carry() {
    earlier.add(Whole{}, recent + other);
    recent = other = Value(0);
    is_long = true;
  }

  C10_ALWAYS_INLINE void merge(Sum later) {
    later.carry();
    earlier.merge(later.earlier);
    is_long = true;
  }

  C10_ALWAYS_INLINE Value total(int64_t count = 1) {
    if (is_long) {
      carry();
      return earlier.total(count);
    }
    using Terms = Native<Real, kLanes<Real>>;
    const Terms all =
        folded(same_bits<Terms>(recent + other), [](Terms a, Terms b) { return a + b; });
    return count == 1 ? same_bits<Value>(all) : Value(all[0] / static_cast<Real>(count));
  }
};

// One of the sums that a bundle of a matrix product holds side by side, so it takes one register.
template <typename Real>
struct SumOfProducts : InRegisters {
  using InRegisters::InRegisters;
  using Value = Floats<Real>;

  Value recent = Value(0);
  ExactSum<Real> earlier;

  // It takes pairs of factors, or else one whole term.
  template <typename Lanes, typename... Factors>
  C10_ALWAYS_INLINE void add(Lanes lanes, const Factors&... factors) {
    const Value next = plus(recent, factors...);
    if constexpr (std::is_base_of_v<Whole, Lanes>) {
      recent = next;
    } else {
      recent = Value::blendv(recent, next, active<Real>(lanes));
    }
  }

  C10_ALWAYS_INLINE void carry() { earlier.add(Whole{}, std::exchange(recent, Value(0))); }

  C10_ALWAYS_INLINE Value total() {
    carry();
    return earlier.total();
  }

 private:
  C10_ALWAYS_INLINE static Value plus(Value sum) { return sum; }
  C10_ALWAYS_INLINE static Value plus(Value sum, Value term) { return sum + term; }
  template <typename... Others>
  C10_ALWAYS_INLINE static Value plus(Value sum, Value x, Value y, const Others&... others) {
    return plus(at::vec::fmadd(x, y, sum), others...);
  }
};

// A mean that is exact for equal terms, and keeps its digits for terms far from zero.
template <typename Real>
struct Centre : ExactSum<Real> {
  using ExactSum<Real>::ExactSum;
};

// It sums the distances from its first term, which is faster than a sum of doubles. If that term is
// an outlier, the distances lose the digits of the others, and the plain sum counts instead.
template <>
struct Centre<float> : InRegisters {
  using InRegisters::InRegisters;
  using Value = Floats<float>;

  Sum<float> plain, distances;
  Value pivot = Value(0);
  int64_t terms = 0;
  double merged = 0;  // the sum of the later pieces

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(Lanes lanes, Value value) {
    if (C10_UNLIKELY(terms == 0)) {
      pivot = Value(std::isfinite(first_of(value)) ? first_of(value) : 0);
    }
    terms += count_of<float>(lanes);
    plain.add(lanes, value);
    distances.add(lanes, value - pivot);
  }

  C10_ALWAYS_INLINE void carry() {
    plain.carry();
    distances.carry();
  }

  void merge(Centre later) { merged += later.merged + later.own_sum(); }

  C10_ALWAYS_INLINE Value total(int64_t count) {
    const bool is_whole = terms == count && count > 0;
    return Value(static_cast<float>(is_whole ? own_mean() : (own_sum() + merged) / count));
  }

 private:
  C10_ALWAYS_INLINE double own_mean() {
    const double mean = first_of(plain.total(terms)), first = first_of(pivot);
    return std::abs(mean - first) > std::abs(mean) ? mean
                                                   : first + first_of(distances.total(terms));
  }

  double own_sum() { return terms > 0 ? own_mean() * terms : 0; }
};

// A sum of integers.
template <typename Real>
struct Count : InRegisters {
  using InRegisters::InRegisters;
  using Value = Longs<Real>;

  Value sum = Value(0);

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(Lanes lanes, const Value& value) {
    sum = sum + padded(value, lanes, 0);
  }

  C10_ALWAYS_INLINE void merge(const Count& later) { sum = sum + later.sum; }
  C10_ALWAYS_INLINE Value each() const { return sum; }

  C10_ALWAYS_INLINE Value total() const {
    int64_t all = 0;
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      all += sum[lane];
    }
    return Value(all);
  }
};

template <typename Real, typename V>
struct Product : InRegisters {
  using InRegisters::InRegisters;
  using Value = V;

  V product = V(1);

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(Lanes lanes, const V& value) {
    product = product * padded(value, lanes, 1);
  }

  C10_ALWAYS_INLINE void merge(const Product& later) { product = product * later.product; }
  C10_ALWAYS_INLINE V each() const { return product; }

  V total() const {
    typename V::value_type lanes[kLanes<Real>];
    product.store(lanes);
    V all(1);
    for (const auto lane : lanes) {
      all = all * V(lane);
    }
    return all;
  }
};

// What every value beats, or equals.
template <typename V, bool kIsMax, typename Limits = std::numeric_limits<typename V::value_type>>
inline constexpr auto kWorst = Limits::has_infinity ? (kIsMax ? -1 : 1) * Limits::infinity()
                               : kIsMax             ? Limits::lowest()
                                                    : Limits::max();

template <typename Real, typename V, bool kIsMax, bool kKeepsNan = true>
struct Extreme : InRegisters {
  using InRegisters::InRegisters;
  using Value = V;
  static constexpr bool kIsFloat = std::is_same_v<V, Floats<Real>>;
  using Part =
      Native<typename V::value_type, kIsFloat ? kLanes<Real> : kLanes<Real> * sizeof(Real) / 8>;
  using Parts = std::array<Part, sizeof(V) / sizeof(Part)>;

  Parts best = same_bits<Parts>(V(kWorst<V, kIsMax>));
  // The fast comparison may drop a NaN, so those are kept apart.
  Part nan = {};

  C10_ALWAYS_INLINE static Part better(Part a, Part b) { return (kIsMax ? a > b : a < b) ? a : b; }
  C10_ALWAYS_INLINE static Part either_nan(Part a, Part b) {
    return !kKeepsNan ? b : a == a ? b : a;
  }

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(Lanes lanes, const V& value) {
    const auto parts = same_bits<Parts>(padded(value, lanes, kWorst<V, kIsMax>));
    for (size_t part = 0; part < parts.size(); ++part) {
      best[part] = better(parts[part], best[part]);
    }
    nan = either_nan(parts[0], nan);
  }

  C10_ALWAYS_INLINE void merge(const Extreme& later) { add(Whole{}, later.each()); }

  C10_ALWAYS_INLINE V each() const {
    Parts result = best;
    result[0] = either_nan(nan, result[0]);
    return same_bits<V>(result);
  }

  C10_ALWAYS_INLINE V total() const {
    const Part all = either_nan(nan, better(best.front(), best.back()));
    return V(folded(all, [](Part a, Part b) { return either_nan(a, better(a, b)); })[0]);
  }
};

// The first position of the extreme, or of a NaN.
template <typename Real, typename V, bool kIsMax>
struct PositionOf : InRegisters {
  using InRegisters::InRegisters;
  using Value = Longs<Real>;

  V best = V(kWorst<V, kIsMax>);
  Value position = Value(0);

  template <typename T>
  C10_ALWAYS_INLINE static auto beats(const T& a, const T& b) {
    return (kIsMax ? a > b : a < b) | ((a != a) & (b == b));
  }

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(Lanes lanes, const V& value, const Value& at) {
    const V candidate = padded(value, lanes, kWorst<V, kIsMax>);
    const Floats<Real> wins = beats(candidate, best);
    best = V::blendv(best, candidate, wins);
    position = Value::blendv(position, at, wins);
  }

  C10_ALWAYS_INLINE void merge(const PositionOf& later) {
    add(Whole{}, later.best, later.position);
  }
  C10_ALWAYS_INLINE Value each() const { return position; }

  Value total() const {
    typename V::value_type values[kLanes<Real>];
    best.store(values);
    int winner = 0;
    for (int lane = 1; lane < kLanes<Real>; ++lane) {
      const bool is_earlier =
          !beats(values[winner], values[lane]) && position[lane] < position[winner];
      winner = beats(values[lane], values[winner]) || is_earlier ? lane : winner;
    }
    return Value(position[winner]);
  }
};

template <typename Real, typename V>
using Max = Extreme<Real, V, true>;
template <typename Real, typename V>
using Peak = Extreme<Real, V, true, false>;
template <typename Real, typename V>
using Min = Extreme<Real, V, false>;
template <typename Real, typename V>
using ArgMax = PositionOf<Real, V, true>;
template <typename Real, typename V>
using ArgMin = PositionOf<Real, V, false>;

// Adds a value that is the same in all lanes, once.
template <typename Accumulator, typename... Terms>
C10_ALWAYS_INLINE void add_one(Accumulator& accumulator, const Terms&... terms) {
  accumulator.add(kFirst, terms...);
  accumulator.carry();
}

}  // namespace opwright::tensor
