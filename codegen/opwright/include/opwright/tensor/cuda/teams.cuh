// A team is the threads that share one row: a part of a warp, a warp, or a block.
#pragma once

#include <opwright/tensor/cuda/packs.cuh>

#include <algorithm>
#include <cstring>

#define OPWRIGHT_DEVICE __device__ inline __attribute__((always_inline))

namespace opwright::tensor {

namespace team {

inline constexpr int kWarp = 32;

OPWRIGHT_DEVICE int size() { return blockDim.x; }
OPWRIGHT_DEVICE int thread() { return threadIdx.x; }
OPWRIGHT_DEVICE int64_t number() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

// A row with no sums along it may be shared by several teams, each of which takes one tile.
OPWRIGHT_DEVICE int64_t first_pack() { return int64_t{blockIdx.y} * size() + thread(); }
OPWRIGHT_DEVICE int64_t pack_step() { return int64_t{gridDim.y} * size(); }
OPWRIGHT_DEVICE bool leads() { return first_pack() == 0; }

// Its threads within this warp.
OPWRIGHT_DEVICE unsigned mask() {
  return size() >= kWarp ? ~0u : ((1u << size()) - 1) << threadIdx.y * size() % kWarp;
}

OPWRIGHT_DEVICE void barrier() { size() > kWarp ? __syncthreads() : __syncwarp(mask()); }

template <typename T>
OPWRIGHT_DEVICE T from_partner(const T& value, int distance) {
  unsigned words[sizeof(T) / sizeof(unsigned)];
  memcpy(words, &value, sizeof(T));
  OPWRIGHT_UNROLL
  for (unsigned& word : words) {
    word = __shfl_xor_sync(mask(), word, distance);
  }
  T other;
  memcpy(static_cast<void*>(&other), words, sizeof(T));
  return other;
}

// Merges the accumulators of all its threads. Each thread gets the same bits.
template <typename Accumulator>
OPWRIGHT_DEVICE Accumulator merged(Accumulator own) {
  for (int distance = 1; distance < size() && distance < kWarp; distance *= 2) {
    const Accumulator other = from_partner(own, distance);
    const Accumulator later = thread() & distance ? own : other;
    own = thread() & distance ? other : own;
    own.merge(later);
  }
  if (size() > kWarp) {
    __shared__ uint64_t memory[cuda::kBlockSize / kWarp * ((sizeof(Accumulator) + 7) / 8)];
    const auto of_warp = reinterpret_cast<Accumulator*>(memory);
    if (thread() % kWarp == 0) {
      of_warp[thread() / kWarp] = own;
    }
    __syncthreads();
    own = of_warp[0];
    for (int warp = 1; warp < size() / kWarp; ++warp) {
      own.merge(of_warp[warp]);
    }
    __syncthreads();  // the next call writes to the same memory
  }
  return own;
}

}  // namespace team

// What one stage has to do.
struct Work {
  // The rows are all pairs of one of each. The stage's partial sums run along the second kind.
  int64_t kept_rows;
  int64_t summed_rows;
  int64_t width;
  bool is_tiled;
  // The number of partial sums in one piece, and of elements that a team holds for its row.
  int64_t partials = 0;
  int64_t scratch = 0;
};

// How the work is shared out. It follows from the sizes alone, so bits are the same on every GPU.
struct Grid {
  int64_t kept_rows, summed_rows;
  int64_t pieces;  // the summed rows are dealt to this many
  int64_t teams;
  int team_size = 1;
  int tiles = 1;

  Grid(const Work& work, int lanes) : kept_rows(work.kept_rows), summed_rows(work.summed_rows) {
    constexpr int64_t kEnoughThreads = 1 << 17, kMostElements = 1 << 24, kFewestRowsAPiece = 8;
    const int64_t packs = (work.width + lanes - 1) / lanes;
    // Beyond a warp, a thread takes two packs or more.
    while (team_size < cuda::kBlockSize && team_size * (team_size < team::kWarp ? 1 : 2) < packs) {
      team_size *= 2;
    }
    const auto affordable = [](int64_t elements) { return kMostElements / (elements + 1) + 1; };
    const int64_t enough = kEnoughThreads / team_size / std::max<int64_t>(kept_rows, 1) + 1;
    pieces = std::min({enough, summed_rows / kFewestRowsAPiece + 1, affordable(work.partials),
                       affordable(work.scratch)});
    const int64_t most = work.scratch ? affordable(work.scratch) : int64_t{1} << 30;
    teams = std::min(kept_rows * pieces, most);
    if (work.is_tiled) {
      const int64_t wanted = 4 * kEnoughThreads / std::max<int64_t>(teams * team_size, 1);
      tiles = std::max<int64_t>(1, std::min(packs / (2 * team_size), wanted));
    }
  }
};

// The number of a row. Each call takes off its position along one more axis, the fastest first.
struct Row {
  int64_t kept, summed, piece;

  OPWRIGHT_DEVICE int64_t next_kept(int64_t size) { return next(kept, size); }
  OPWRIGHT_DEVICE int64_t next_summed(int64_t size) { return next(summed, size); }

 private:
  OPWRIGHT_DEVICE static int64_t next(int64_t& number, int64_t size) {
    const int64_t position = number % size;
    number /= size;
    return position;
  }
};

// Calls `body(row)` for each row of this team.
template <typename Body>
OPWRIGHT_DEVICE void for_each_row(const Grid& grid, const Body& body) {
  for (int64_t task = team::number(); task < grid.kept_rows * grid.pieces; task += grid.teams) {
    const int64_t piece = grid.pieces == 1 ? 0 : task / grid.kept_rows;
    for (int64_t summed = piece; summed < grid.summed_rows; summed += grid.pieces) {
      body(Row{task - piece * grid.kept_rows, summed, piece});
    }
  }
}

// Calls `body(first, lanes)` for each of this thread's packs in an innermost loop.
template <typename Real, typename Body>
OPWRIGHT_DEVICE void for_lanes(int64_t size, bool is_dense, const Body& body) {
  const int64_t step = team::pack_step() * kLanes<Real>;
  int64_t first = team::first_pack() * kLanes<Real>;
  for (; is_dense && first + kLanes<Real> <= size; first += step) {
    body(first, Whole{});
  }
  for (; first < size; first += step) {
    body(first, Some{size - first});
  }
}

// The same for a scatter whose lanes may meet. Every thread walks all the packs, and adds to its
// own places alone. Atomic additions would come in no fixed order.
template <typename Real, typename Body>
OPWRIGHT_DEVICE void for_all_lanes(int64_t size, const Body& body) {
  for (int64_t first = 0; first < size; first += kLanes<Real>) {
    body(first, Shared{{size - first}});
  }
}

}  // namespace opwright::tensor
