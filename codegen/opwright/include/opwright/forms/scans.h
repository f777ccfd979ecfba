// The state of a scan on the CPU: one for a loop along its axis, or one for each column of a row.
#pragma once

#include <opwright/forms/recurrences.h>
#include <opwright/tensor/accumulators.h>

namespace opwright::tensor {

// The lanes of a value as states. Those of floats fill two vectors.
template <typename Real, typename V, typename Rule>
struct AsStates {
  using Lane = typename V::value_type;
  using Number = typename Rule::template Number<Lane>;
  static constexpr int kParts = 8 / sizeof(Real), kWidth = kLanes<Real> / kParts;
  static constexpr bool kConverts = std::is_same_v<Lane, float>;
  using Part = Native<Number, kWidth>;

  template <int kPart>
  C10_ALWAYS_INLINE static Part part(const V& x) {
    if constexpr (!kConverts) {
      return same_bits<std::array<Part, kParts>>(x)[kPart];
    } else {
#if defined(CPU_CAPABILITY_AVX512)
      return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, kPart));
#elif defined(CPU_CAPABILITY_AVX2)
      return _mm256_cvtps_pd(kPart ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x));
#else
      const auto halves = same_bits<std::array<Native<float, kWidth>, 2>>(x);
      return __builtin_convertvector(halves[kPart], Part);
#endif
    }
  }

  C10_ALWAYS_INLINE static V joined(Part low, Part high) {
    if constexpr (!kConverts) {
      return same_bits<V>(std::array<Part, 2>{low, high});
    } else {
      using Half = Native<float, kWidth>;
      const Half halves[] = {__builtin_convertvector(low, Half),
                             __builtin_convertvector(high, Half)};
      // Through memory, the load of both halves would stall.
#if defined(CPU_CAPABILITY_AVX512)
      return _mm512_insertf32x8(_mm512_castps256_ps512(halves[0]), halves[1], 1);
#elif defined(CPU_CAPABILITY_AVX2)
      return _mm256_set_m128(halves[1], halves[0]);
#else
      return same_bits<V>(halves);
#endif
    }
  }

  C10_ALWAYS_INLINE static Lane first(const V& x) {
    return same_bits<std::array<Lane, kLanes<Real>>>(x)[0];
  }
};

// Each lane gets the last that is stepped through in the first half of its block.
template <int kBlock, bool kIsReversed>
struct EndOfFirstHalf {
  static constexpr int source(int lane, int) {
    return lane / kBlock * kBlock + kBlock / 2 - !kIsReversed;
  }
};

// The lanes in the second half of each block come from the second vector.
template <int kBlock, bool kIsReversed>
struct InSecondHalf {
  static constexpr int source(int lane, int n) {
    return bool(lane & kBlock / 2) != kIsReversed ? n + lane : lane;
  }
};

// Each lane gets the one of the step before, and the first keeps that of the second vector.
template <bool kIsReversed>
struct StepBefore {
  static constexpr int source(int lane, int n) {
    const int from = kIsReversed ? lane + 1 : lane - 1;
    return from < 0 || from == n ? n + lane : from;
  }
};

template <typename Real, typename V, typename Rule>
class Running {
  using As = AsStates<Real, V, Rule>;
  using Lane = typename As::Lane;
  using Number = typename As::Number;
  static constexpr int kWidth = kLanes<Real>, kRounds = __builtin_ctz(kWidth);
  using Vector = Native<Lane, kWidth>;

  // What follows from a factor that is the same in all steps.
  struct Steady {
    V factor;
    bool is_moderate;
    double product;
    // The factors of the runs before each round, and after the last.
    Vector runs[kRounds + 1];
  };

 public:
  void carry() {}

  template <bool kIsReversed>
  C10_ALWAYS_INLINE static auto steady(const V& factor) {
    if constexpr (As::kConverts) {
      const Vector given = same_bits<Vector>(factor);
      Steady found{factor, are_moderate(given), product_of(given), {given}};
      fill_runs<kIsReversed>(found.runs);
      return found;
    } else {
      return factor;
    }
  }

