// The elements of a tensor along the axis that a loop's vectors run along.
#pragma once

#include <opwright/look_ahead.h>
#include <opwright/tensor/elements.h>

#include <array>

namespace opwright::tensor {

// The offset of a position along a `...` whose dims do not join.
__attribute__((noinline, pure)) inline int64_t offset_in_dims(const Axis& axis, int64_t position) {
  int64_t offset = 0;
  for (const Dim* dim = axis.dims; dim != axis.dims + axis.num_dims - 1; ++dim) {
    offset += position % dim->size * dim->stride;
    position /= dim->size;
  }
  return offset + position * axis.dims[axis.num_dims - 1].stride;
}

template <typename Line>
struct Shifted;
template <typename Line>
struct Stepped;

// Its elements have the type T, or one of `Others`. The same branch is then taken in every turn,
// which costs next to nothing.
template <typename Real, typename T, typename... Others>
struct Line {
  using As = Elements<Real, T>;
  using Value = typename As::Value;
  using Lane = typename As::Lane;
  static constexpr int64_t kWidth = kLanes<Real>;

  char* first;
  const Axis* axis;
  int64_t stride;
  c10::ScalarType dtype;
  bool is_dense;

  C10_ALWAYS_INLINE bool is_plain() const { return is_dense || !(axis->convert || axis->dims); }

  C10_ALWAYS_INLINE Shifted<Line> shifted(int64_t offset, int64_t size) const {
    return {*this, offset, size, is_dense};
  }

  C10_ALWAYS_INLINE Stepped<Line> shifted(int64_t offset, int64_t size, int64_t step) const {
    return {shifted(offset, size), step};
  }

  template <typename Lanes>
  C10_ALWAYS_INLINE void prefetch(int64_t i, Lanes) const {
    if constexpr (kStartsLine<Lanes>) {
      __builtin_prefetch(address(i));
    }
    if constexpr (std::is_same_v<Lanes, Some>) {  // a masked load waits for its spare lanes too
      __builtin_prefetch(address(i + kWidth - 1));
    }
  }

  C10_ALWAYS_INLINE void look_ahead(int64_t i, Whole) const { math::look_ahead(address(i)); }
  C10_ALWAYS_INLINE void look_ahead(int64_t i, Spaced) const {
    math::look_ahead(first + i * stride);
  }
  C10_ALWAYS_INLINE void look_ahead(int64_t i, Second) const {
    if constexpr (kStartsLine<Second>) {
      math::look_ahead(address(i));
    }
  }

  C10_ALWAYS_INLINE Value load(int64_t i, Whole) const {
    return typed<Others...>([=](auto* data) OPWRIGHT_STEP { return As::load(data + i); });
  }

  C10_ALWAYS_INLINE Value load(int64_t i, Spaced) const {
    return is_dense ? load(i, Whole{}) : As::load_spaced(first + i * stride, stride);
  }

  // Elements that lie `step` positions apart, in a plain line.
  C10_ALWAYS_INLINE Value load_apart(int64_t i, int64_t step) const {
    return typed<Others...>([=](auto* data) OPWRIGHT_STEP {
      using Own = std::remove_pointer_t<decltype(data)>;
      return As::template load_spaced<Own>(first + i * stride, stride * step);
    });
  }

  C10_ALWAYS_INLINE Value load(int64_t i, Some lanes) const {
    return typed<Others...>([=](auto* data)
                                OPWRIGHT_STEP { return As::load_some(data + i, lanes.count); });
  }

  C10_ALWAYS_INLINE Value load(int64_t i, Scattered lanes) const {
    if (C10_LIKELY(is_dense && (sizeof...(Others) == 0 || dtype == kDType<T>))) {
      return As::load_some(reinterpret_cast<T*>(first) + i, lanes.count);
    }
    return read(first, *axis, i, lanes.count);
  }

  template <typename V>
  C10_ALWAYS_INLINE void store(int64_t i, Whole, const V& value) const {
    typed<Others...>([&](auto* data) OPWRIGHT_STEP { As::store(data + i, value); });
  }

  template <typename V>
  C10_ALWAYS_INLINE void store(int64_t i, Spaced, const V& value) const {
    is_dense ? store(i, Whole{}, value) : As::store_spaced(first + i * stride, stride, value);
  }

  template <typename V>
  C10_ALWAYS_INLINE void store(int64_t i, Some lanes, const V& value) const {
    typed<Others...>([&](auto* data)
                         OPWRIGHT_STEP { As::store_some(data + i, lanes.count, value); });
  }

