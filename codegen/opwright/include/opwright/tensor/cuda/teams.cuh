// A team is the threads that walk one row together: a part of a warp, a warp, or a block.
#pragma once

#include <opwright/tensor/cuda/packs.cuh>

#include <cstring>

#define OPWRIGHT_DEVICE __device__ inline __attribute__((always_inline))

namespace opwright::tensor::team {

inline constexpr int kWarp = 32;

// What a launch has reserved for the teams of a block.
extern __shared__ uint4 reserved_memory[];

OPWRIGHT_DEVICE int size() { return blockDim.x; }
OPWRIGHT_DEVICE int thread() { return threadIdx.x; }
OPWRIGHT_DEVICE bool leads() { return thread() == 0; }
OPWRIGHT_DEVICE int64_t number() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }
OPWRIGHT_DEVICE int64_t sample() { return blockIdx.y; }
OPWRIGHT_DEVICE int place_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }
OPWRIGHT_DEVICE int place_in_warp() { return place_in_block() & (kWarp - 1); }

// The next functions serve `count` adjacent threads: one team, or all the teams of a row. If those
// are more than a warp, they are the whole block.

OPWRIGHT_DEVICE unsigned mask(int count = size()) {
  return count >= kWarp ? ~0u : ((1u << count) - 1) << (place_in_warp() & -count);
}

OPWRIGHT_DEVICE void barrier(int count = size()) {
  count > kWarp ? __syncthreads() : __syncwarp(mask(count));
}

template <typename T>
OPWRIGHT_DEVICE T from_partner(const T& value, int distance, unsigned among = mask()) {
  unsigned words[sizeof(T) / sizeof(unsigned)];
  memcpy(words, &value, sizeof(T));
  OPWRIGHT_UNROLL
  for (unsigned& word : words) {
    word = __shfl_xor_sync(among, word, distance);
  }
  T other;
  memcpy(static_cast<void*>(&other), words, sizeof(T));
  return other;
}

template <typename Accumulator>
OPWRIGHT_DEVICE Accumulator with_partner(const Accumulator& own, int distance, unsigned among) {
  const Accumulator other = from_partner(own, distance, among);
  const bool is_later = !Accumulator::kCommutes && (place_in_block() & distance);
  Accumulator both = is_later ? other : own;
  both.merge(is_later ? own : other);
  return both;
}

// Merges their accumulators. Each thread gets the same bits.
template <typename Accumulator>
OPWRIGHT_DEVICE Accumulator merged(Accumulator own, int count = size()) {
  if (count < kWarp) {
    const unsigned among = mask(count);
    OPWRIGHT_ONE_COPY
    for (int distance = 1; distance < count; distance *= 2) {
      own = with_partner(own, distance, among);
    }
    return own;
  }
  OPWRIGHT_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    own = with_partner(own, distance, ~0u);
  }
  if (count > kWarp) {
    __shared__ uint64_t memory[cuda::kBlockSize / kWarp * ((sizeof(Accumulator) + 7) / 8)];
    const auto of_warp = reinterpret_cast<Accumulator*>(memory);
    const int warps = count / kWarp;
    if (place_in_warp() == 0) {
      of_warp[place_in_block() / kWarp] = own;
    }
    __syncthreads();
    own = of_warp[place_in_warp() & (warps - 1)];
    __syncthreads();  // the next call writes to the same memory
    OPWRIGHT_ONE_COPY
    for (int distance = 1; distance < warps; distance *= 2) {
      own = with_partner(own, distance, ~0u);
    }
  }
  return own;
}

// Calls `change()` unless `place` is null. Threads of a warp that have the same place take turns,
// the lowest first. Atomic additions would come in no fixed order.
template <typename Change>
OPWRIGHT_DEVICE void in_turn(const void* place, const Change& change) {
  const auto address = static_cast<unsigned long long>(reinterpret_cast<uintptr_t>(place));
  const unsigned earlier = __match_any_sync(mask(), address) & ((1u << place_in_warp()) - 1);
  for (int wait = place ? __popc(earlier) : -1; __ballot_sync(mask(), wait >= 0); --wait) {
    if (wait == 0) {
      change();
    }
    __syncwarp(mask());
  }
}

}  // namespace opwright::tensor::team
