// `topk` on a GPU. A team holds a short row in memory. It finds a few of the best one after the
// other, and more by a bitonic sort. Many teams share a long row: they list its few best, or else
// store keys, among which torch selects.
#pragma once

#include <opwright/forms/candidates.cuh>
#include <opwright/tensor/cuda/memory.cuh>
#include <opwright/tensor/cuda/stages.cuh>

namespace opwright::tensor {

// `T` is the type of the terms. A row has `size` of them, of which the `count` best are wanted.
template <typename Real, typename T>
class Ranking {
  static constexpr bool kIsFloat = std::is_same_v<T, float>;

 public:
  static Cut cut_for(int64_t size, int64_t count) {
    if (size <= (count <= kMostSelected ? Grid::kLongestWholeRow : kLongestSorted)) {
      return Cut::kNone;
    }
    const bool fits = count <= lists::kLongest && lists_for(size) <= lists::kMostLists;
    return kIsFloat && fits ? Cut::kLists : Cut::kRanking;
  }

  // In elements of 4 bytes, if the teams may share a row.
  static int64_t scratch_for(int64_t size, int64_t count) {
    return cut_for(size, count) == Cut::kLists ? 2 * count * lists_for(size) : 4 * size;
  }

  void allocate(const Device& device, Grid& grid, int64_t size, int64_t count, bool is_split) {
    if (kIsFloat && size >> 32) {
      throw std::invalid_argument("on a GPU, `topk` takes rows of fewer than 2**32 floats");
    }
    size_ = size, count_ = count, cut_ = is_split ? cut_for(size, count) : Cut::kNone;
    if (cut_ == Cut::kLists) {
      tile_ = grid.reserve(Grid::kListedTile * sizeof(Candidate<T>));
      return memory_.allocate(device, grid, count * lists_for(size));
    }
    // The positions that torch selects go behind the keys, for which a wide candidate has room.
    memory_.allocate(device, grid, kIsFloat && cut_ == Cut::kRanking ? 2 * size : size);
  }

  // Between the last pass over so many rows and the rest of them.
  void select_on_host(const Device& device, const Grid& grid, int64_t rows) const {
    if (cut_ == Cut::kRanking) {
      device.select({reinterpret_cast<int64_t*>(memory_.data()), rows, size_,
                     std::min(count_, size_), 2 * size_, 2 * size_ * grid.slots, !kIsFloat});
    }
  }

  OPWRIGHT_DEVICE Ranking of_team(const Grid& grid) const {
    Ranking own = *this;
    own.row_ = memory_.of_team(grid);
    return own;
  }

  template <typename Lanes, typename V>
  OPWRIGHT_DEVICE void add(int64_t first, Lanes lanes, const V& terms) const {
    Candidate<T>* const own =
        tile_ ? tile_.of_team<Candidate<T>>() + (first & (Grid::kListedTile - 1)) : row_ + first;
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      const auto candidate = Candidate<T>::of(terms[lane], first + lane);
      if (lanes.has(lane) && !kIsFloat && cut_ == Cut::kRanking) {
        keys()[first + lane] = candidate.key;
      } else if (lanes.has(lane)) {
        own[lane] = candidate;
      }
    }
  }

  // After the pass over a tile. Every thread of the team must call it.
  OPWRIGHT_DEVICE void end_tile(Tile tile) const {
    if constexpr (kIsFloat) {
      if (tile_ && tile.begin < size_) {
        lists::make(tile_.of_team<lists::Key>(), tile.before(size_).end - tile.begin,
                    row_ + tile.number * count_, count_);
      }
    }
  }