  template <typename V>
  C10_ALWAYS_INLINE void store(int64_t i, Scattered lanes, const V& value) const {
    if (C10_LIKELY(is_dense && (sizeof...(Others) == 0 || dtype == kDType<T>))) {
      return As::store_some(reinterpret_cast<T*>(first) + i, lanes.count, value);
    }
    Lane values[kWidth];
    As::store(values, value);
    transfer<As::write>(first, *axis, values, i, lanes.count);
  }

 private:
  // Two vectors may share a line of the cache, which only the first then asks for.
  template <typename Lanes>
  static constexpr bool kStartsLine = !std::is_base_of_v<Second, Lanes> || kWidth * sizeof(T) >= 64;

  // For a dense line.
  C10_ALWAYS_INLINE const char* address(int64_t i) const {
    return first + i * (sizeof...(Others) ? stride : sizeof(T));
  }

  // Calls `use` with a pointer of the type that the elements have.
  template <typename Next = T, typename... Rest, typename Use>
  C10_ALWAYS_INLINE auto typed(const Use& use) const {
    if constexpr (!std::is_same_v<Next, T>) {
      if (dtype == kDType<Next>) {
        return use(reinterpret_cast<Next*>(first));
      }
    }
    if constexpr (sizeof...(Rest) > 0) {
      return typed<Rest...>(use);
    } else {
      return use(reinterpret_cast<T*>(first));
    }
  }

  __attribute__((noinline)) static Value read(char* first, const Axis& axis, int64_t i,
                                              int64_t count) {
    if (count == kWidth && !(axis.convert || axis.dims)) {
      return As::load_spaced(first + i * axis.stride, axis.stride);
    }
    Lane values[kWidth];
    transfer<As::read>(first, axis, values, i, count);
    return As::load(values);
  }

  template <void (*kMove)(Lane*, const Axis&, char*, int64_t)>
  __attribute__((noinline)) static void transfer(char* first, const Axis& axis, Lane* values,
                                                 int64_t i, int64_t count) {
    for (int64_t lane = count; lane < kLanes<Real>; ++lane) {
      values[lane] = 0;
    }
    if (axis.dims == nullptr) {
      return kMove(values, axis, first + i * axis.stride, count);
    }
    for (int64_t lane = 0; lane < count; ++lane) {
      kMove(values + lane, axis, first + offset_in_dims(axis, i + lane), 1);
    }
  }
};

// Lines whose elements take turns, as in a dim `d*pair`. `kCount` is a power of two.
template <typename Line, int kCount>
struct Interlaced {
  using Value = typename Line::Value;
  static constexpr int64_t kWidth = Line::kWidth;

  // Beside `is_dense`, g++ would store the two flags apart and load them together, which stalls.
  bool takes_turns;
  // The first of the lines. The axis after its own is the one that counts them.
  Line line;
  // Eight lines need so many shuffles that it costs nothing to ask whether each is dense by itself.
  bool is_dense = takes_turns || (kCount == 8 && line.is_dense);

  C10_ALWAYS_INLINE bool is_plain() const { return is_dense; }

  C10_ALWAYS_INLINE void look_ahead(int64_t i, Whole) const {
    const Line all = whole();
    for (int part = 0; part < kCount; part += 2) {
      all.look_ahead(kCount * i + part * kWidth, Whole{});
      all.look_ahead(kCount * i + (part + 1) * kWidth, Second{});
    }
  }

  template <typename Lanes>
  C10_ALWAYS_INLINE std::array<Value, kCount> load(int64_t i, Lanes lanes) const {
    if constexpr (kCount == 2 && std::is_same_v<Line, tensor::Line<float, c10::BFloat16>> &&
                  std::is_base_of_v<Whole, Lanes> && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) {
      Native<uint32_t, kWidth> pairs;  // a bfloat16 is half a float, so this needs no shuffle
      std::memcpy(&pairs, line.first + 4 * i, sizeof(pairs));
      return {same_bits<Value>(pairs << 16), same_bits<Value>(pairs & 0xffff0000)};
    }
    std::array<Value, kCount> parts;
#pragma GCC unroll 8
    for (int part = 0; part < kCount; ++part) {
      if (are_apart(lanes)) {
        parts[part] = nth(part).load(i, alone(lanes));
      } else if constexpr (std::is_same_v<Lanes, Some>) {
        const Some own = share(lanes, part);
        parts[part] = own.count > 0 ? whole().load(kCount * i + part * kWidth, own) : Value(0);
      } else {
        parts[part] = whole().load(kCount * i + part * kWidth, Whole{});
      }
    }
    return are_apart(lanes) ? parts : dealt<true>(parts);
  }

