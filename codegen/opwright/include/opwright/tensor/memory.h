// How a tensor formula reads and writes its tensors, whatever their strides and dtypes are.
#pragma once

#include <opwright/tensor/abi.h>
#include <opwright/tensor/lanes.h>

#include <array>

namespace opwright::tensor {

// Copies the first `count` of `kCount` elements, and touches no memory beyond them. A load gets
// zeros for the others.
template <int kCount, bool kIsLoad, typename T>
C10_ALWAYS_INLINE void copy_some(T* target, const T* source, int64_t count) {
  constexpr int kBytes = kCount * sizeof(T);
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (kBytes == 64 || kBytes == 32) {
    const uint64_t mask = ~uint64_t{0} >> (64 - count * sizeof(T));
    if constexpr (kBytes == 64 && kIsLoad) {
      return _mm512_storeu_si512(target, _mm512_maskz_loadu_epi8(mask, source));
    } else if constexpr (kBytes == 64) {
      return _mm512_mask_storeu_epi8(target, mask, _mm512_loadu_si512(source));
    } else if constexpr (kIsLoad) {
      return _mm256_storeu_epi8(target, _mm256_maskz_loadu_epi8(mask, source));
    } else {
      return _mm256_mask_storeu_epi8(target, mask, _mm256_loadu_epi8(source));
    }
  }
#elif defined(CPU_CAPABILITY_AVX2)
  if constexpr (kBytes == 32 && sizeof(T) >= 4 && kIsLoad) {
    const __m256i mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(count * sizeof(T)),
                                            _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    return _mm256_storeu_ps(reinterpret_cast<float*>(target),
                            _mm256_maskload_ps(reinterpret_cast<const float*>(source), mask));
  }
#endif
  if (count == kCount) {
    std::memcpy(static_cast<void*>(target), source, kBytes);
    return;
  }
  if constexpr (kIsLoad) {
    std::memset(static_cast<void*>(target), 0, kBytes);
  }
  for (int lane = 0; lane < kCount - 1 && lane < count; ++lane) {
    target[lane] = source[lane];
  }
}

// How elements of type T become the lanes of a value, and back.
template <typename Real, typename T>
struct Elements {
  static constexpr bool kIsBool = std::is_same_v<T, bool>;
  static constexpr bool kIsInteger = std::is_integral_v<T> && !kIsBool;
  using Value = std::conditional_t<kIsInteger, Longs<Real>, Floats<Real>>;
  using Lane = typename Value::value_type;

  template <typename From>
  C10_ALWAYS_INLINE static Value load(const From* source) {
    if constexpr (kIsInteger) {
      return Value::load(source);
    } else if constexpr (std::is_same_v<From, bool>) {
      return load(reinterpret_cast<const uint8_t*>(source));
    } else {
      const Value value = math::load_as<Value>(source);
      return kIsBool ? value != Value(0) : value;
    }
  }

  template <typename To>
  C10_ALWAYS_INLINE static void store(To* target, const Floats<Real>& value) {
    math::store_as(target, kIsBool ? value & Floats<Real>(1) : value);
  }

  template <typename To>
  C10_ALWAYS_INLINE static void store(To* target, const Longs<Real>& value) {
    value.store(target);
  }

  C10_ALWAYS_INLINE static Value load_some(const T* source, int64_t count) {
    T elements[kLanes<Real>];
    copy_some<kLanes<Real>, true>(elements, source, count);
    return load(elements);
  }

  template <typename V>
  C10_ALWAYS_INLINE static void store_some(T* target, int64_t count, const V& value) {
    T elements[kLanes<Real>];
    store(elements, value);
    copy_some<kLanes<Real>, false>(target, elements, count);
  }

