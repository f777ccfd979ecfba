// The vectors of a tensor formula on the CPU, and the lanes of them that a loop works on.
#pragma once

#include <opwright/casts.h>
#include <opwright/vector_casts.h>
#include <opwright/vector_math.h>

#include <algorithm>
#include <array>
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
// All of them, where the elements of a line may lie apart.
struct Spaced : Whole {};
// All of them, where no line that slides with the loop reaches beyond its ends.
template <typename All, bool kHasUnitSteps>
struct InRange : All {};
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

// The same order within each half of the vectors.
template <typename Order>
struct InHalves {
  static constexpr int source(int lane, int n) {
    const int half = n / 2, own = Order::source(lane % half, half);
    return own % half + own / half * n + lane / half * half;
  }
};

// One half of each vector.
template <int kHalf>
struct Halves {
  static constexpr int source(int lane, int n) { return lane + (kHalf + lane / (n / 2)) * n / 2; }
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
C10_ALWAYS_INLINE Floats<Real> lane_numbers() {
  static constexpr Real kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Floats<Real>::loadu(kNumbers);
}

// The condition that holds in the lanes below this number, or else in the others.
template <typename Real, bool kIsBelow = true>
C10_ALWAYS_INLINE Floats<Real> lanes_before(int64_t number) {
  static constexpr auto kWords = [] {
    std::array<int32_t, 2 * sizeof(Floats<Real>) / 4> words{};
    for (size_t word = 0; word < words.size(); ++word) {
      words[word] = -((word < words.size() / 2) == kIsBelow);
    }
    return words;
  }();
  const int64_t skipped = kLanes<Real> - std::clamp<int64_t>(number, 0, kLanes<Real>);
  return Floats<Real>::loadu(kWords.data() + skipped * sizeof(Real) / 4);
}

template <typename Real>
C10_ALWAYS_INLINE Floats<Real> lanes_from(int64_t number) {
  return lanes_before<Real, false>(number);
}

// A test of a sliding position, which has the value `kHolds` wherever that position is in range.
template <bool kHolds, typename Lanes, typename V>
C10_ALWAYS_INLINE V if_in_range(Lanes, const V& test) {
  return test;
}

template <bool kHolds, typename All, bool kHasUnitSteps, typename V>
C10_ALWAYS_INLINE V if_in_range(InRange<All, kHasUnitSteps>, const V&) {
  return same_bits<V>(Native<int32_t, sizeof(V) / 4>{} - kHolds);
}

// The condition that holds in the lane of this number, if there is one.
template <typename Real>
C10_ALWAYS_INLINE Floats<Real> only_lane(int64_t number) {
  using Word = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  static constexpr auto kWords = [] {
    std::array<Word, 2 * kLanes<Real>> words{};
    words[kLanes<Real>] = -1;
    return words;
  }();
  return Floats<Real>::loadu(&kWords[kLanes<Real> - std::min<uint64_t>(number, kLanes<Real>)]);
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

template <typename V>
struct RealOf {
  using type = typename V::value_type;
};

// `x`, with `filler` in the lanes that are not in use.
template <typename V, typename Lanes>
C10_ALWAYS_INLINE V padded(const V& x, Lanes lanes, typename V::value_type filler) {
  if constexpr (std::is_base_of_v<Whole, Lanes>) {
    return x;
  } else {
    return V::blendv(V(filler), x, active<typename RealOf<V>::type>(lanes));
  }
}

}  // namespace opwright::tensor
