// The tensors and the buffers of a tensor formula on a GPU.
#pragma once

#include <opwright/tensor/cuda/lines.cuh>

namespace opwright::tensor {

// Among the positions in a tensor, it marks the axis that a line runs along.
enum Along { kAlong };

template <typename... At>
OPWRIGHT_DEVICE constexpr int axis_along() {
  constexpr bool kMarks[] = {std::is_same_v<At, Along>...};
  int axis = 0;
  while (!kMarks[axis]) {
    ++axis;
  }
  return axis;
}

// A `...` with two dims, of which the slower does not continue the faster.
struct Runs {
  Divisor length;
  int64_t jump = 0;  // the bytes that each run adds to the stride
};

// Its functions take a position for each axis: an int64, or a pack that has one for each lane.
// `kRest` is the place of a `...` that no line runs along.
template <typename Real, typename T, int kAxes, int kRest = -1, typename... Others>
class Tensor {
  using As = Elements<Real, T, Others...>;
  using Value = typename As::Value;
  using Lane = typename As::Lane;
  using Single = Line<Real, T, Others...>;

 public:
  static constexpr DeviceOperand kTakes{cuda::kDTypeBits<T, Others...>, kRest >= 0};

  Tensor() = default;

  explicit Tensor(Strided given)
      : data_(given.data), sample_stride_(given.sample_stride), elements_{given.axes[0].dtype} {
    for (int axis = 0; axis < kAxes; ++axis) {
      strides_[axis] = given.axes[axis].stride;
    }
    if constexpr (kRest >= 0) {
      if (const Dim* dims = given.axes[kRest].dims) {
        runs_ = {Divisor(dims[0].size), dims[1].stride - dims[0].size * dims[0].stride};
      }
    }
  }

  OPWRIGHT_INLINE bool is_wanted() const { return data_ != nullptr; }

  // Whether it is an output that is written in place of this argument.
  template <typename Argument>
  bool is_at(const Argument& argument) const {
    return data_ == argument.origin();
  }
  char* origin() const { return data_; }

  // Whether the line along the axis after `axis` runs on into that of the next position.
  bool continues(int axis, int64_t /*outer_size*/, int64_t inner_size) const {
    return strides_[axis] == inner_size * strides_[axis + 1];
  }

  template <typename... At>
  OPWRIGHT_DEVICE Single line(const At&... at) const {
    char* const first = find(0, at...);
    const int64_t stride = strides_[axis_along<At...>()];
    const bool is_dense = (stride == elements_.bytes()) & elements_.are_aligned(first);
    return {first, stride, bool(is_dense | (stride == 0)), stride == 0, elements_};
  }

  // `at` lacks the last axis, which has two positions.
  template <typename... At>
  OPWRIGHT_DEVICE Pairs<Single> pairs(const At&... at) const {
    const Single even = line(at..., int64_t{0});
    const int bytes = elements_.bytes();
    const bool alternates = even.stride == 2 * bytes && strides_[kAxes - 1] == bytes;
    return {even, line(at..., int64_t{1}),
            even.is_repeated || (alternates && elements_.are_aligned(even.first))};
  }

  // One element, in all lanes.
  template <typename... At>
  OPWRIGHT_DEVICE Value at(const At&... at) const {
    return Value(data_ ? elements_.read(find(0, at...)) : Lane(0));
  }

  template <typename V, typename... At>
  OPWRIGHT_DEVICE void set(const V& value, const At&... at) const {
    if (team::leads()) {
      elements_.write(find(0, at...), value[0]);
    }
  }

  template <typename Lanes, typename... At>
  OPWRIGHT_DEVICE Value gather(Lanes lanes, const At&... at) const {
    return Value::made([&](int lane) {
      return data_ && lanes.has(lane) ? elements_.read(find(lane, at...)) : Lane(0);
    });
  }

  // Calls `change(lane, place)` for each lane for which `counts(lane)` holds.
  template <typename Lanes, typename Counts, typename Change, typename... At>
  OPWRIGHT_DEVICE void for_places(Lanes lanes, const Counts& counts, const Change& change,
                                  const At&... at) const {
    if constexpr (std::is_same_v<Lanes, First>) {
      for_places(Some{team::leads()}, counts, change, at...);
    } else if constexpr (std::is_same_v<Lanes, InOrder>) {
      char* const place = lanes.has(0) && counts(0) ? find(0, at...) : nullptr;
      team::in_turn(place, [&] { change(0, place); });
    } else {
      OPWRIGHT_UNROLL
      for (int lane = 0; lane < kLanes<Real>; ++lane) {
        if (lanes.has(lane) && counts(lane)) {
          change(lane, find(lane, at...));
        }
      }
    }
  }