  // These two serve any stride and any dtype.
  __attribute__((noinline)) static void read(Lane* lanes, const Axis& axis, char* first,
                                             int64_t count) {
    if constexpr (std::is_same_v<T, float> && std::is_same_v<Real, float>) {
      using Usual = c10::BFloat16;  // for a large tensor whose dtypes are `[x, accumulate]`
      if (axis.dtype == kDType<Usual> && axis.stride == sizeof(Usual) && count == kLanes<Real>) {
        return math::load_as<Value>(reinterpret_cast<const Usual*>(first)).store(lanes);
      }
    }
    if (axis.convert) {
      return axis.convert({lanes, sizeof(Lane), kDType<Lane>}, {first, axis.stride, axis.dtype},
                          count);
    }
    for (int64_t lane = 0; lane < count; ++lane) {
      lanes[lane] = cast<Lane>(*reinterpret_cast<const T*>(first + lane * axis.stride));
    }
  }

  __attribute__((noinline)) static void write(Lane* lanes, const Axis& axis, char* first,
                                              int64_t count) {
    if (axis.convert) {
      return axis.convert({first, axis.stride, axis.dtype}, {lanes, sizeof(Lane), kDType<Lane>},
                          count);
    }
    for (int64_t lane = 0; lane < count; ++lane) {
      *reinterpret_cast<T*>(first + lane * axis.stride) = cast<T>(lanes[lane]);
    }
  }
};

// The offset of a position along a `...` whose dims do not join.
__attribute__((noinline, pure)) inline int64_t offset_in_dims(const Axis& axis, int64_t position) {
  int64_t offset = 0;
  for (const Dim* dim = axis.dims; dim != axis.dims + axis.num_dims - 1; ++dim) {
    offset += position % dim->size * dim->stride;
    position /= dim->size;
  }
  return offset + position * axis.dims[axis.num_dims - 1].stride;
}

// The elements of a tensor along one axis.
template <typename Real, typename T>
struct Line {
  using As = Elements<Real, T>;
  using Value = typename As::Value;
  using Lane = typename As::Lane;

  char* first;
  const Axis* axis;
  bool is_dense;

  C10_ALWAYS_INLINE T* at(int64_t i) const { return reinterpret_cast<T*>(first) + i; }
  C10_ALWAYS_INLINE void prefetch(int64_t i) const { __builtin_prefetch(at(i)); }

  C10_ALWAYS_INLINE void look_ahead(int64_t i, Whole) const { math::look_ahead(at(i)); }
  C10_ALWAYS_INLINE void look_ahead(int64_t i, Second) const {
    if constexpr (kLanes<Real> * sizeof(T) >= 64) {  // or else the first has asked for this line
      math::look_ahead(at(i));
    }
  }

  C10_ALWAYS_INLINE Value load(int64_t i, Whole) const { return As::load(at(i)); }

  C10_ALWAYS_INLINE Value load(int64_t i, Some lanes) const {
    return As::load_some(at(i), lanes.count);
  }

  C10_ALWAYS_INLINE Value load(int64_t i, Scattered lanes) const {
    if (C10_LIKELY(is_dense)) {
      return As::load_some(at(i), lanes.count);
    }
    Lane values[kLanes<Real>];
    transfer<As::read>(first, *axis, values, i, lanes.count);
    return As::load(values);
  }

  template <typename V>
  C10_ALWAYS_INLINE void store(int64_t i, Whole, const V& value) const {
    As::store(at(i), value);
  }

  template <typename V>
  C10_ALWAYS_INLINE void store(int64_t i, Some lanes, const V& value) const {
    As::store_some(at(i), lanes.count, value);
  }

  template <typename V>
  C10_ALWAYS_INLINE void store(int64_t i, Scattered lanes, const V& value) const {
    if (C10_LIKELY(is_dense)) {
      return As::store_some(at(i), lanes.count, value);
    }
    Lane values[kLanes<Real>];
    As::store(values, value);
    transfer<As::write>(first, *axis, values, i, lanes.count);
  }

 private:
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

// Two lines of floats whose elements alternate, as in a dim `d*pair`.
template <typename Real, typename T>
struct Pairs {
  using As = Elements<Real, T>;
  using Value = Floats<Real>;
  static constexpr int64_t kWidth = kLanes<Real>;

