// The ways in which a team walks a loop. A `body` of an innermost one takes the position of a pack,
// and its lanes.
#pragma once

#include <opwright/tensor/cuda/grid.cuh>

namespace opwright::tensor {

// Whether all the lines of a loop move a pack at once. A line of bytes is better off with two.
template <bool kHasBytes>
struct Density {
  bool of_packs = false, of_two_packs = false;
};

template <typename... Lines>
OPWRIGHT_DEVICE auto are_dense(const Lines&... lines) {
  const bool of_packs = (true & ... & lines.is_dense);
  return Density<(false || ... || Lines::kHasBytes)>{
      of_packs, bool((of_packs & ... & lines.takes_two_packs()))};
}

// For a loop that may begin anywhere.
using Unaligned = Density<false>;

template <typename Real, bool kHasBytes, typename Body>
OPWRIGHT_DEVICE void for_lanes(Span span, Density<kHasBytes> density, const Body& body) {
  constexpr int kWidth = kLanes<Real>;
  const int step = team::size() * kWidth, own = team::thread() * kWidth;
  if (kHasBytes && density.of_two_packs) {
    const int64_t end = span.end & -(2 * kWidth);
    OPWRIGHT_ONE_COPY
    for (int64_t first = span.begin + 2 * own; first < end; first += 2 * step) {
      body(first, Whole{Whole::kFirstOfTwo});
      body(first + kWidth, Whole{Whole::kSecondOfTwo});
    }
    span = span.from(end);
  }
  int64_t first = span.begin + own;
  if (density.of_packs) {
    OPWRIGHT_ONE_COPY
    for (; first + kWidth <= span.end; first += step) {
      body(first, Whole{});
    }
  }
  OPWRIGHT_ONE_COPY
  for (; first < span.end; first += step) {
    body(first, Some{span.end - first});
  }
}

// What a tile of `Cut::kPacks` has for this thread.
template <typename Real>
OPWRIGHT_DEVICE Span own_pack(Span tile) {
  return tile.from(tile.begin + team::thread() * kLanes<Real>);
}

// For the one pack at the start of `span`, if there is any.
template <typename Real, bool kHasBytes, typename Body>
OPWRIGHT_DEVICE void for_pack(Span span, Density<kHasBytes> density, const Body& body) {
  if (density.of_packs && span.begin + kLanes<Real> <= span.end) {
    body(span.begin, Whole{});
  } else if (span.begin < span.end) {
    body(span.begin, Some{span.end - span.begin});
  }
}

// For a scatter whose lanes may meet. One warp takes an element in each thread, so that it can
// settle that by `team::in_turn`.
template <typename Body>
OPWRIGHT_DEVICE void for_lanes_in_order(Span span, const Body& body) {
  const int step = team::size() < team::kWarp ? team::size() : team::kWarp;
  for (int64_t start = span.begin; start < span.end && team::thread() < step; start += step) {
    const int64_t own = start + team::thread();
    body(own, InOrder{{own < span.end}});
  }
}

// For an outer loop of which few turns have work. Each thread tests a pack of them, and then all
// call `body(turn)` for those that pass, in order.
template <typename Real, bool kHasBytes, typename Test, typename Body>
OPWRIGHT_DEVICE void for_each_where(int64_t size, Density<kHasBytes> density, const Test& test,
                                    const Body& body) {
  constexpr int kWidth = kLanes<Real>;
  const int threads = team::size() < team::kWarp ? team::size() : team::kWarp;
  const int own = team::thread() & (threads - 1), first = team::place_in_warp() - own;
  for (int64_t start = 0; start < size; start += threads * kWidth) {
    unsigned passed = 0;
    for_pack<Real>(Span(start + own * kWidth, size), density, [&](int64_t turn, auto lanes) {
      const Bools<Real> holds = test(turn, lanes);
      OPWRIGHT_UNROLL
      for (int lane = 0; lane < kWidth; ++lane) {
        passed |= unsigned{lanes.has(lane) && holds[lane]} << lane;
      }
    });
    for (unsigned live = __ballot_sync(team::mask(), passed) & team::mask(); live;
         live &= live - 1) {
      const int thread = __ffs(live) - 1;
      for (unsigned turns = __shfl_sync(team::mask(), passed, thread); turns; turns &= turns - 1) {
        body(start + (thread - first) * kWidth + __ffs(turns) - 1);
      }
    }
  }
}

}  // namespace opwright::tensor
