// `topk` on a GPU. A team holds its row in memory. It finds a few of the best one after the other,
// and more by a bitonic sort.
#pragma once

#include <opwright/tensor/cuda/accumulators.cuh>
#include <opwright/tensor/cuda/memory.cuh>

namespace opwright::tensor {

template <typename T>
struct Candidate {
  static constexpr bool kCommutes = true;

  T value;
  int64_t position;  // negative for none

  OPWRIGHT_DEVICE bool is_before(const Candidate& other) const {
    return beats<true>(value, other.value) ||
           (position < other.position && !beats<true>(other.value, value));
  }

  OPWRIGHT_DEVICE void merge(const Candidate& other) {
    if (other.position >= 0 && (position < 0 || other.is_before(*this))) {
      *this = other;
    }
  }
};

// `T` is the type of the terms.
template <typename Real, typename T>
class Ranking {
 public:
  void allocate(const Device& device, const Grid& grid, int64_t size) {
    size_ = size;
    memory_.allocate(device, grid, size);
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
        row_[first + lane] = {terms[lane], first + lane};
      }
    }
  }

  // Writes the positions of the `count` best. Every thread of the team must call it.
  __device__ __attribute__((noinline)) void finish(int64_t count, Line<Real, int64_t> line) const {
    const bool is_sorted = count > kMostSelected;
    team::barrier();
    is_sorted ? sort() : select(count < size_ ? count : size_, line);
    for (int64_t rank = team::thread(); rank < count; rank += team::size()) {
      if (is_sorted || rank >= size_) {
        line.elements.write(line.first + rank * line.stride,
                            rank < size_ ? row_[rank].position : rank);
      }
    }
    team::barrier();
  }

 private:
  static constexpr int64_t kMostSelected = 64;

  OPWRIGHT_DEVICE Candidate<T> best_of_own() const {
    Candidate<T> best{T(), -1};
    for (int64_t i = team::thread(); i < size_; i += team::size()) {
      best.merge(row_[i]);
    }
    return best;
  }

  // Only the thread that has offered the last winner looks through its share again.
  OPWRIGHT_DEVICE void select(int64_t count, Line<Real, int64_t> line) const {
    Candidate<T> own = best_of_own();
    for (int64_t rank = 0; rank < count; ++rank) {
      if (team::merged(own).position == own.position) {
        line.elements.write(line.first + rank * line.stride, own.position);
        row_[own.position].position = -1;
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
};

}  // namespace opwright::tensor