  template <bool kIsReversed, typename Lanes>
  C10_ALWAYS_INLINE V along(Lanes lanes, const Steady& steady, const V& term) {
    if (!std::is_base_of_v<Whole, Lanes> || C10_UNLIKELY(!steady.is_moderate)) {
      return along<kIsReversed>(lanes, steady.factor, term);
    }
    const Vector terms = with_steady<kIsReversed>(steady.runs, same_bits<Vector>(term));
    return same_bits<V>(after_runs<kIsReversed>({steady.runs[kRounds], terms}, steady.product));
  }

  // Takes one step, whose terms are the same in all lanes.
  template <typename... Terms>
  C10_ALWAYS_INLINE V one(const Terms&... terms) {
    return V(static_cast<Lane>(advanced<Rule>(state_, As::first(terms)...)));
  }

  // Takes a step for each of the lanes.
  template <bool kIsReversed, typename Lanes>
  C10_ALWAYS_INLINE V along(Lanes lanes, const V& term) {
    return stepped<kIsReversed>(padded(term, lanes, Rule::template kStart<Lane>));
  }

  template <bool kIsReversed, typename Lanes>
  C10_ALWAYS_INLINE V along(Lanes lanes, const V& factor, const V& term) {
    return stepped<kIsReversed>(padded(factor, lanes, 1), padded(term, lanes, 0));
  }

 private:
  static constexpr bool kIsLinear = std::is_same_v<Rule, Linear>;
  static constexpr bool kIsProduct = std::is_same_v<Rule, Multiplying>;
  // What adjacent steps do to a state. It has the form of the terms of one step.
  using Run = std::array<Vector, 1 + kIsLinear>;

  template <bool kIsReversed, typename... Terms>
  C10_ALWAYS_INLINE V stepped(const Terms&... terms) {
    if constexpr (As::kConverts) {
      if (const Run steps{same_bits<Vector>(terms)...}; C10_LIKELY(are_moderate(steps[0]))) {
        return same_bits<V>(in_rounds<kIsReversed>(steps));
      }
    }
    using Each = std::array<Lane, kWidth>;
    Each values;
#pragma GCC unroll 16
    for (int step = 0; step < kWidth; ++step) {
      const int lane = kIsReversed ? kWidth - 1 - step : step;
      values[lane] = static_cast<Lane>(advanced<Rule>(state_, same_bits<Each>(terms)[lane]...));
    }
    return same_bits<V>(values);
  }

  // Whether a float holds the product of these factors. Beside a term, it may well vanish.
  C10_ALWAYS_INLINE static bool are_moderate(Vector factors) {
    using Words = Native<int32_t, kWidth>;
    constexpr int32_t kOne = 127 << 23, kSpread = (120 / kWidth) << 23;
    const Words sizes = same_bits<Words>(factors) & INT32_MAX;
    return !((kIsLinear || kIsProduct) && math::any_above(sizes, kOne + kSpread)) &&
           !(kIsProduct && math::any_above(kOne - sizes, kSpread));
  }

  C10_ALWAYS_INLINE static Vector after(Vector state, const Run& run) {
    if constexpr (kIsLinear) {
      return same_bits<Vector>(
          at::vec::fmadd(same_bits<V>(run[0]), same_bits<V>(state), same_bits<V>(run[1])));
    } else {
      return Rule::next(state, run[0]);
    }
  }

  // Returns the run from the first lane to each. A round joins the two halves of each block.
  template <bool kIsReversed, int kBlock = 2>
  C10_ALWAYS_INLINE static Run from_first_lane(Run runs) {
    Run joined;
    for (size_t at = 0; at < runs.size(); ++at) {
      joined[at] = shuffled<EndOfFirstHalf<kBlock, kIsReversed>>(runs[at], runs[at]);
    }
    joined.back() = after(joined.back(), runs);
    if constexpr (kIsLinear) {
      joined[0] *= runs[0];
    }
    for (size_t at = 0; at < runs.size(); ++at) {
      runs[at] = shuffled<InSecondHalf<kBlock, kIsReversed>>(runs[at], joined[at]);
    }
    if constexpr (kBlock < kWidth) {
      return from_first_lane<kIsReversed, 2 * kBlock>(runs);
    }
    return runs;
  }

