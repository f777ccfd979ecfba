// The sums of a scatter, which is the gradient of `take`. Each has its error `gap` elements on.
#pragma once

#include <opwright/tensor/compensated.h>

#include <opwright/tensor/cuda/memory.cuh>

namespace opwright::tensor {

template <typename Real>
struct SumLine : Line<Real, Real> {
  int64_t gap;

  template <typename Lanes>
  OPWRIGHT_DEVICE void add(int64_t i, Lanes lanes, const Floats<Real>& value) const {
    const Line<Real, Real> errors{this->first + gap * sizeof(Real), this->stride, this->is_dense,
                                  this->is_repeated};
    Floats<Real> sum = this->load(i, lanes), lost = errors.load(i, lanes);
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      add_compensated(sum.lanes[lane], lost.lanes[lane], value[lane]);
    }
    this->store(i, lanes, sum);
    errors.store(i, lanes, lost);
  }
};

template <typename Real, int kAxes>
struct Scatter : Temporary<Real, Real, kAxes, /*kHasErrors=*/true> {
  void clear(const Device& device) const {
    const int64_t bytes = device.samples * this->sample_stride_;
    cuda::check(cudaMemsetAsync(this->data_, 0, bytes, cudaStream_t(device.stream)));
  }

  OPWRIGHT_DEVICE Scatter of_team(const Grid& grid) const {
    return {Scatter::Temporary::of_team(grid)};
  }

  OPWRIGHT_DEVICE void clear() const {
    for (int64_t i = team::thread(); i < this->count_; i += team::size()) {
      this->first_of_sample()[i] = 0;
    }
    team::barrier();
  }

  template <typename... At>
  OPWRIGHT_DEVICE SumLine<Real> line(const At&... at) const {
    return {Tensor<Real, Real, kAxes>::line(at...), this->gap_};
  }

  template <typename Lanes, typename... At>
  OPWRIGHT_DEVICE void scatter(Lanes lanes, const Floats<Real>& value, const At&... at) const {
    const auto add = [&](int lane, char* place) {
      Real* const sum = reinterpret_cast<Real*>(place);
      add_compensated(sum[0], sum[this->gap_], value[lane]);
    };
    this->for_places(lanes, [](int) { return true; }, add, at...);
  }
};

// For a line that a loop has not asked whether it is dense.
template <typename Real, typename Lanes>
OPWRIGHT_DEVICE Some as_some(Lanes lanes) {
  if constexpr (std::is_same_v<Lanes, Whole>) {
    return {kLanes<Real>};
  } else {
    return lanes;
  }
}

// The positions of a scatter's terms, which torch sorts so that each result can fetch its own.
template <typename Real, int kAxes>
struct Positions : Temporary<Real, int64_t, kAxes> {
  void sort(const Device& device, const Temporary<Real, int64_t, 1>& groups, int64_t count,
            int64_t size) const {
    device.sort({this->data(), groups.data(), count, size, this->elements_a_sample(),
                 groups.elements_a_sample()});
  }
};

}  // namespace opwright::tensor
