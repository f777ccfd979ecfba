// `topk` on a GPU. A team holds its row in memory. It finds a few of the best one after the other,
// and more by a bitonic sort. For a long row of floats, many teams store keys, and torch selects.
#pragma once

#include <opwright/tensor/cuda/accumulators.cuh>
#include <opwright/tensor/cuda/memory.cuh>
#include <opwright/tensor/cuda/stages.cuh>

namespace opwright::tensor {

// An element of a row, with its position. By default it is none.
template <typename T>
struct Candidate {
  static constexpr bool kCommutes = true;

  T value = 0;
  int64_t at = -1;

  OPWRIGHT_DEVICE static Candidate of(T value, int64_t position) { return {value, position}; }
  OPWRIGHT_DEVICE int64_t position() const { return at; }

  OPWRIGHT_DEVICE bool is_before(const Candidate& other) const {
    return beats<true>(value, other.value) || (at < other.at && !beats<true>(other.value, value));
  }

  OPWRIGHT_DEVICE void merge(const Candidate& other) {
    if (other.at >= 0 && (at < 0 || other.is_before(*this))) {
      *this = other;
    }
  }
};

// For a float, one integer has that order: NaN is the largest, and the two zeros tie.
template <>
struct Candidate<float> {
  static constexpr bool kCommutes = true;

  int64_t key = INT64_MIN;

  OPWRIGHT_DEVICE static Candidate of(float value, uint32_t position) {
    const int32_t bits = math::same_bits<int32_t>(std::abs(value));
    const int64_t rank = value != value ? INT32_MAX : value < 0 ? -bits : bits;
    return {rank * (int64_t{1} << 32) + ~position};
  }

  OPWRIGHT_DEVICE int64_t position() const { return ~static_cast<uint32_t>(key); }
  OPWRIGHT_DEVICE bool is_before(const Candidate& other) const { return key > other.key; }
  OPWRIGHT_DEVICE void merge(const Candidate& other) { key = other.key > key ? other.key : key; }
};

// `T` is the type of the terms.
template <typename Real, typename T>
class Ranking {
 public:
  static constexpr Cut kCut = std::is_same_v<T, float> ? Cut::kRanking : Cut::kNone;

  // If torch selects, the best ones have room behind a row.
  void allocate(const Device& device, Grid& grid, int64_t size, bool torch_selects) {
    if (kCut == Cut::kRanking && size >> 32) {
      throw std::invalid_argument("on a GPU, `topk` takes rows of fewer than 2**32 floats");
    }
    size_ = size, torch_selects_ = torch_selects;
    memory_.allocate(device, grid, torch_selects ? 2 * size : size);
  }

  Selection selection(const Grid& grid, int64_t rows, int64_t count) const {
    const auto keys = reinterpret_cast<int64_t*>(memory_.data());
    return {keys, rows, size_, std::min(count, size_), 2 * size_, 2 * size_ * grid.slots};
  }

  OPWRIGHT_DEVICE Ranking of_team(const Grid& grid) const {
    Ranking own = *this;
    own.row_ = memory_.of_team(grid);
    return own;
  }

  template <typename Lanes, typename V>
  OPWRIGHT_DEVICE void add(int64_t first, Lanes lanes, const V& terms) const {
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      if (lanes.has(lane)) {
        row_[first + lane] = Candidate<T>::of(terms[lane], first + lane);
      }
    }
  }

  // Writes the positions of the `count` best. Every thread of the team must call it.
  __device__ __attribute__((noinline)) void finish(int64_t count, Line<Real, int64_t> line) const {
    const bool is_sorted = torch_selects_ || count > kMostSelected;
    const Candidate<T>* const sorted = row_ + (torch_selects_ ? size_ : 0);
    team::barrier();
    if (!torch_selects_) {
      is_sorted ? sort() : select(count < size_ ? count : size_, line);
    }
    for (int64_t rank = team::thread(); rank < count; rank += team::size()) {
      if (is_sorted || rank >= size_) {
        line.elements.write(line.first + rank * line.stride,
                            rank < size_ ? sorted[rank].position() : rank);
      }
    }
    team::barrier();
  }

 private:
  static constexpr int64_t kMostSelected = 64;

  OPWRIGHT_DEVICE Candidate<T> best_of_own() const {
    Candidate<T> best;
    for (int64_t i = team::thread(); i < size_; i += team::size()) {
      best.merge(row_[i]);
    }
    return best;
  }

  // Only the thread that has offered the last winner looks through its share again.
  OPWRIGHT_DEVICE void select(int64_t count, Line<Real, int64_t> line) const {
    Candidate<T> own = best_of_own();
    for (int64_t rank = 0; rank < count; ++rank) {
      if (team::merged(own).position() == own.position()) {
        line.elements.write(line.first + rank * line.stride, own.position());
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
  int64_t size_;
  bool torch_selects_;
};

// As `launch_phases`, for phases of which the last fills `ranking`. One more has the rest of a row.
template <int... kNumbers, typename Formula, typename Own, typename... Others>
void launch_ranking(const Device& device, const Formula& formula,
                    std::initializer_list<bool> passes, const Own& ranking, int64_t count,
                    const Grid& first, const Others&... others) {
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
      device.select(ranking.selection(first, std::min(first.slots, first.kept_rows - row), count));
    }
    launch(false);
  }
}

}  // namespace opwright::tensor
