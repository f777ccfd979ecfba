// Results of which several teams each give a part. A later launch merges the parts in a fixed tree.
#pragma once

#include <opwright/tensor/cuda/columns.cuh>
#include <opwright/tensor/cuda/stages.cuh>

namespace opwright::tensor {

// It can be read as a tensor is, by all the threads of a team together. With `kHasColumns`, a team
// gives a part of each result along the last axis. Otherwise the parts of a result are adjacent.
template <typename Real, typename Accumulator, int kAxes, bool kHasColumns = false>
class Partials {
  static constexpr int kWidth = kLanes<Real>;
  using Part = typename Accumulator::Part;
  using Result = decltype(Part().result(1));
  using Value = Pack<Result, kWidth>;

 public:
  int64_t parts() const { return parts_; }

  // A mean is given its `divisor`.
  template <typename... Sizes>
  void allocate(const Device& device, int64_t parts, int64_t divisor, Sizes... sizes) {
    const int64_t listed[] = {1, sizes...};
    parts_ = parts, divisor_ = divisor, width_ = listed[kAxes], rows_ = 1;
    int64_t count = kHasColumns ? 1 : parts;
    for (int axis = kAxes; axis > 0; --axis) {
      strides_[axis] = count;
      count *= kHasColumns && axis == kAxes ? in_whole_packs<kWidth>(width_) : listed[axis];
      rows_ *= axis == kAxes ? 1 : listed[axis];
    }
    part_stride_ = kHasColumns ? count : 1;
    strides_[0] = kHasColumns ? count * parts : count;
    if (strides_[0] > 0) {
      data_ = static_cast<Part*>(device.allocate(device.samples * strides_[0] * sizeof(Part)));
    }
  }

  // Lets the teams add to their one row of columns in the block's memory, if that has room.
  void reserve(Grid& grid, int64_t most_columns) {
    reserved_ = grid.reserve(in_whole_packs<kWidth>(std::min(width_, most_columns)) * sizeof(Part));
  }

  template <typename... At>
  OPWRIGHT_DEVICE Part* address(int64_t part, const At&... at) const {
    int axis = 0;
    int64_t offset = team::sample() * strides_[0] + part * part_stride_;
    ((offset += at * strides_[++axis]), ...);
    return data_ + offset;
  }

  OPWRIGHT_DEVICE Columns<Part> columns(Part* own, int64_t rows, Span span) const {
    Part* const first = reserved_ ? reserved_.of_team<Part>() - span.begin : own;
    return Columns<Part>{first, rows, width_, span}.cleared();
  }

  template <typename... At>
  OPWRIGHT_DEVICE void put(const Accumulator& own, int64_t part, const At&... at) const {
    const Part all = own.merged();
    if (team::leads()) {
      *address(part, at...) = all;
    }
  }

  // Merges a reduction along a row. If the row is split, a team only hands in its own tile, and
  // gets the whole row's result in the phases after that.
  template <typename... At>
  OPWRIGHT_DEVICE Part of_row(const Accumulator& own, int phases_since, int64_t tile,
                              const At&... at) const {
    const Part all = (phases_since > 0 ? own_share(address(0, at...)) : own.part()).merged();
    if (phases_since == 0 && team::leads()) {
      *address(tile, at...) = all;
    }
    return all;
  }

  template <typename... At>
  OPWRIGHT_DEVICE Value at(const At&... at) const {
    return Value(own_share(address(0, at...)).merged().result(divisor_));
  }

  struct Merged {
    static constexpr bool kHasBytes = false, is_dense = true;

    const Partials& partials;
    const Part* first;
    int64_t stride;

    OPWRIGHT_DEVICE bool takes_two_packs() const { return true; }

    template <typename Lanes>
    OPWRIGHT_DEVICE Value load(int64_t i, Lanes lanes) const {
      using Parts = Aligned<Part, kWidth>;
      Parts own;
      for (int64_t part = team::thread(); part < partials.parts_; part += team::size()) {
        const Part* const given = first + part * partials.part_stride_ + i * stride;
        const bool is_pack = kHasColumns && stride == 1;
        const Parts pack = is_pack ? Parts::read(given) : Parts();
        OPWRIGHT_UNROLL
        for (int lane = 0; lane < kWidth; ++lane) {
          own.items[lane].merge(is_pack || !lanes.has(lane) ? pack.items[lane]
                                                            : given[lane * stride]);
        }
      }
      return Value::made(
          [&](int lane) { return own.items[lane].merged().result(partials.divisor_); });
    }
  };

  template <typename... At>
  OPWRIGHT_DEVICE Merged line(const At&... at) const {
    return {*this, address(0, at...), strides_[1 + axis_along<At...>()]};
  }

  // Stores all its results, for readers that cannot merge what they need by themselves.
  template <typename T>
  void finish(const Device& device, const Temporary<Real, T, kAxes>& results) const {
    const Work work{.kept_rows = rows_, .width = width_, .cut = Cut::kMerge, .merged = parts_};
    launch_stages<1>(device, Merging<T>{*this, results.data(), results.elements_a_sample()},
                     Grid(device, work, kWidth));
  }

  template <typename T>
  struct Merging {
    Partials partials;
    T* results;
    int64_t results_a_sample;

    __device__ void stage(Stage<1>, const Grid& grid) const {
      for_each_task(grid, [&](Task task) {
        const Span pack = grid.next_tile(task).before(kAxes ? partials.width_ : 1);
        const Part* const first =
            partials.address(0) + task.last() * partials.strides_[kAxes ? kAxes - 1 : 0];
        T* const row = results + team::sample() * results_a_sample + task.last() * partials.width_;
        const Some lanes{pack.end - pack.begin};
        if (lanes.has(0)) {
          const Merged line{partials, first, partials.strides_[kAxes]};
          const Line<Real, T> own{reinterpret_cast<char*>(row), sizeof(T)};
          own.store(pack.begin, Some{team::leads() ? lanes.count : 0},
                    line.load(pack.begin, lanes));
        }
      });
    }
  };

 private:
  OPWRIGHT_DEVICE Part own_share(const Part* first) const {
    Part own;
    for (int64_t part = team::thread(); part < parts_; part += team::size()) {
      own.merge(first[part * part_stride_]);
    }
    return own;
  }

  Part* data_ = nullptr;
  int64_t parts_ = 0, divisor_ = 1, rows_ = 0, width_ = 0;
  // In elements: that of a sample, and then those of the axes.
  int64_t strides_[1 + kAxes] = {};
  int64_t part_stride_ = 0;
  Reserved reserved_;
};

}  // namespace opwright::tensor
