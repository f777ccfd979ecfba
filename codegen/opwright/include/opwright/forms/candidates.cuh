// The order of a `topk` on a GPU, and how the tiles of a long row find its few best.
#pragma once

#include <opwright/tensor/cuda/accumulators.cuh>
#include <opwright/tensor/cuda/grid.cuh>

namespace opwright::tensor {

// An integer of the same width and order. NaN is the largest, and the two zeros tie.
template <typename T>
OPWRIGHT_DEVICE auto rank_of(T value) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    using Rank = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
    const Rank bits = math::same_bits<Rank>(std::abs(value));
    return value != value ? std::numeric_limits<Rank>::max() : value < 0 ? -bits : bits;
  }
}

// An element of a row, with its position. By default it is none.
template <typename T>
struct Candidate {
  static constexpr bool kCommutes = true;

  int64_t key = 0, at = -1;

  OPWRIGHT_DEVICE static Candidate of(T value, int64_t position) {
    return {rank_of(value), position};
  }

  OPWRIGHT_DEVICE int64_t position() const { return at; }

  OPWRIGHT_DEVICE bool is_before(const Candidate& other) const {
    return key > other.key || (key == other.key && at < other.at);
  }

  OPWRIGHT_DEVICE void merge(const Candidate& other) {
    if (other.at >= 0 && (at < 0 || other.is_before(*this))) {
      *this = other;
    }
  }
};

// The key of a float has room for its position, so no two are equal.
template <>
struct Candidate<float> {
  static constexpr bool kCommutes = true;

  int64_t key = INT64_MIN;

  OPWRIGHT_DEVICE static Candidate of(float value, uint32_t position) {
    return {rank_of(value) * (int64_t{1} << 32) + ~position};
  }

  OPWRIGHT_DEVICE int64_t position() const { return ~static_cast<uint32_t>(key); }
  OPWRIGHT_DEVICE bool is_before(const Candidate& other) const { return key > other.key; }
  OPWRIGHT_DEVICE void merge(const Candidate& other) { key = other.key > key ? other.key : key; }
};

// Each tile of a row lists its best in order, and one team then merges the lists. A team is a whole
// block, and all its threads must call these functions.
namespace lists {

using Key = Candidate<float>;

inline constexpr int kMostLists = cuda::kBlockSize, kLongest = cuda::kBlockSize / 4;

OPWRIGHT_DEVICE int count_before(Key own, const Key* others, int count) {
  int found = 0;
  for (int i = 0; i < count; ++i) {
    found += others[i].is_before(own);
  }
  return found;
}

// Returns the sum of `own` over the earlier threads, and sets it to that over all threads.
OPWRIGHT_DEVICE int sum_of_earlier(int& own) {
  __shared__ int of_warp[cuda::kBlockSize / team::kWarp];
  int earlier = 0;
  OPWRIGHT_UNROLL
  for (int distance = 1; distance < team::kWarp; distance *= 2) {
    const int other = team::from_partner(own, distance, ~0u);
    earlier += team::thread() & distance ? other : 0;
    own += other;
  }
  if (team::place_in_warp() == 0) {
    of_warp[team::thread() / team::kWarp] = own;
  }
  __syncthreads();
  own = 0;
  OPWRIGHT_UNROLL
  for (int warp = 0; warp < cuda::kBlockSize / team::kWarp; ++warp) {
    earlier += warp < team::thread() / team::kWarp ? of_warp[warp] : 0;
    own += of_warp[warp];
  }
  return earlier;
}

// Returns a key that `count` of the tile's keys reach, and seldom many more: that of this rank
// among the best keys of all pairs of threads.
OPWRIGHT_DEVICE Key threshold(Key best_of_thread, Key* room, int count) {
  constexpr int kHalf = cuda::kBlockSize / 4;
  const Key best = team::with_partner(best_of_thread, 1, ~0u);
  if (team::thread() % 2 == 0) {
    room[team::thread() / 2] = best;
  }
  __syncthreads();
  const int before = count_before(best, room + team::thread() % 2 * kHalf, kHalf);
  const int rank = before + team::from_partner(before, 1, ~0u);
  return team::merged(rank >= count - 1 ? best : Key{}, cuda::kBlockSize);
}

// Writes the `count` best of the `size` keys in `tile` to `list`, and leaves garbage in `tile`.
__device__ inline __attribute__((noinline)) void make(Key* tile, int size, Key* list, int count) {
  Key own[Grid::kListedTile / cuda::kBlockSize], best;
  int at = team::thread();
  __syncthreads();
  OPWRIGHT_UNROLL
  for (Key& each : own) {
    best.merge(each = at < size ? tile[at] : Key{});
    at += cuda::kBlockSize;
  }
  __syncthreads();
  Key least = threshold(best, tile, count);
  least.merge({Key{}.key + 1});
  int kept = 0;
  OPWRIGHT_UNROLL
  for (const Key each : own) {
    kept += !least.is_before(each);
  }
  at = sum_of_earlier(kept);
  OPWRIGHT_UNROLL
  for (const Key each : own) {
    if (!least.is_before(each)) {
      tile[at++] = each;
    }
  }
  __syncthreads();
  for (at = team::thread(); at < kept || at < count; at += cuda::kBlockSize) {
    const Key each = at < kept ? tile[at] : Key{};
    if (const int rank = at < kept ? count_before(each, tile, kept) : at; rank < count) {
      list[rank] = each;
    }
  }
  __syncthreads();
}

// Calls `found(rank, position)` for the `count` best, each in the thread that has its list.
template <typename Found>
OPWRIGHT_DEVICE void merge(const Key* first, int lists, int count, const Found& found) {
  int taken = 0;
  const auto take = [&] {
    return team::thread() < lists && taken < count ? first[team::thread() * count + taken++]
                                                   : Key{};
  };
  Key head = take(), next = take();  // one ahead, so that no turn waits for memory
  for (int rank = 0; rank < count; ++rank) {
    if (team::merged(head, cuda::kBlockSize).key == head.key) {
      found(rank, head.position());
      head = next, next = take();
    }
  }
}

}  // namespace lists
}  // namespace opwright::tensor