  // These two are the halves of `from_first_lane`: that for the factors, and that for the terms.
  template <bool kIsReversed, int kBlock = 2>
  C10_ALWAYS_INLINE static void fill_runs(Vector* runs) {
    const Vector joined = shuffled<EndOfFirstHalf<kBlock, kIsReversed>>(runs[0], runs[0]) * runs[0];
    runs[1] = shuffled<InSecondHalf<kBlock, kIsReversed>>(runs[0], joined);
    if constexpr (kBlock < kWidth) {
      fill_runs<kIsReversed, 2 * kBlock>(runs + 1);
    }
  }

  template <bool kIsReversed, int kBlock = 2>
  C10_ALWAYS_INLINE static Vector with_steady(const Vector* runs, Vector terms) {
    const Vector earlier = shuffled<EndOfFirstHalf<kBlock, kIsReversed>>(terms, terms);
    terms = shuffled<InSecondHalf<kBlock, kIsReversed>>(terms, after(earlier, {runs[0], terms}));
    if constexpr (kBlock < kWidth) {
      return with_steady<kIsReversed, 2 * kBlock>(runs + 1, terms);
    }
    return terms;
  }

  // The state's own factor must be a double, or its rounding errors would pile up.
  C10_ALWAYS_INLINE static double product_of(Vector factors) {
    const V given = same_bits<V>(factors);
    const auto pairs = As::template part<0>(given) * As::template part<1>(given);
    return folded(pairs, [](auto a, auto b) { return a * b; })[0];
  }

  template <bool kIsReversed>
  C10_ALWAYS_INLINE Vector in_rounds(const Run& steps) {
    const double product = kIsLinear || kIsProduct ? product_of(steps[0]) : 1;
    return after_runs<kIsReversed>(from_first_lane<kIsReversed>(steps), product);
  }

  template <bool kIsReversed>
  C10_ALWAYS_INLINE Vector after_runs(const Run& runs, double product) {
    const Vector before = static_cast<Lane>(state_) - Vector{}, values = after(before, runs);
    const double last = runs.back()[kIsReversed ? 0 : kWidth - 1];
    if constexpr (kIsLinear) {
      state_ = Rule::next(state_, product, last);
    } else {
      state_ = Rule::next(state_, kIsProduct ? product : last);
    }
    return Rule::kIsInclusive ? values : shuffled<StepBefore<kIsReversed>>(values, before);
  }

  Number state_ = Rule::template kStart<Number>;
};

// A state for each of `rows` by `width` positions. Each row is padded to whole vectors.
template <typename Real, typename V, typename Rule>
class RunningColumns {
  using As = AsStates<Real, V, Rule>;
  using Number = typename As::Number;
  using Part = typename As::Part;

 public:
  struct Row {
    Number* states;

    // `column` starts a vector.
    template <typename... Terms>
    C10_ALWAYS_INLINE V each(int64_t column, const Terms&... terms) const {
      Part* const own = reinterpret_cast<Part*>(states + column);
      const Part low = advanced<Rule>(own[0], As::template part<0>(terms)...);
      if constexpr (As::kParts == 1) {
        return same_bits<V>(low);
      } else {
        return As::joined(low, advanced<Rule>(own[1], As::template part<1>(terms)...));
      }
    }

    template <typename... Terms>
    C10_ALWAYS_INLINE V one(int64_t column, const Terms&... terms) const {
      return V(static_cast<typename As::Lane>(advanced<Rule>(states[column], As::first(terms)...)));
    }
  };

  struct View {
    Number* states;
    int64_t stride;

    C10_ALWAYS_INLINE Row row(int64_t row) const { return {states + row * stride}; }
  };

  explicit RunningColumns(Extent extent)
      : first_(extent.first),
        stride_((extent.width + kLanes<Real> - 1) / kLanes<Real> * kLanes<Real>),
        memory_(extent.rows * stride_) {
    std::fill_n(memory_.data(), extent.rows * stride_, Rule::template kStart<Number>);
  }

  View view() const { return {memory_.data() - first_, stride_}; }

 private:
  int64_t first_, stride_;
  Buffer<Number> memory_;
};

}  // namespace opwright::tensor
