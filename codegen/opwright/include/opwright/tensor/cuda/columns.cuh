// Reductions along an outer axis, which have an accumulator for each column of a row. One thread
// alone adds to each, so no addition is atomic.
#pragma once

#include <opwright/tensor/cuda/accumulators.cuh>
#include <opwright/tensor/cuda/memory.cuh>

namespace opwright::tensor {

// Those of a thread's one pack, in its registers.
template <typename Accumulator>
struct Lanewise {
  static constexpr int kWidth = Accumulator::kWidth;

  Aligned<Accumulator, kWidth> each;

  template <typename Lanes, typename... Terms>
  OPWRIGHT_DEVICE void add(Lanes, const Terms&... terms) {
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) {
      each.items[lane].take(terms[lane]...);
    }
  }

  OPWRIGHT_DEVICE auto total(int64_t count = 1) const {
    using Value = Pack<decltype(each.items[0].result(count)), kWidth>;
    return Value::made([&](int lane) { return each.items[lane].result(count); });
  }

  template <typename T>
  OPWRIGHT_DEVICE void finish(Span pack, T* results, int64_t count = 1) const {
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) {
      if (pack.begin + lane < pack.end) {
        results[pack.begin + lane] = each.items[lane].result(count);
      }
    }
  }

  OPWRIGHT_DEVICE void hand_in(Span pack, Accumulator* partials) const {
    if (pack.begin < pack.end) {
      each.write(partials + pack.begin);
    }
  }
};

template <int kWidth>
OPWRIGHT_INLINE int64_t in_whole_packs(int64_t width) {
  return (width + kWidth - 1) / kWidth * kWidth;
}

// Those of `rows` by `width` results, in memory. Each row is padded to whole packs, and the team
// has the columns of `span`.
template <typename Accumulator>
struct Columns {
  static constexpr int kWidth = Accumulator::kWidth;

  Accumulator* data;
  int64_t rows, width;
  Span span;

  struct Row {
    Accumulator* first;

    template <typename Lanes, typename... Terms>
    OPWRIGHT_DEVICE void add(int64_t column, Lanes lanes, const Terms&... terms) const {
      if (!lanes.has(0)) {  // in a loop with a scan, a thread may be beyond the end of the row
        return;
      }
      Lanewise<Accumulator> pack{Aligned<Accumulator, kWidth>::read(first + column)};
      pack.add(lanes, terms...);
      pack.each.write(first + column);
    }
  };

  OPWRIGHT_DEVICE int64_t stride() const { return in_whole_packs<kWidth>(width); }
  OPWRIGHT_DEVICE Row row(int64_t row) const { return {data + row * stride()}; }

  template <typename... Terms>
  OPWRIGHT_DEVICE void add_one(int64_t row, int64_t column, const Terms&... terms) const {
    if (team::leads()) {
      data[row * stride() + column].take(terms[0]...);
    }
  }

  OPWRIGHT_DEVICE Columns cleared() const {
    for_own([&](int64_t row, Span pack) {
      Lanewise<Accumulator>().hand_in(pack, data + row * stride());
    });
    return *this;
  }

  // Writes the results, with no gap between the rows. A mean is given its `divisor`.
  template <typename T>
  OPWRIGHT_DEVICE void finish(T* results, int64_t divisor = 1) const {
    for_own([&](int64_t row, Span pack) {
      at(row, pack).finish(pack, results + row * width, divisor);
    });
  }

  OPWRIGHT_DEVICE void hand_in(Accumulator* partials) const {
    if (partials != data) {
      for_own(
          [&](int64_t row, Span pack) { at(row, pack).hand_in(pack, partials + row * stride()); });
    }
  }

 private:
  OPWRIGHT_DEVICE Lanewise<Accumulator> at(int64_t row, Span pack) const {
    return {Aligned<Accumulator, kWidth>::read(data + row * stride() + pack.begin)};
  }

  template <typename Body>
  OPWRIGHT_DEVICE void for_own(const Body& body) const {
    team::barrier();
    for (int64_t row = 0; row < rows; ++row) {
      OPWRIGHT_ONE_COPY
      for (int64_t first = span.begin + team::thread() * kWidth; first < span.end;
           first += team::size() * kWidth) {
        body(row, span.from(first));
      }
    }
    team::barrier();
  }
};

// Columns for each team, for a reduction within one row.
template <typename Accumulator>
class OwnColumns {
 public:
  void allocate(const Device& device, Grid& grid, int64_t rows, int64_t width) {
    rows_ = rows;
    width_ = width;
    memory_.allocate(device, grid, rows * in_whole_packs<Accumulator::kWidth>(width));
  }

  OPWRIGHT_DEVICE Columns<Accumulator> of_team(const Grid& grid, Span span) const {
    return Columns<Accumulator>{memory_.of_team(grid), rows_, width_, span}.cleared();
  }

 private:
  Scratch<Accumulator> memory_;
  int64_t rows_, width_;
};

}  // namespace opwright::tensor
