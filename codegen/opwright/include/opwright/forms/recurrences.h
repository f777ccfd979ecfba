// The steps that a scan can take. Each rule works on numbers and on the compiler's own vectors:
//
//   Number<Lane>            the type of a state, whose extra digits keep a long scan accurate
//   kStart<T>               the state before all steps
//   next(state, terms...)   the state after one more step
//   kIsInclusive            whether a scan gives the state after each step, or the one before it
#pragma once

#include <opwright/math.h>

#include <limits>

namespace opwright::tensor {

template <int kNeutral>
struct Arithmetic {
  // Integers wrap around.
  template <typename Lane>
  using Number = std::conditional_t<std::is_integral_v<Lane>, uint64_t, double>;
  template <typename T>
  static constexpr T kStart = kNeutral;
  static constexpr bool kIsInclusive = false;
};

struct Adding : Arithmetic<0> {
  static constexpr bool kIsInclusive = true;

  template <typename V>
  OPWRIGHT_INLINE static V next(V state, V term) {
    return state + term;
  }
};

struct Multiplying : Arithmetic<1> {
  template <typename V>
  OPWRIGHT_INLINE static V next(V state, V factor) {
    return state * factor;
  }
};

struct Linear : Arithmetic<0> {
  template <typename V>
  OPWRIGHT_INLINE static V next(V state, V factor, V term) {
    return factor * state + term;
  }
};

// A NaN beats every number.
template <bool kIsMax>
struct Record {
  template <typename Lane>
  using Number = std::conditional_t<std::is_integral_v<Lane>, int64_t, double>;
  template <typename T, typename Limits = std::numeric_limits<T>>
  static constexpr T kStart = Limits::has_infinity ? (kIsMax ? -1 : 1) * Limits::infinity()
                              : kIsMax             ? Limits::lowest()
                                                   : Limits::max();
  static constexpr bool kIsInclusive = false;

  template <typename V>
  OPWRIGHT_INLINE static V next(V state, V term) {
    return ((kIsMax ? term >= state : term <= state) | (term != term)) ? term : state;
  }
};

using Highest = Record<true>;
using Lowest = Record<false>;

// Takes one step of `state`, and returns the scan's value there.
template <typename Rule, typename V, typename... Terms>
OPWRIGHT_INLINE V advanced(V& state, Terms... terms) {
  const V before = state;
  state = Rule::next(before, static_cast<V>(terms)...);
  return Rule::kIsInclusive ? state : before;
}

}  // namespace opwright::tensor
