// The forms that go to positions which the data decides, one lane at a time: a scatter that is no
// sum of floats, and `put`.
#pragma once

#include <opwright/tensor/picks.h>

#include <opwright/tensor/cuda/memory.cuh>

namespace opwright::tensor {

template <typename Real, typename T, typename Rule, int kAxes>
struct Picked : Temporary<Real, T, kAxes> {
  struct Clearing {
    T* data;
    T start;
    OPWRIGHT_DEVICE void operator()(int64_t i) const { data[i] = start; }
  };

  void clear(const Device& device) const {
    cuda::launch(Clearing{this->data(), kStart}, device.samples * this->gap_, device.stream);
  }

  OPWRIGHT_DEVICE Picked of_team(const Grid& grid) const {
    return {Picked::Temporary::of_team(grid)};
  }

  OPWRIGHT_DEVICE void clear() const {
    for (int64_t i = team::thread(); i < this->count_; i += team::size()) {
      this->first_of_sample()[i] = kStart;
    }
    team::barrier();
  }

  template <typename Lanes, typename V, typename... At>
  OPWRIGHT_DEVICE void scatter(Lanes lanes, const V& value, const At&... at) const {
    const auto pick = [&](int lane, char* place) {
      T& result = *reinterpret_cast<T*>(place);
      result = Rule::with(result, value[lane]);
    };
    this->for_places(lanes, [](int) { return true; }, pick, at...);
  }

 private:
  static constexpr T kStart = Rule::template kStart<T>;
};

// Stores the lanes that `counts` marks, in order.
template <typename Real, typename Lanes, typename Target, typename V, typename... At>
OPWRIGHT_DEVICE void put(Lanes lanes, const Target& target, const V& value,
                         const Longs<Real>& counts, const At&... at) {
  target.for_places(
      lanes, [&](int lane) { return counts[lane] != 0; },
      [&](int lane, char* place) { target.elements().write(place, value[lane]); }, at...);
}

}  // namespace opwright::tensor