  template <typename Lanes, typename V, typename... Later>
  C10_ALWAYS_INLINE void store(int64_t i, Lanes lanes, const V& value,
                               const Later&... later) const {
    using Own = std::conditional_t<(std::is_same_v<V, Later> && ...), V, Value>;
    const std::array<Own, kCount> given{Own(value), Own(later)...};
    const auto parts = are_apart(lanes) ? given : dealt<false>(given);
#pragma GCC unroll 8
    for (int part = 0; part < kCount; ++part) {
      if (are_apart(lanes)) {
        nth(part).store(i, alone(lanes), parts[part]);
      } else if constexpr (!std::is_same_v<Lanes, Some>) {
        whole().store(kCount * i + part * kWidth, Whole{}, parts[part]);
      } else if (const Some own = share(lanes, part); own.count > 0) {
        whole().store(kCount * i + part * kWidth, own, parts[part]);
      }
    }
  }

 private:
  template <typename Lanes>
  C10_ALWAYS_INLINE bool are_apart(Lanes) const {
    return std::is_same_v<Lanes, Scattered> || (kCount == 8 && !takes_turns);
  }

  // The lanes for one line. In a loop with `Spaced` lanes, these lines are dense all the same.
  template <typename Lanes>
  C10_ALWAYS_INLINE static auto alone(Lanes lanes) {
    return std::conditional_t<std::is_base_of_v<Whole, Lanes>, Whole, Lanes>(lanes);
  }

  C10_ALWAYS_INLINE Line nth(int part) const {
    return {line.first + part * line.axis[1].stride, line.axis, line.stride, line.dtype,
            line.is_dense};
  }

  // All the elements in the order of memory, if they are dense.
  C10_ALWAYS_INLINE Line whole() const {
    return {line.first, line.axis, line.stride / kCount, line.dtype, true};
  }

  C10_ALWAYS_INLINE static Some share(Some lanes, int part) {
    return {std::min(kCount * lanes.count - part * kWidth, kWidth)};
  }

  template <typename Order, typename V>
  C10_ALWAYS_INLINE static V mixed(const V& a, const V& b) {
    using Bits = Native<typename V::value_type, kWidth>;
    return same_bits<V>(shuffled<Order>(same_bits<Bits>(a), same_bits<Bits>(b)));
  }

  // Shuffles neighbours into the two halves of the array, or else the reverse.
  template <bool kParts, typename First, typename Other, int kRounds = 1, typename V>
  C10_ALWAYS_INLINE static std::array<V, kCount> round(const std::array<V, kCount>& given) {
    std::array<V, kCount> next;
#pragma GCC unroll 4
    for (int i = 0; i < kCount / 2; ++i) {
      const int near[] = {2 * i, 2 * i + 1}, far[] = {i, kCount / 2 + i};
      const int *from = kParts ? near : far, *to = kParts ? far : near;
      next[to[0]] = mixed<First>(given[from[0]], given[from[1]]);
      next[to[1]] = mixed<Other>(given[from[0]], given[from[1]]);
    }
    if constexpr (kRounds > 1) {
      return round<kParts, First, Other, kRounds / 2>(next);
    }
    return next;
  }

  // Deals the vectors of memory out to the lines, or collects them again. With AVX2, a shuffle
  // across the halves of a vector is slow, so one round does all of that.
  template <bool kIsLoad, typename V>
  C10_ALWAYS_INLINE static std::array<V, kCount> dealt(const std::array<V, kCount>& parts) {
    using First = std::conditional_t<kIsLoad, EverySecond<0>, Interleaved<0>>;
    using Other = std::conditional_t<kIsLoad, EverySecond<1>, Interleaved<1>>;
    if constexpr (sizeof(V) != 32) {
      return round<kIsLoad, First, Other, kCount / 2>(parts);
    } else if constexpr (kIsLoad) {
      return round<true, InHalves<First>, InHalves<Other>, kCount / 2>(
          round<false, Halves<0>, Halves<1>>(parts));
    } else {
      return round<true, Halves<0>, Halves<1>>(
          round<false, InHalves<First>, InHalves<Other>, kCount / 2>(parts));
    }
  }
};

template <typename... Lines>
C10_ALWAYS_INLINE bool are_dense(const Lines&... lines) {
  return (true & ... & lines.is_dense);
}

// Whether a loop with `Spaced` lanes can take them.
template <typename... Lines>
C10_ALWAYS_INLINE bool are_plain(const Lines&... lines) {
  return (true && ... && lines.is_plain());
}

// For the lines that come from main memory. It would only slow a loop down for the others.
template <typename Lanes, typename... Lines>
C10_ALWAYS_INLINE void look_ahead(int64_t i, Lanes lanes, const Lines&... lines) {
  if constexpr (std::is_base_of_v<Whole, Lanes>) {
    (lines.look_ahead(i, lanes), ...);
  } else if constexpr (std::is_same_v<Lanes, Some>) {  // a short row has no other lanes
    (lines.look_ahead(i, Whole{}), ...);
  }
}

}  // namespace opwright::tensor