  OPWRIGHT_DEVICE As elements() const { return elements_; }

 protected:
  struct OneRun {};

  char* data_ = nullptr;
  int64_t strides_[kAxes + (kAxes == 0)] = {};  // in bytes
  int64_t sample_stride_ = 0;
  As elements_;
  std::conditional_t<(kRest >= 0), Runs, OneRun> runs_;

  OPWRIGHT_DEVICE static int64_t in_lane(int64_t position, int) { return position; }
  OPWRIGHT_DEVICE static int64_t in_lane(const Longs<Real>& at, int lane) { return at[lane]; }

  // The strides of an absent tensor are 0, so that its places are null too.
  template <typename... At>
  OPWRIGHT_DEVICE char* find([[maybe_unused]] int lane, const At&... at) const {
    static_assert(sizeof...(At) == kAxes);
    [[maybe_unused]] const int64_t positions[] = {in_lane(at, lane)..., 0};
    int64_t offset = team::sample() * sample_stride_;
    if constexpr (kAxes > 0) {
      OPWRIGHT_UNROLL
      for (int axis = 0; axis < kAxes; ++axis) {
        offset += positions[axis] * strides_[axis];
      }
    }
    if constexpr (kRest >= 0) {
      if (C10_UNLIKELY(runs_.jump)) {
        offset += runs_.length.quotient(positions[kRest]) * runs_.jump;
      }
    }
    return data_ + offset;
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
    lay_out(sizes...);
    allocate_for(device, 1);
  }

  // For a result that lives no longer than a row. Each team has its own, in the block's memory if
  // that has room.
  template <typename... Sizes>
  void allocate_for_teams(const Device& device, Grid& grid, Sizes... sizes) {
    lay_out(sizes...);
    if (!(reserved_ = grid.reserve_for_row(make_room(1)))) {
      allocate_for(device, grid.slots);
    }
  }

  T* data() const { return reinterpret_cast<T*>(this->data_); }
  int64_t elements_a_sample() const { return this->sample_stride_ / sizeof(T); }

  template <typename... At>
  OPWRIGHT_DEVICE T* address(const At&... at) const {
    return reinterpret_cast<T*>(this->find(0, at...));
  }

  // It waits until no thread reads what the last row left.
  OPWRIGHT_DEVICE Temporary of_team(const Grid& grid) const {
    team::barrier();
    Temporary own = *this;
    own.data_ =
        reserved_ ? reserved_.of_team<char>() : this->data_ + grid.slot() * count_ * sizeof(T);
    return own;
  }

 protected:
  OPWRIGHT_DEVICE T* first_of_sample() const {
    return reinterpret_cast<T*>(this->data_ + team::sample() * this->sample_stride_);
  }

  template <typename... Sizes>
  void lay_out(Sizes... sizes) {
    const int64_t listed[] = {sizes..., 0};
    count_ = 1;
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      this->strides_[axis] = count_ * sizeof(T);
      count_ *= std::max<int64_t>(listed[axis], 1);
    }
  }

  // Returns the bytes. Whole packs align each sample, and the errors of a scatter, alike.
  int64_t make_room(int64_t slots) {
    gap_ = (slots * count_ + kLanes<Real> - 1) / kLanes<Real> * kLanes<Real>;
    return (kHasErrors ? 2 : 1) * gap_ * sizeof(T);
  }

  void allocate_for(const Device& device, int64_t slots) {
    this->sample_stride_ = make_room(slots);
    this->data_ = static_cast<char*>(device.allocate(device.samples * this->sample_stride_));
  }

  int64_t count_ = 0, gap_ = 0;
  Reserved reserved_;
};

// Elements that each team has to itself, in the block's memory if that has room.
template <typename T>
class Scratch {
 public:
  void allocate(const Device& device, Grid& grid, int64_t count) {
    count_ = count;
    if (!(reserved_ = grid.reserve_for_row(count * sizeof(T)))) {
      data_ = static_cast<T*>(device.allocate(device.samples * grid.slots * count * sizeof(T)));
    }
  }

  T* data() const { return data_; }

  OPWRIGHT_DEVICE T* of_team(const Grid& grid) const {
    return reserved_ ? reserved_.of_team<T>()
                     : data_ + (team::sample() * grid.slots + grid.slot()) * count_;
  }

 private:
  T* data_ = nullptr;
  int64_t count_ = 0;
  Reserved reserved_;
};

}  // namespace opwright::tensor