  // The line of the first of each pair. The axis after its own is that of the pair.
  Line<Real, T> even;
  bool is_dense;

  C10_ALWAYS_INLINE void look_ahead(int64_t i, Whole) const {
    even.look_ahead(2 * i, Whole{});
    even.look_ahead(2 * i + kWidth, Second{});
  }

  C10_ALWAYS_INLINE std::array<Value, 2> load(int64_t i, Whole) const {
    return parted(even.load(2 * i, Whole{}), even.load(2 * i + kWidth, Whole{}));
  }

  C10_ALWAYS_INLINE std::array<Value, 2> load(int64_t i, Scattered lanes) const {
    return {even.load(i, lanes), odd().load(i, lanes)};
  }

  C10_ALWAYS_INLINE std::array<Value, 2> load(int64_t i, Some lanes) const {
    const int64_t rest = 2 * lanes.count - kWidth;
    return parted(As::load_some(even.at(2 * i), std::min(2 * lanes.count, kWidth)),
                  rest > 0 ? As::load_some(even.at(2 * i + kWidth), rest) : Value(0));
  }

  C10_ALWAYS_INLINE void store(int64_t i, Whole, Value a, Value b) const {
    even.store(2 * i, Whole{}, mixed<Interleaved<0>>(a, b));
    even.store(2 * i + kWidth, Whole{}, mixed<Interleaved<1>>(a, b));
  }

  C10_ALWAYS_INLINE void store(int64_t i, Scattered lanes, Value a, Value b) const {
    even.store(i, lanes, a);
    odd().store(i, lanes, b);
  }

  C10_ALWAYS_INLINE void store(int64_t i, Some lanes, Value a, Value b) const {
    As::store_some(even.at(2 * i), std::min(2 * lanes.count, kWidth), mixed<Interleaved<0>>(a, b));
    if (const int64_t rest = 2 * lanes.count - kWidth; rest > 0) {
      As::store_some(even.at(2 * i + kWidth), rest, mixed<Interleaved<1>>(a, b));
    }
  }

 private:
  C10_ALWAYS_INLINE Line<Real, T> odd() const {
    return {even.first + even.axis[1].stride, even.axis, even.is_dense};
  }

  template <typename Order>
  C10_ALWAYS_INLINE static Value mixed(Value a, Value b) {
    using Bits = Native<Real, kWidth>;
    return same_bits<Value>(shuffled<Order>(same_bits<Bits>(a), same_bits<Bits>(b)));
  }

  C10_ALWAYS_INLINE static std::array<Value, 2> parted(Value low, Value high) {
    return {mixed<EverySecond<0>>(low, high), mixed<EverySecond<1>>(low, high)};
  }
};

template <typename... Lines>
C10_ALWAYS_INLINE bool are_dense(const Lines&... lines) {
  return (true & ... & lines.is_dense);
}

// For the lines that come from main memory. It would only slow a loop down for the others.
template <typename Lanes, typename... Lines>
C10_ALWAYS_INLINE void look_ahead(int64_t i, Lanes lanes, const Lines&... lines) {
  if constexpr (std::is_base_of_v<Whole, Lanes>) {
    (lines.look_ahead(i, lanes), ...);
  }
}

// Among the positions in a tensor, it marks the axis that a line runs along.
struct Along {};
inline constexpr Along kAlong;

// A tensor with `kAxes` axes, of which `...` is number `kRest`. Its functions take a position for
// each axis: an int64, or a vector that has one for each lane.
template <typename Real, typename T, int kAxes, int kRest = -1>
class Tensor {
  using As = Elements<Real, T>;
  using Value = typename As::Value;
  using Lane = typename As::Lane;

 public:
  C10_ALWAYS_INLINE explicit Tensor(Strided given) : data_(given.data), axes_(given.axes) {
    for (int axis = 0; axis < kAxes; ++axis) {
      strides_[axis] = axes_[axis].stride;
      is_dense_[axis] = axes_[axis].is_dense;
    }
    is_joined_ = kRest < 0 || axes_[kRest].dims == nullptr;
  }

