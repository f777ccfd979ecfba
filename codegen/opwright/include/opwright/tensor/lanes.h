// The values of a tensor formula on the CPU: vectors of floats, and of as many int64s.
#pragma once

#include <opwright/casts.h>
#include <opwright/vector_casts.h>
#include <opwright/vector_math.h>

#include <utility>

namespace opwright::tensor {

using math::Native;
using math::same_bits;

// A condition is such a vector too. Each of its lanes has all bits set, or none.
template <typename Real>
using Floats = at::vec::Vectorized<Real>;

template <typename Real>
using Bools = Floats<Real>;

template <typename Real>
inline constexpr int kLanes = Floats<Real>::size();

// The lanes that a step of a loop works on: all of them, or the first few.
struct Whole {};
// All of them, in the second vector of a turn that takes two.
struct Second : Whole {};
struct Some {
  int64_t count;
};
// The first few, where a line of memory may have any stride and any dtype.
struct Scattered : Some {};
inline constexpr Some kFirst{1};

template <typename Real>
C10_ALWAYS_INLINE int64_t count_of(Whole) {
  return kLanes<Real>;
}

template <typename Real>
C10_ALWAYS_INLINE int64_t count_of(Some lanes) {
  return lanes.count;
}

template <typename Real>
C10_ALWAYS_INLINE Real first_of(Floats<Real> x) {
  return same_bits<Native<Real, kLanes<Real>>>(x)[0];
}

template <typename Order, typename V, int... kLane>
C10_ALWAYS_INLINE V shuffled(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Order::source(kLane, sizeof...(kLane))...);
#else
  using Index = std::conditional_t<sizeof(a[0]) == 4, int32_t, int64_t>;
  return __builtin_shuffle(
      a, b, Native<Index, sizeof...(kLane)>{Order::source(kLane, sizeof...(kLane))...});
#endif
}

// Each lane comes from the place in `a` and then `b` that `Order::source` gives for it.
template <typename Order, typename V>
C10_ALWAYS_INLINE V shuffled(V a, V b) {
  return shuffled<Order>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>());
}

template <int kPhase>
struct EverySecond {
  static constexpr int source(int lane, int) { return 2 * lane + kPhase; }
};

template <int kHalf>
struct Interleaved {
  static constexpr int source(int lane, int n) { return kHalf * n / 2 + lane / 2 + lane % 2 * n; }
};

template <int kDistance>
struct Swapped {
  static constexpr int source(int lane, int) { return lane ^ kDistance; }
};

// Joins all lanes in pairs. Each lane of the result has the whole.
template <int kDistance = 1, typename V, typename Join>
C10_ALWAYS_INLINE V folded(V x, const Join& join) {
  if constexpr (kDistance * sizeof(x[0]) >= sizeof(V)) {
    return x;
  } else {
    return folded<2 * kDistance>(join(x, shuffled<Swapped<kDistance>>(x, x)), join);
  }
}

template <typename Real>
struct Longs {
  using value_type = int64_t;
  static constexpr int kParts = sizeof(int64_t) / sizeof(Real);
  using Part = Native<int64_t, kLanes<Real> / kParts>;

  Part parts[kParts];

  Longs() = default;
  C10_ALWAYS_INLINE explicit Longs(int64_t value) {
    for (Part& part : parts) {
      part = Part{} + value;
    }
  }

  // `first`, `first + 1` and so on.
  C10_ALWAYS_INLINE static Longs from(int64_t first) {
    static constexpr int64_t kSteps[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return Longs(first) + load(kSteps);
  }

  C10_ALWAYS_INLINE static Longs truncated(Floats<Real> x) {
    Real lanes[kLanes<Real>];
    x.store(lanes);
    return load(lanes);
  }

  template <typename T>
  C10_ALWAYS_INLINE static Longs load(const T* source) {
    int64_t lanes[kLanes<Real>];
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      lanes[lane] = static_cast<int64_t>(source[lane]);
    }
    return same_bits<Longs>(lanes);
  }

