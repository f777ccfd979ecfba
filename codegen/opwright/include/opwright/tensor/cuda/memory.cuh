// How a tensor formula reads and writes memory on a GPU. The runtime gives each tensor the dtype
// that the kernel declares, and one stride for each axis. An absent tensor has no data, and is
// zero.
#pragma once

#include <opwright/tensor/abi.h>
#include <opwright/cuda_access.cuh>
#include <opwright/tensor/cuda/bits.cuh>
#include <opwright/tensor/cuda/teams.cuh>

namespace opwright::tensor {

using cuda::Aligned;

// How elements of type T become the lanes of a value, and back.
template <typename Real, typename T>
struct Elements {
  using Lane = std::conditional_t<std::is_same_v<T, bool>, bool,
                                  std::conditional_t<std::is_integral_v<T>, int64_t, Real>>;
  using Value = Pack<Lane, kLanes<Real>>;

  template <typename From>
  OPWRIGHT_DEVICE static T stored(From lane) {
    // As in torch, a float becomes a short integer by way of a longer one.
    constexpr bool kIsShort = std::is_same_v<Lane, int64_t> && sizeof(T) <= 2;
    return cast<T>(static_cast<std::conditional_t<kIsShort, int64_t, From>>(lane));
  }
};

// The elements of a tensor along one axis.
template <typename Real, typename T>
struct Line {
  using As = Elements<Real, T>;
  using Value = typename As::Value;
  using Lane = typename As::Lane;
  using Dense = Aligned<T, kLanes<Real>>;

  T* first;
  int64_t stride;
  bool is_dense;

  OPWRIGHT_DEVICE Value load(int64_t i, Whole) const {
    const Dense dense = first ? Dense::read(first + i) : Dense{};
    return Value::made([&](int lane) { return cast<Lane>(dense.items[lane]); });
  }

  OPWRIGHT_DEVICE Value load(int64_t i, Some lanes) const {
    return Value::made([&](int lane) {
      return first && lanes.has(lane) ? cast<Lane>(first[(i + lane) * stride]) : Lane(0);
    });
  }

  template <typename V>
  OPWRIGHT_DEVICE void store(int64_t i, Whole, const V& value) const {
    Dense dense;
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      dense.items[lane] = As::stored(value[lane]);
    }
    dense.write(first + i);
  }

  template <typename V>
  OPWRIGHT_DEVICE void store(int64_t i, Some lanes, const V& value) const {
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      if (lanes.has(lane)) {
        first[(i + lane) * stride] = As::stored(value[lane]);
      }
    }
  }
};

// Two lines of floats whose elements alternate, as in a dim `d*pair`.
template <typename Real, typename T>
struct Pairs {
  using Value = Floats<Real>;
  static constexpr int kWidth = kLanes<Real>;

  Line<Real, T> even, odd;
  bool is_dense;

  OPWRIGHT_DEVICE Pack<Value, 2> load(int64_t i, Whole all) const {
    const Value low = even.load(2 * i, all), high = even.load(2 * i + kWidth, all);
    return Pack<Value, 2>::made([&](int phase) {
      return Value::made(
          [&](int lane) { return (2 * lane < kWidth ? low : high)[2 * lane % kWidth + phase]; });
    });
  }

  OPWRIGHT_DEVICE Pack<Value, 2> load(int64_t i, Some lanes) const {
    return Pack<Value, 2>::made([&](int phase) { return (phase ? odd : even).load(i, lanes); });
  }

  OPWRIGHT_DEVICE void store(int64_t i, Whole all, const Value& a, const Value& b) const {
    OPWRIGHT_UNROLL
    for (int start = 0; start < 2 * kWidth; start += kWidth) {
      const auto mixed = [&](int lane) { return (lane % 2 ? b : a)[(start + lane) / 2]; };
      even.store(2 * i + start, all, Value::made(mixed));
    }
  }

  OPWRIGHT_DEVICE void store(int64_t i, Some lanes, const Value& a, const Value& b) const {
    even.store(i, lanes, a);
    odd.store(i, lanes, b);
  }
};

template <typename... Lines>
OPWRIGHT_DEVICE bool are_dense(const Lines&... lines) {
  return (true & ... & lines.is_dense);
}

// Among the positions in a tensor, it marks the axis that a line runs along.
enum Along { kAlong };

// Its functions take a position for each axis: an int64, or a pack that has one for each lane.
template <typename Real, typename T, int kAxes>
class Tensor {
  using As = Elements<Real, T>;
  using Value = typename As::Value;
  using Lane = typename As::Lane;

 public:
  Tensor() = default;

  explicit Tensor(Strided given) : data_(reinterpret_cast<T*>(given.data)) {
    for (int axis = 0; axis < kAxes; ++axis) {
      strides_[axis] = given.axes[axis].stride / int64_t{sizeof(T)};
    }
  }

  bool is_wanted() const { return data_ != nullptr; }