  // Writes the positions of the best. Every thread of the team must call it.
  __device__ __attribute__((noinline)) void finish(Line<Real, int64_t> line) const {
    const auto found = [&](int64_t rank, int64_t position) {
      line.elements.write(line.first + rank * line.stride, position);
    };
    const int64_t count = count_ < size_ ? count_ : size_;
    const auto for_ranks = [&](int64_t begin, int64_t end, const auto& position) {
      for (int64_t rank = begin + team::thread(); rank < end; rank += team::size()) {
        found(rank, position(rank));
      }
    };
    team::barrier();
    if (cut_ == Cut::kRanking) {
      for_ranks(0, count, [&](int64_t rank) { return keys()[size_ + rank]; });
    } else if (cut_ == Cut::kLists) {
      lists::merge(reinterpret_cast<lists::Key*>(row_), lists_for(size_), count, found);
    } else if (count > kMostSelected) {
      sort();
      for_ranks(0, count, [&](int64_t rank) { return row_[rank].position(); });
    } else {
      select(count, found);
    }
    for_ranks(count, count_, [](int64_t rank) { return rank; });
    team::barrier();
  }

 private:
  // A sort is quick only in the block's memory.
  static constexpr int64_t kMostSelected = 64, kLongestSorted = (32 << 10) / sizeof(Candidate<T>);

  OPWRIGHT_INLINE static int64_t lists_for(int64_t size) {
    return (size + Grid::kListedTile - 1) / Grid::kListedTile;
  }

  OPWRIGHT_DEVICE int64_t* keys() const { return reinterpret_cast<int64_t*>(row_); }

  OPWRIGHT_DEVICE Candidate<T> best_of_own() const {
    Candidate<T> best;
    for (int64_t i = team::thread(); i < size_; i += team::size()) {
      best.merge(row_[i]);
    }
    return best;
  }

  // Only the thread that has offered the last winner looks through its share again.
  template <typename Found>
  OPWRIGHT_DEVICE void select(int64_t count, const Found& found) const {
    Candidate<T> own = best_of_own();
    for (int64_t rank = 0; rank < count; ++rank) {
      if (team::merged(own).position() == own.position()) {
        found(rank, own.position());
        row_[own.position()] = {};
        own = best_of_own();
      }
    }
  }

  // Every comparison puts the better one first, so the missing end of a row needs no padding.
  OPWRIGHT_DEVICE void sort() const {
    for (int64_t half = 1; half < size_; half *= 2) {
      for (int64_t gap = half; gap > 0; gap /= 2) {
        for (int64_t pair = team::thread(); pair + (pair & -gap) < size_; pair += team::size()) {
          const int64_t first = pair + (pair & -gap);
          const int64_t second = first ^ (gap == half ? 2 * half - 1 : gap);
          if (second < size_ && row_[second].is_before(row_[first])) {
            const Candidate<T> better = row_[second];
            row_[second] = row_[first];
            row_[first] = better;
          }
        }
        team::barrier();
      }
    }
  }

  Scratch<Candidate<T>> memory_;
  Candidate<T>* row_;
  int64_t size_, count_;
  Cut cut_;
  Reserved tile_;
};

// As `launch_phases`, for phases of which the last fills `ranking`. One more has the rest of a row.
template <int... kNumbers, typename Formula, typename Own, typename... Others>
void launch_ranking(const Device& device, const Formula& formula,
                    std::initializer_list<bool> passes, const Own& ranking, const Grid& first,
                    const Others&... others) {
  if (!first.is_split || first.kept_rows == 0) {
    return launch_stages<kNumbers...>(device, formula, first, others...);
  }
  for (int64_t row = 0; row < first.kept_rows; row += first.slots) {
    int phase = 0;
    const auto launch = [&](bool has_pass) {
      const Grid own = first.in_phase(phase++, has_pass).from_row(row);
      launch_stages<kNumbers...>(device, formula, own, others...);
    };
    std::for_each(passes.begin(), passes.end(), launch);
    if (passes.end()[-1]) {
      ranking.select_on_host(device, first, std::min(first.slots, first.kept_rows - row));
    }
    launch(false);
  }
}

}  // namespace opwright::tensor