  bool is_wanted() const { return data_ != nullptr; }

  // Whether the line along the axis after `axis` runs on into that of the next position.
  bool continues(int axis, int64_t outer_size, int64_t inner_size) const {
    const bool is_absent = strides_[axis + 1] == 0 && is_dense_[axis + 1];
    return strides_[axis] == inner_size * strides_[axis + 1] &&
           (!is_absent || outer_size * inner_size <= kMostDenseZeros);
  }

  template <typename... At>
  C10_ALWAYS_INLINE T* address(const At&... at) const {
    return reinterpret_cast<T*>(find(0, at...));
  }

  template <typename... At>
  C10_ALWAYS_INLINE Line<Real, T> line(const At&... at) const {
    return {find(0, at...), axes_ + along<At...>(), is_dense_[along<At...>()]};
  }

  // `at` lacks the last axis, which has two positions.
  template <typename... At>
  C10_ALWAYS_INLINE Pairs<Real, T> pairs(const At&... at) const {
    const bool is_joined = kRest != kAxes - 2 || is_joined_;
    return {line(at..., 0),
            is_dense_[kAxes - 1] && strides_[kAxes - 2] == 2 * sizeof(T) && is_joined};
  }

  // One element, in all lanes.
  template <typename... At>
  C10_ALWAYS_INLINE Value at(const At&... at) const {
    const Value value(element(find(0, at...)));
    if constexpr (As::kIsBool) {
      return value != Value(0);
    } else {
      return value;
    }
  }

  template <typename V, typename... At>
  C10_ALWAYS_INLINE void set(const V& value, const At&... at) const {
    if (C10_LIKELY(!axes_->convert)) {
      T elements[kLanes<Real>];
      As::store(elements, value);
      *address(at...) = elements[0];
    } else {
      Lane values[kLanes<Real>];
      As::store(values, value);
      As::write(values, *axes_, find(0, at...), 1);
    }
  }

  template <typename Lanes, typename... At>
  C10_ALWAYS_INLINE Value gather(Lanes lanes, const At&... at) const {
    Lane values[kLanes<Real>] = {};
#pragma GCC unroll 1
    for (int lane = 0; lane < count_of<Real>(lanes); ++lane) {
      values[lane] = element(find(lane, at...));
    }
    return As::load(values);
  }

 protected:
  template <typename... At>
  static constexpr int along() {
    int axis = 0;
    ((std::is_same_v<At, Along> || (++axis, false)) || ...);
    return axis;
  }

  C10_ALWAYS_INLINE static int64_t in_lane(int64_t position, int) { return position; }
  C10_ALWAYS_INLINE static int64_t in_lane(Along, int) { return 0; }
  C10_ALWAYS_INLINE static int64_t in_lane(const Longs<Real>& at, int lane) { return at[lane]; }

  template <typename... At>
  C10_ALWAYS_INLINE char* find([[maybe_unused]] int lane, const At&... at) const {
    static_assert(sizeof...(At) == kAxes);
    int axis = 0;
    char* place = data_;
    ((place += offset(axis++, in_lane(at, lane))), ...);
    return place;
  }

  C10_ALWAYS_INLINE int64_t offset(int axis, int64_t position) const {
    return axis == kRest && C10_UNLIKELY(!is_joined_) ? offset_in_dims(axes_[axis], position)
                                                      : position * strides_[axis];
  }

  C10_ALWAYS_INLINE Lane element(char* place) const {
    if (C10_LIKELY(!axes_->convert)) {
      return cast<Lane>(*reinterpret_cast<const T*>(place));
    }
    Lane value;
    As::read(&value, *axes_, place, 1);
    return value;
  }

  char* data_;
  const Axis* axes_;
  // Copies, which the compiler can keep in registers across the stores of a loop.
  std::array<int64_t, kAxes> strides_;
  std::array<bool, kAxes> is_dense_;
  bool is_joined_;
};

}  // namespace opwright::tensor