  // Whether it is an output that is written in place of this argument.
  template <typename Argument>
  bool is_at(const Argument& argument) const {
    return static_cast<const void*>(data_) == argument.origin();
  }
  const void* origin() const { return data_; }

  // Whether the line along the axis after `axis` runs on into that of the next position.
  bool continues(int axis, int64_t /*outer_size*/, int64_t inner_size) const {
    return strides_[axis] == inner_size * strides_[axis + 1];
  }

  template <typename... At>
  OPWRIGHT_DEVICE T* address(const At&... at) const {
    return find(0, at...);
  }

  template <typename... At>
  OPWRIGHT_DEVICE Line<Real, T> line(const At&... at) const {
    T* const first = find(0, at...);
    constexpr int kAxis = along<At...>();
    const int64_t stride = strides_[kAxis];
    return {first, stride, !data_ || (stride == 1 && Line<Real, T>::Dense::fits(first))};
  }

  // `at` lacks the last axis, which has two positions.
  template <typename... At>
  OPWRIGHT_DEVICE Pairs<Real, T> pairs(const At&... at) const {
    const Line<Real, T> even = line(at..., int64_t{0});
    const bool alternates = even.stride == 2 && strides_[kAxes - 1] == 1;
    return {even, line(at..., int64_t{1}),
            !data_ || (alternates && Line<Real, T>::Dense::fits(even.first))};
  }

  // One element, in all lanes.
  template <typename... At>
  OPWRIGHT_DEVICE Value at(const At&... at) const {
    return Value(data_ ? cast<Lane>(*find(0, at...)) : Lane(0));
  }

  template <typename V, typename... At>
  OPWRIGHT_DEVICE void set(const V& value, const At&... at) const {
    if (team::leads()) {
      *find(0, at...) = As::stored(value[0]);
    }
  }

  template <typename Lanes, typename... At>
  OPWRIGHT_DEVICE Value gather(Lanes lanes, const At&... at) const {
    return Value::made([&](int lane) {
      return data_ && lanes.has(lane) ? cast<Lane>(*find(lane, at...)) : Lane(0);
    });
  }

 protected:
  T* data_ = nullptr;
  int64_t strides_[kAxes + (kAxes == 0)] = {};

  template <typename... At>
  OPWRIGHT_DEVICE static constexpr int along() {
    constexpr bool kMarks[] = {std::is_same_v<At, Along>...};
    int axis = 0;
    while (!kMarks[axis]) {
      ++axis;
    }
    return axis;
  }

  OPWRIGHT_DEVICE static int64_t in_lane(int64_t position, int) { return position; }
  OPWRIGHT_DEVICE static int64_t in_lane(const Longs<Real>& at, int lane) { return at[lane]; }

  // The strides of an absent tensor are 0, so that its places are null too.
  template <typename... At>
  OPWRIGHT_DEVICE T* find([[maybe_unused]] int lane, const At&... at) const {
    static_assert(sizeof...(At) == kAxes);
    [[maybe_unused]] int axis = 0;
    T* place = data_;
    ((place += in_lane(at, lane) * strides_[axis++]), ...);
    return place;
  }
};

// Holds a result that a kernel reads again, with its last axis fastest. An empty axis has room for
// one position, since an index that is not used is still read. If its stage is skipped, it is
// absent.
template <typename Real, typename T, int kAxes, bool kHasErrors = false>
class Temporary : public Tensor<Real, T, kAxes> {
 public:
  // For a result that later stages read.
  template <typename... Sizes>
  void allocate(const Device& device, Sizes... sizes) {
    allocate_for(device, 1, sizes...);
  }

  // For a result that lives no longer than a row. Each team has its own.
  template <typename... Sizes>
  void allocate_for_teams(const Device& device, const Grid& grid, Sizes... sizes) {
    allocate_for(device, grid.teams, sizes...);
  }

  T* data() const { return this->data_; }

  // It waits until no thread reads what the last row left.
  OPWRIGHT_DEVICE Temporary of_team() const {
    team::barrier();
    Temporary own = *this;
    own.data_ += team::number() * count_;
    return own;
  }

 protected:
  template <typename... Sizes>
  void allocate_for(const Device& device, int64_t teams, Sizes... sizes) {
    const int64_t listed[] = {sizes..., 0};
    count_ = 1;
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      this->strides_[axis] = std::exchange(count_, count_ * std::max<int64_t>(listed[axis], 1));
    }
    // Whole packs, so that the errors of a scatter are aligned as its sums are.
    gap_ = (teams * count_ + kLanes<Real> - 1) / kLanes<Real> * kLanes<Real>;
    const int64_t elements = kHasErrors ? 2 * gap_ : teams * count_;
    this->data_ = static_cast<T*>(device.allocate(elements * sizeof(T)));
  }

  int64_t count_ = 0, gap_ = 0;
};

}  // namespace opwright::tensor
