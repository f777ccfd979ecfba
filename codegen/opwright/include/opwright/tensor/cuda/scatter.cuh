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
    const Line<Real, Real> errors{this->first + gap, this->stride, this->is_dense};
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
    const int64_t bytes = this->count_ * sizeof(Real);
    cuda::check(cudaMemsetAsync(this->data_, 0, bytes, cudaStream_t(device.stream)));
  }

  OPWRIGHT_DEVICE Scatter of_team() const { return {Scatter::Temporary::of_team()}; }

  OPWRIGHT_DEVICE void clear() const {
    for (int64_t i = team::thread(); i < this->count_; i += team::size()) {
      this->data_[i] = 0;
    }
    team::barrier();
  }

  template <typename... At>
  OPWRIGHT_DEVICE SumLine<Real> line(const At&... at) const {
    return {Tensor<Real, Real, kAxes>::line(at...), this->gap_};
  }

  template <typename Lanes, typename... At>
  OPWRIGHT_DEVICE void scatter(Lanes lanes, const Floats<Real>& value, const At&... at) const {
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kLanes<Real>; ++lane) {
      Real* const sum = lanes.has(lane) ? this->find(lane, at...) : nullptr;
      const bool is_own = ((sum - this->data_) & (team::size() - 1)) == team::thread();
      if (sum && (is_own || !std::is_same_v<Lanes, Shared>)) {
        add_compensated(sum[0], sum[this->gap_], value[lane]);
      }
    }
  }

  template <typename... At>
  OPWRIGHT_DEVICE void scatter(First, const Floats<Real>& value, const At&... at) const {
    scatter(Some{team::leads()}, value, at...);
  }
};

}  // namespace opwright::tensor
