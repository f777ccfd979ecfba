// Reductions whose accumulators are in memory: those along an outer axis, and those that several
// teams share. One thread alone adds to each accumulator, so no addition is atomic.
#pragma once

#include <opwright/tensor/cuda/accumulators.cuh>
#include <opwright/tensor/cuda/memory.cuh>

namespace opwright::tensor {

// An accumulator for each of `rows` by `width` results. Each row is padded to whole packs.
template <typename Accumulator>
struct Columns {
  static constexpr int kWidth = Accumulator::kWidth;

  Accumulator* data;
  int64_t rows, width;

  struct Row {
    Accumulator* first;

    template <typename Lanes, typename... Terms>
    OPWRIGHT_DEVICE void add(int64_t column, Lanes lanes, const Terms&... terms) const {
      if (!lanes.has(0)) {  // in a loop with a scan, a thread may be beyond the end of the row
        return;
      }
      auto pack = Aligned<Accumulator, kWidth>::read(first + column);
      OPWRIGHT_UNROLL
      for (int lane = 0; lane < kWidth; ++lane) {
        pack.items[lane].take(terms[lane]...);
      }
      pack.write(first + column);
    }
  };

  OPWRIGHT_INLINE int64_t stride() const { return (width + kWidth - 1) / kWidth * kWidth; }
  OPWRIGHT_INLINE int64_t size() const { return rows * stride(); }
  OPWRIGHT_DEVICE Row row(int64_t row) const { return {data + row * stride()}; }

  template <typename... Terms>
  OPWRIGHT_DEVICE void add_one(int64_t row, int64_t column, const Terms&... terms) const {
    if (team::leads()) {
      data[row * stride() + column].take(terms[0]...);
    }
  }

  // Calls `body(accumulator, row, column)` for those in this thread's packs.
  template <typename Body>
  OPWRIGHT_DEVICE void for_own(const Body& body) const {
    team::barrier();
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t pack = team::first_pack(); pack * kWidth < width; pack += team::pack_step()) {
        for (int64_t i = pack * kWidth; i < (pack + 1) * kWidth; ++i) {
          body(data[row * stride() + i], row, i);
        }
      }
    }
    team::barrier();
  }

  // Writes the results, with no gap between the rows. A mean is given its `divisor`.
  template <typename T>
  OPWRIGHT_DEVICE void finish(T* results, int64_t divisor = 1) const {
    for_own([&](const Accumulator& each, int64_t row, int64_t column) {
      if (column < width) {
        results[row * width + column] = each.result(divisor);
      }
    });
  }
};

// Columns for each team, or for each piece of a stage's rows.
template <typename Accumulator>
class Partials {
 public:
  void allocate(const Device& device, int64_t count, int64_t rows, int64_t width) {
    first_ = {nullptr, rows, width};
    count_ = count;
    first_.data =
        static_cast<Accumulator*>(device.allocate(count * first_.size() * sizeof(Accumulator)));
  }

  OPWRIGHT_DEVICE Columns<Accumulator> of(int64_t piece) const {
    return {first_.data + piece * first_.size(), first_.rows, first_.width};
  }

  // For a reduction within one row. They have no terms yet.
  OPWRIGHT_DEVICE Columns<Accumulator> of_team() const {
    const Columns<Accumulator> own = of(team::number());
    own.for_own([](Accumulator& each, int64_t, int64_t) { each = Accumulator(); });
    return own;
  }

  // For a single result, of which each team has a part in each tile.
  OPWRIGHT_DEVICE void put(const Accumulator& own) const {
    const Accumulator all = team::merged(own);
    if (team::thread() == 0) {
      *of(team::number() * gridDim.y + blockIdx.y).data = all;
    }
  }

  void clear(const Device& device) const {
    cuda::launch(Clearing{first_.data}, count_ * first_.size(), device.stream);
  }

  // Merges the pieces in a tree, of which each launch is one level.
  template <typename T>
  void finish(const Device& device, T* results, int64_t divisor = 1) const {
    for (int64_t gap = 1;; gap *= kFanIn) {
      const int64_t groups = (count_ - 1) / (gap * kFanIn) + 1;
      const Merging<T> level{*this, gap, groups == 1 ? results : nullptr, divisor};
      cuda::launch(level, groups * first_.rows * first_.width, device.stream);
      if (groups == 1) {
        return;
      }
    }
  }

  struct Clearing {
    Accumulator* data;
    OPWRIGHT_DEVICE void operator()(int64_t i) const { data[i] = Accumulator(); }
  };

  template <typename T>
  struct Merging {
    Partials partials;
    int64_t gap;
    T* results;
    int64_t divisor;

    OPWRIGHT_DEVICE void operator()(int64_t thread) const {
      const Columns<Accumulator>& shape = partials.first_;
      const int64_t count = shape.rows * shape.width, number = thread % count;
      const int64_t place = number / shape.width * shape.stride() + number % shape.width;
      const int64_t first = thread / count * gap * kFanIn;
      Accumulator all = partials.of(first).data[place];
      for (int step = 1; step < kFanIn && first + step * gap < partials.count_; ++step) {
        all.merge(partials.of(first + step * gap).data[place]);
      }
      if (results) {
        results[number] = all.result(divisor);
      } else {
        partials.of(first).data[place] = all;
      }
    }
  };

 private:
  static constexpr int kFanIn = 32;

  Columns<Accumulator> first_;
  int64_t count_;
};

}  // namespace opwright::tensor
