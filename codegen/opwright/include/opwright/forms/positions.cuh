// The forms that go to positions which the data decides, one lane at a time: a scatter that is no
// sum of floats, and `put`. Where all threads walk all lanes, each takes the places that it owns.
#pragma once

#include <opwright/tensor/picks.h>

#include <opwright/tensor/cuda/memory.cuh>

namespace opwright::tensor {

template <typename Lanes, typename T>
OPWRIGHT_DEVICE bool is_own(const T* place) {
  const auto owner = reinterpret_cast<uintptr_t>(place) / sizeof(T) & (team::size() - 1);
  return !std::is_same_v<Lanes, Shared> || owner == team::thread();
}

template <typename Real, typename T, typename Rule, int kAxes>
struct Picked : Temporary<Real, T, kAxes> {
  struct Clearing {
    T* data;
    T start;
    OPWRIGHT_DEVICE void operator()(int64_t i) const { data[i] = start; }
  };

  void clear(const Device& device) const {
    cuda::launch(Clearing{this->data_, kStart}, this->count_, device.stream);
  }

  OPWRIGHT_DEVICE Picked of_team() const { return {Picked::Temporary::of_team()}; }

  OPWRIGHT_DEVICE void clear() const {
    for (int64_t i = team::thread(); i < this->count_; i += team::size()) {
      this->data_[i] = kStart;
    }
    team::barrier();
  }

  template <typename Lanes, typename V, typename... At>
  OPWRIGHT_DEVICE void scatter(Lanes lanes, const V& value, const At&... at) const {
    if constexpr (std::is_same_v<Lanes, First>) {
      scatter(Some{team::leads()}, value, at...);
    } else {
      OPWRIGHT_UNROLL
      for (int lane = 0; lane < kLanes<Real>; ++lane) {
        T* const result = lanes.has(lane) ? this->find(lane, at...) : nullptr;
        if (result && is_own<Lanes>(result)) {
          *result = Rule::with(*result, value[lane]);
        }
      }
    }
  }

 private:
  static constexpr T kStart = Rule::template kStart<T>;
};

OPWRIGHT_DEVICE int64_t position_in(int64_t position, int) { return position; }

template <int kCount>
OPWRIGHT_DEVICE int64_t position_in(const Pack<int64_t, kCount>& positions, int lane) {
  return positions[lane];
}

// Stores the lanes that `counts` marks, in order.
template <typename Real, typename Lanes, typename T, int kAxes, typename V, typename... At>
OPWRIGHT_DEVICE void put(Lanes lanes, const Tensor<Real, T, kAxes>& target, const V& value,
                         const Longs<Real>& counts, const At&... at) {
  if constexpr (std::is_same_v<Lanes, First>) {
    put<Real>(Some{team::leads()}, target, value, counts, at...);
  } else {
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      T* const place = target.address(position_in(at, lane)...);
      if (lanes.has(lane) && counts[lane] && is_own<Lanes>(place)) {
        *place = Elements<Real, T>::stored(value[lane]);
      }
    }
  }
}

// The positions that a loop takes, if a `put` may skip it.
struct Span {
  static constexpr int64_t begin = 0;
  int64_t end;

  OPWRIGHT_DEVICE explicit Span(int64_t size) : end(size) {}
  OPWRIGHT_DEVICE Span before(int64_t limit) const { return Span(limit < end ? limit : end); }
};

}  // namespace opwright::tensor
