// The elements of a tensor along one axis, on a GPU. An absent tensor has no data, and is zero.
#pragma once

#include <opwright/tensor/cuda/bits.cuh>
#include <opwright/tensor/cuda/loops.cuh>

namespace opwright::tensor {

using cuda::Aligned;

// How elements become the lanes of a value, and back. They are of type T, or one of the `Others`.
template <typename Real, typename T, typename... Others>
struct Elements {
  using Lane = std::conditional_t<std::is_same_v<T, bool>, bool,
                                  std::conditional_t<std::is_integral_v<T>, int64_t, Real>>;
  using Value = Pack<Lane, kLanes<Real>>;

  c10::ScalarType dtype = kDType<T>;

  template <typename Visitor>
  OPWRIGHT_INLINE auto visit(const Visitor& visitor) const {
    return cuda::visit_among<Others..., T>(dtype, visitor);
  }

  OPWRIGHT_INLINE int bytes() const {
    return visit([](auto zero) { return int{sizeof(zero)}; });
  }

  // Whether so many packs that start there can move at once.
  OPWRIGHT_DEVICE bool are_aligned(const char* first, int packs = 1) const {
    return (reinterpret_cast<uintptr_t>(first) & (bytes() * packs * kLanes<Real> - 1) & 15) == 0;
  }

  OPWRIGHT_DEVICE Lane read(const char* place) const {
    return visit([=](auto zero) {
      return cuda::converted<Lane>(*reinterpret_cast<const decltype(zero)*>(place));
    });
  }

  template <typename From>
  OPWRIGHT_DEVICE void write(char* place, From lane) const {
    visit([=](auto zero) {
      *reinterpret_cast<decltype(zero)*>(place) = cuda::converted<decltype(zero)>(lane);
    });
  }
};

// A line that slides with the loop, as that of a window does. Beyond its ends, it repeats them.
template <typename Single>
struct Shifted {
  using Value = typename Single::Value;
  static constexpr int kWidth = Single::kWidth;
  static constexpr bool kHasBytes = false, is_dense = true;  // each load looks for itself

  Single line;
  int64_t offset, size, step;

  OPWRIGHT_DEVICE bool takes_two_packs() const { return true; }

  template <typename Lanes>
  OPWRIGHT_DEVICE Value load(int64_t i, Lanes) const {
    const int64_t at = position(i), first = at & -kWidth, last_two = size - 2 * kWidth;
    const bool is_whole = at == first && at <= size - kWidth;
    if (step == 1 && line.is_dense && at >= 0 && (is_whole || first <= last_two)) {
      const Value low = line.load(first, Whole{});
      return is_whole ? low : moved(low, line.load(first + kWidth, Whole{}), at - first);
    }
    if (step == 1 && at >= size - 1 && at < INT64_MAX - kWidth) {
      return Value(nearest(at));
    }
    return Value::made([&](int lane) { return nearest(position(i + lane)); });
  }

 private:
  OPWRIGHT_DEVICE int64_t position(uint64_t i) const { return i * step + offset; }

  OPWRIGHT_DEVICE typename Single::Lane nearest(int64_t at) const {
    const int64_t own = math::maximum<int64_t>(math::minimum<int64_t>(at, size - 1), 0);
    return line.first ? line.elements.read(line.first + own * line.stride) : 0;
  }

  // A register cannot be indexed, so it moves the lanes once for each bit of the distance.
  OPWRIGHT_DEVICE static Value moved(const Value& low, const Value& high, int distance) {
    using Both = Pack<typename Single::Lane, 2 * kWidth>;
    Both both = Both::made([&](int lane) { return (lane < kWidth ? low : high)[lane % kWidth]; });
    OPWRIGHT_UNROLL
    for (int bit = kWidth / 2; bit > 0; bit /= 2) {
      both = Both::made([&](int lane) {
        return distance & bit ? both[(lane + bit) % (2 * kWidth)] : both[lane];
      });
    }
    return Value::made([&](int lane) { return both[lane]; });
  }
};

template <typename Real, typename T, typename... Others>
struct Line {
  using As = Elements<Real, T, Others...>;
  using Value = typename As::Value;
  using Lane = typename As::Lane;
  static constexpr int kWidth = kLanes<Real>;
  static constexpr bool kHasBytes =
      sizeof(T) == 1 && !std::is_same_v<T, bool> && !sizeof...(Others);

