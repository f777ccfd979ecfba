// How a tensor formula reads and writes its tensors, whatever their strides and dtypes are.
#pragma once

#include <opwright/tensor/lines.h>

namespace opwright::tensor {

// Among the positions in a tensor, it marks the axis that a line runs along.
struct Along {};
inline constexpr Along kAlong;

// A tensor with `kAxes` axes, of which `...` is number `kRest`. Its functions take a position for
// each axis: an int64, or a vector that has one for each lane. Its lines may also be dense if it
// has one of the types `Others`.
template <typename Real, typename T, int kAxes, int kRest = -1, typename... Others>
class Tensor {
  using As = Elements<Real, T>;
  using Value = typename As::Value;
  using Lane = typename As::Lane;
  using OwnLine = Line<Real, T, Others...>;

 public:
  C10_ALWAYS_INLINE explicit Tensor(Strided given) : data_(given.data), axes_(given.axes) {
    for (int axis = 0; axis < kAxes; ++axis) {
      strides_[axis] = axes_[axis].stride;
      is_dense_[axis] =
          axes_[axis].is_dense ||
          (((axes_->dtype == kDType<Others> && strides_[axis] == sizeof(Others)) || ...) &&
           !axes_[axis].dims);
    }
    is_joined_ = kRest < 0 || axes_[kRest].dims == nullptr;
  }

  bool is_wanted() const { return data_ != nullptr; }

  // Whether it is an output that is written in place of this argument.
  template <typename Argument>
  bool is_at(const Argument& argument) const {
    return static_cast<const void*>(data_) == argument.origin();
  }
  const void* origin() const { return data_; }

  // The same memory, with its positions along one axis counted from `first`.
  C10_ALWAYS_INLINE Tensor from(int axis, int64_t first) const {
    Tensor moved = *this;
    moved.data_ -= first * strides_[axis];
    return moved;
  }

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
  C10_ALWAYS_INLINE OwnLine line(const At&... at) const {
    constexpr int kAxis = along<At...>();
    return {find(0, at...), axes_ + kAxis, strides_[kAxis], axes_->dtype, is_dense_[kAxis]};
  }

  // What a loop along this line looks ahead from. If short lines lie far apart along the axis
  // `kRow`, it then asks for one that it will reach in a few turns along that axis.
  template <int kRow, typename... At>
  C10_ALWAYS_INLINE OwnLine lookout(int64_t length, const At&... at) const {
    const int64_t bytes = length * sizeof(T), stride = strides_[kRow];
    const bool is_apart = stride >= 1024 && stride >= 2 * bytes && bytes < math::kPageBytes;
    OwnLine moved = line(at...);
    moved.first += is_apart ? (bytes <= 512 ? 8 : 2) * stride - math::kLookAhead : 0;
    return moved;
  }

  // `at` lacks the last axis, which has `kCount` positions.
  template <int kCount = 2, typename... At>
  C10_ALWAYS_INLINE Interlaced<OwnLine, kCount> pairs(const At&... at) const {
    const int64_t bytes = strides_[kAxes - 1] ? strides_[kAxes - 1] : sizeof(T);  // 0 if absent
    const bool is_joined = kRest != kAxes - 2 || is_joined_;
    return {is_dense_[kAxes - 1] && strides_[kAxes - 2] == kCount * bytes && is_joined,
            line(at..., 0)};
  }

  // One element, in all lanes.
  template <typename... At>
  C10_ALWAYS_INLINE Value at(const At&... at) const {
    const Value value(As::one(*axes_, find(0, at...)));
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
    if constexpr (!std::is_same_v<Lanes, Scattered>) {
      if (C10_LIKELY(!axes_->convert)) {
        return As::load_each([&](int lane)
                                 OPWRIGHT_STEP { return find(lane, in_use(at, lanes)...); });
      }
    }
    Lane values[kLanes<Real>] = {};
#pragma GCC unroll 1
    for (int lane = 0; lane < count_of<Real>(lanes); ++lane) {
      values[lane] = As::one(*axes_, find(lane, at...));
    }
    return As::load(values);
  }

  // The same for floats that all lie at `wanted` in one line of this `size`, and seldom far apart.
  // One vector of memory then holds them all.
  template <typename Lanes, typename... At>
  C10_ALWAYS_INLINE Value gather_near(Lanes lanes, const OwnLine& own, int64_t size,
                                      const Longs<Real>& wanted, const At&... at) const {
    if constexpr (std::is_base_of_v<Whole, Lanes>) {
      constexpr int kWidth = kLanes<Real>;
      const int64_t first = std::min(std::min(wanted[0], wanted[kWidth - 1]), size - kWidth);
      const Longs<Real> distance = wanted - Longs<Real>(first);
      if (C10_LIKELY(own.is_dense && first >= 0 && are_zero(distance & Longs<Real>(-kWidth)))) {
        return permuted(own.load(first, Whole{}), Ints<Real>(distance));
      }
    }
    return gather(lanes, at...);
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
  template <typename Int>
  C10_ALWAYS_INLINE static int64_t in_lane(const Integers<Real, Int>& at, int lane) {
    return at[lane];
  }

  // The spare lanes read position 0.
  template <typename At, typename Lanes>
  C10_ALWAYS_INLINE static At in_use(const At& at, Lanes lanes) {
    if constexpr (std::is_integral_v<At>) {
      return at;
    } else {
      return padded(at, lanes, 0);
    }
  }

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

  char* data_;
  const Axis* axes_;
  // Copies, which the compiler can keep in registers across the stores of a loop.
  std::array<int64_t, kAxes> strides_;
  std::array<bool, kAxes> is_dense_;
  bool is_joined_;
};

}  // namespace opwright::tensor