  template <typename T>
  C10_ALWAYS_INLINE void store(T* target) const {
    int64_t lanes[kLanes<Real>];
    std::memcpy(lanes, parts, sizeof(lanes));
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      target[lane] = static_cast<T>(lanes[lane]);
    }
  }

  C10_ALWAYS_INLINE int64_t operator[](int lane) const {
    return parts[lane / (kLanes<Real> / kParts)][lane % (kLanes<Real> / kParts)];
  }

  template <typename Function>
  C10_ALWAYS_INLINE static Longs by_part(const Longs& x, const Longs& y, const Function& function) {
    Longs result;
    for (int part = 0; part < kParts; ++part) {
      result.parts[part] = function(x.parts[part], y.parts[part]);
    }
    return result;
  }

  template <typename Function>
  C10_ALWAYS_INLINE static Longs by_lane(const Longs& x, const Longs& y, const Function& function) {
    int64_t left[kLanes<Real>], right[kLanes<Real>];
    x.store(left);
    y.store(right);
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      left[lane] = function(left[lane], right[lane]);
    }
    return load(left);
  }

  // These lanes, which have all bits set or none, as a condition.
  C10_ALWAYS_INLINE Floats<Real> as_condition() const {
    using Words = Native<Real, kLanes<Real>>;
    if constexpr (kParts == 1) {
      return same_bits<Floats<Real>>(parts[0]);
    } else {
      return same_bits<Floats<Real>>(shuffled<EverySecond<0>>(Words(parts[0]), Words(parts[1])));
    }
  }

  C10_ALWAYS_INLINE static Longs of_condition(Floats<Real> condition) {
    const auto words = same_bits<Native<Real, kLanes<Real>>>(condition);
    Longs result;
    result.parts[0] = Part(kParts == 1 ? words : shuffled<Interleaved<0>>(words, words));
    if constexpr (kParts == 2) {
      result.parts[1] = Part(shuffled<Interleaved<1>>(words, words));
    }
    return result;
  }

  // What math.h asks of a vector.
  C10_ALWAYS_INLINE static Longs blendv(const Longs& x, const Longs& y, Floats<Real> takes_y) {
    return x ^ ((x ^ y) & of_condition(takes_y));
  }
  C10_ALWAYS_INLINE Longs neg() const { return Longs(0) - *this; }
  C10_ALWAYS_INLINE Longs abs() const { return blendv(*this, neg(), *this < Longs(0)); }
  C10_ALWAYS_INLINE Longs operator~() const { return *this ^ Longs(-1); }
  Longs pow(const Longs& exponent) const { return by_lane(*this, exponent, math::pow<int64_t>); }

#define OPWRIGHT_BY_PART(symbol, Result, finish)                                    \
  friend C10_ALWAYS_INLINE Result operator symbol(const Longs& x, const Longs& y) { \
    return by_part(x, y, [](Part a, Part b) { return Part(a symbol b); }) finish;   \
  }
  OPWRIGHT_BY_PART(+, Longs, )
  OPWRIGHT_BY_PART(-, Longs, )
  OPWRIGHT_BY_PART(*, Longs, )
  OPWRIGHT_BY_PART(&, Longs, )
  OPWRIGHT_BY_PART(|, Longs, )
  OPWRIGHT_BY_PART(^, Longs, )
  OPWRIGHT_BY_PART(==, Floats<Real>, .as_condition())
  OPWRIGHT_BY_PART(!=, Floats<Real>, .as_condition())
  OPWRIGHT_BY_PART(<, Floats<Real>, .as_condition())
  OPWRIGHT_BY_PART(<=, Floats<Real>, .as_condition())
  OPWRIGHT_BY_PART(>, Floats<Real>, .as_condition())
  OPWRIGHT_BY_PART(>=, Floats<Real>, .as_condition())
#undef OPWRIGHT_BY_PART
};

template <typename Real>
C10_ALWAYS_INLINE Floats<Real> to_floats(const Longs<Real>& x) {
  Real lanes[kLanes<Real>];
  x.store(lanes);
  return Floats<Real>::loadu(lanes);
}

template <typename Real>
C10_ALWAYS_INLINE Floats<Real> lane_numbers() {
  static constexpr Real kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Floats<Real>::loadu(kNumbers);
}

// One lane of a vector, which stands for one element of an array.
struct Only {
  int64_t lane;
};

template <typename Real>
C10_ALWAYS_INLINE Floats<Real> active(Some lanes) {
  return lane_numbers<Real>() < Floats<Real>(static_cast<Real>(lanes.count));
}

template <typename Real>
C10_ALWAYS_INLINE Floats<Real> active(Only only) {
  return lane_numbers<Real>() == Floats<Real>(static_cast<Real>(only.lane));
}

// `x`, with `filler` in the lanes that are not in use.
template <template <typename> typename V, typename Real, typename Lanes>
C10_ALWAYS_INLINE V<Real> padded(const V<Real>& x, Lanes lanes,
                                 typename V<Real>::value_type filler) {
  if constexpr (std::is_base_of_v<Whole, Lanes>) {
    return x;
  } else {
    return V<Real>::blendv(V<Real>(filler), x, active<Real>(lanes));
  }
}

}  // namespace opwright::tensor

namespace opwright::math {

#define OPWRIGHT_BY_LANE(name)                                                                  \
  template <typename Real>                                                                      \
  C10_ALWAYS_INLINE tensor::Longs<Real> name(tensor::Longs<Real> x, tensor::Longs<Real> y) {    \
    return tensor::Longs<Real>::by_lane(x, y, [](int64_t a, int64_t b) { return name(a, b); }); \
  }
OPWRIGHT_BY_LANE(floor_divide)
OPWRIGHT_BY_LANE(fmod)
OPWRIGHT_BY_LANE(remainder)
OPWRIGHT_BY_LANE(shift_left)
OPWRIGHT_BY_LANE(shift_right)
#undef OPWRIGHT_BY_LANE

}  // namespace opwright::math