  char* first;
  int64_t stride;  // in bytes
  bool is_dense;
  bool is_repeated;  // whether its stride is 0, as that of an absent tensor is
  As elements;
  // Two packs of bytes move together, so they wait here between the two steps of a turn.
  mutable Aligned<cuda::Bits<T, kWidth>, 2> held;

  OPWRIGHT_DEVICE bool takes_two_packs() const {
    return !kHasBytes || is_repeated || elements.are_aligned(first, 2);
  }

  OPWRIGHT_DEVICE Shifted<Line> shifted(int64_t offset, int64_t size, int64_t step = 1) const {
    return {*this, offset, size, step};
  }

  OPWRIGHT_DEVICE Value load(int64_t i, Whole lanes) const {
    if (C10_UNLIKELY(is_repeated)) {
      return Value(first ? elements.read(first) : Lane(0));
    }
    if (kHasBytes && lanes.step != Whole::kAlone) {
      if (lanes.step == Whole::kFirstOfTwo) {
        held = decltype(held)::read(first + i);
      }
      return value_of<T>(held.items[lanes.step == Whole::kSecondOfTwo]);
    }
    return elements.visit([&](auto zero) {
      using Dense = cuda::Bits<decltype(zero), kWidth>;
      return value_of<decltype(zero)>(Dense::read(first + i * sizeof(zero)));
    });
  }

  OPWRIGHT_DEVICE Value load(int64_t i, Some lanes) const {
    return Value::made([&](int lane) {
      return first && lanes.has(lane) ? elements.read(first + (i + lane) * stride) : Lane(0);
    });
  }

  template <typename V>
  OPWRIGHT_DEVICE void store(int64_t i, Whole lanes, const V& value) const {
    if (kHasBytes && lanes.step != Whole::kAlone) {
      held.items[lanes.step == Whole::kSecondOfTwo] =
          math::same_bits<cuda::Bits<T, kWidth>>(cuda::converted<T>(value.lanes));
      return lanes.step == Whole::kSecondOfTwo ? held.write(first + i - kWidth) : void();
    }
    elements.visit([&](auto zero) {
      cuda::converted<decltype(zero)>(value.lanes).write(first + i * sizeof(zero));
    });
  }

  template <typename V>
  OPWRIGHT_DEVICE void store(int64_t i, Some lanes, const V& value) const {
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) {
      if (lanes.has(lane)) {
        elements.write(first + (i + lane) * stride, value[lane]);
      }
    }
  }

 private:
  template <typename Stored>
  OPWRIGHT_DEVICE static Value value_of(const cuda::Bits<Stored, kWidth>& bits) {
    const Aligned<Lane, kWidth> wide = cuda::unpacked<Lane, Stored, kWidth>(bits);
    return Value::made([&](int lane) { return wide.items[lane]; });
  }
};

// Two lines of floats whose elements alternate, as in a dim `d*pair`.
template <typename Single>
struct Pairs {
  using Value = typename Single::Value;
  static constexpr int kWidth = Single::kWidth;
  static constexpr bool kHasBytes = false;

  Single even, odd;
  bool is_dense;

  OPWRIGHT_DEVICE bool takes_two_packs() const { return true; }

  OPWRIGHT_DEVICE Pack<Value, 2> load(int64_t i, Whole) const {
    if (C10_UNLIKELY(even.is_repeated)) {
      return Pack<Value, 2>::made([&](int phase) { return (phase ? odd : even).load(i, Whole{}); });
    }
    const Value low = even.load(2 * i, Whole{}), high = even.load(2 * i + kWidth, Whole{});
    return Pack<Value, 2>::made([&](int phase) {
      return Value::made(
          [&](int lane) { return (2 * lane < kWidth ? low : high)[2 * lane % kWidth + phase]; });
    });
  }

  OPWRIGHT_DEVICE Pack<Value, 2> load(int64_t i, Some lanes) const {
    return Pack<Value, 2>::made([&](int phase) { return (phase ? odd : even).load(i, lanes); });
  }

  template <typename V>
  OPWRIGHT_DEVICE void store(int64_t i, Whole, const V& a, const V& b) const {
    OPWRIGHT_UNROLL
    for (int start = 0; start < 2 * kWidth; start += kWidth) {
      const auto mixed = [&](int lane) { return (lane % 2 ? b : a)[(start + lane) / 2]; };
      even.store(2 * i + start, Whole{}, V::made(mixed));
    }
  }

  template <typename V>
  OPWRIGHT_DEVICE void store(int64_t i, Some lanes, const V& a, const V& b) const {
    even.store(i, lanes, a);
    odd.store(i, lanes, b);
  }
};

}  // namespace opwright::tensor
