// The state of a scan on a GPU: one that a team shares, or one for each column of a row.
#pragma once

#include <opwright/forms/recurrences.h>
#include <opwright/tensor/cuda/memory.cuh>

namespace opwright::tensor {

// What a run of adjacent steps does to a state.
template <typename Rule, typename Number>
struct Steps {
  Number result = Rule::template kStart<Number>;

  OPWRIGHT_DEVICE void take(Number term) { result = Rule::next(result, term); }
  OPWRIGHT_DEVICE Number after(Number state) const { return Rule::next(state, result); }
  OPWRIGHT_DEVICE Steps then(const Steps& later) const { return {later.after(result)}; }
};

template <typename Number>
struct Steps<Linear, Number> {
  Number scale = 1, result = 0;

  OPWRIGHT_DEVICE void take(Number factor, Number term) {
    scale *= factor;
    result = Linear::next(result, factor, term);
  }

  // The product of many factors may overflow while the state is still zero.
  OPWRIGHT_DEVICE Number after(Number state) const {
    return state == 0 ? result : Linear::next(state, scale, result);
  }

  OPWRIGHT_DEVICE Steps then(const Steps& later) const {
    return {scale * later.scale, later.after(result)};
  }
};

namespace team {

// Returns the steps of the threads that come before this one, and leaves those of all in `own`.
template <bool kIsReversed, typename Run>
OPWRIGHT_DEVICE Run earlier_steps(Run& own) {
  Run earlier;
  for (int distance = 1; distance < size() && distance < kWarp; distance *= 2) {
    const Run other = from_partner(own, distance);
    const bool is_later = bool(thread() & distance) != kIsReversed;
    earlier = is_later ? other.then(earlier) : earlier;
    own = is_later ? other.then(own) : own.then(other);
  }
  if (size() > kWarp) {
    __shared__ uint64_t memory[cuda::kBlockSize / kWarp * sizeof(Run) / 8];
    const auto of_warp = reinterpret_cast<Run*>(memory);
    const int warps = size() / kWarp, warp = thread() / kWarp;
    const int place = kIsReversed ? warps - 1 - warp : warp;
    if (thread() % kWarp == 0) {
      of_warp[place] = own;
    }
    __syncthreads();
    own = of_warp[0];
    for (int next = 1; next < warps; ++next) {
      earlier = next == place ? own.then(earlier) : earlier;
      own = own.then(of_warp[next]);
    }
    __syncthreads();  // the next call writes to the same memory
  }
  return earlier;
}

}  // namespace team

// Each thread of the team holds the same state, and must take each step.
template <typename Real, typename V, typename Rule>
class Running {
  using Lane = typename V::value_type;
  using Number = typename Rule::template Number<Lane>;

 public:
  // Takes one step, whose terms are the same in all lanes and threads.
  template <typename... Terms>
  OPWRIGHT_DEVICE V one(const Terms&... terms) {
    return V(static_cast<Lane>(advanced<Rule>(state_, terms[0]...)));
  }

  // Takes a step for each lane of each thread.
  template <bool kIsReversed, typename Lanes, typename... Terms>
  OPWRIGHT_DEVICE V along(Lanes lanes, const Terms&... terms) {
    Steps<Rule, Number> run;
    for_own<kIsReversed>(lanes, [&](int lane) { run.take(terms[lane]...); });
    Number state = team::earlier_steps<kIsReversed>(run).after(state_);
    state_ = run.after(state_);
    V values(0);
    for_own<kIsReversed>(lanes, [&](int lane) {
      values.lanes[lane] = static_cast<Lane>(advanced<Rule>(state, terms[lane]...));
    });
    return values;
  }

 private:
  template <bool kIsReversed, typename Lanes, typename Body>
  OPWRIGHT_DEVICE static void for_own(Lanes lanes, const Body& body) {
    OPWRIGHT_UNROLL
    for (int step = 0; step < kLanes<Real>; ++step) {
      if (const int lane = kIsReversed ? kLanes<Real> - 1 - step : step; lanes.has(lane)) {
        body(lane);
      }
    }
  }

  Number state_ = Rule::template kStart<Number>;
};

// For each team, a state for each of `rows` by `width` positions. Rows are padded to whole packs.
template <typename Real, typename V, typename Rule>
class RunningColumns {
  using Lane = typename V::value_type;
  using Number = typename Rule::template Number<Lane>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  struct Row {
    Number* states;

    template <typename... Terms>
    OPWRIGHT_DEVICE V each(int64_t column, const Terms&... terms) const {
      auto pack = Aligned<Number, kWidth>::read(states + column);
      const V values = V::made([&](int lane) {
        return static_cast<Lane>(advanced<Rule>(pack.items[lane], terms[lane]...));
      });
      pack.write(states + column);
      return values;
    }

    // Each thread of the team must take this step.
    template <typename... Terms>
    OPWRIGHT_DEVICE V one(int64_t column, const Terms&... terms) const {
      Number state = states[column];
      const V value(static_cast<Lane>(advanced<Rule>(state, terms[0]...)));
      team::barrier();
      if (team::leads()) {
        states[column] = state;
      }
      team::barrier();
      return value;
    }
  };

  void allocate(const Device& device, Grid& grid, int64_t rows, int64_t width) {
    rows_ = rows;
    stride_ = (width + kWidth - 1) / kWidth * kWidth;
    memory_.allocate(device, grid, rows_ * stride_);
  }

  OPWRIGHT_DEVICE Row row(int64_t row) const { return {states_ + row * stride_}; }

  // They have taken no step yet.
  OPWRIGHT_DEVICE RunningColumns of_team(const Grid& grid, Span span) const {
    RunningColumns own = *this;
    own.states_ = memory_.of_team(grid);
    team::barrier();
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t first = span.begin + team::thread() * kWidth; first < span.end;
           first += team::size() * kWidth) {
        for (int lane = 0; lane < kWidth; ++lane) {
          own.row(row).states[first + lane] = Rule::template kStart<Number>;
        }
      }
    }
    team::barrier();
    return own;
  }

 private:
  Scratch<Number> memory_;
  Number* states_;
  int64_t rows_, stride_;
};

// Calls `body(first, lanes)` for an innermost loop with a scan along it. All threads take each turn
// together, so at the end of a row some have no lanes.
template <typename Real, bool kIsReversed, bool kHasBytes, typename Body>
OPWRIGHT_DEVICE void for_lanes_in_step(int64_t size, Density<kHasBytes> density, const Body& body) {
  const int64_t step = int64_t{team::size()} * kLanes<Real>;  // a power of two
  for (int64_t done = 0; done < size; done += step) {
    const int64_t start = kIsReversed ? ((size - 1) & -step) - done : done;
    const int64_t first = start + team::thread() * kLanes<Real>;
    if (density.of_packs && start + step <= size) {
      body(first, Whole{});
    } else {
      body(first, Some{size - first});
    }
  }
}

}  // namespace opwright::tensor
