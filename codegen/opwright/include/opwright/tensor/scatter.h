// The sums of a scatter, which is the gradient of `take`. Each has its error `gap` elements on.
#pragma once

#include <opwright/tensor/compensated.h>
#include <opwright/tensor/temporaries.h>

namespace opwright::tensor {

template <typename Real>
struct SumLine : Line<Real, Real> {
  int64_t gap;

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(int64_t i, Lanes lanes, const Floats<Real>& value) const {
    const Line<Real, Real> errors{this->first + gap * sizeof(Real), this->axis, this->is_dense};
    Floats<Real> sum = this->load(i, lanes), lost = errors.load(i, lanes);
    add_compensated(sum, lost, value);
    this->store(i, lanes, sum);
    errors.store(i, lanes, lost);
  }
};

template <typename Real, int kAxes>
struct Sums : Tensor<Real, Real, kAxes> {
  int64_t gap;

  template <typename... At>
  C10_ALWAYS_INLINE SumLine<Real> line(const At&... at) const {
    return {Tensor<Real, Real, kAxes>::line(at...), gap};
  }

  template <typename Lanes, typename... At>
  C10_ALWAYS_INLINE void scatter_add(Lanes lanes, const Floats<Real>& value,
                                     const At&... at) const {
    Real values[kLanes<Real>];
    value.store(values);
#pragma GCC unroll 1
    for (int lane = 0; lane < count_of<Real>(lanes); ++lane) {
      Real* const sum = reinterpret_cast<Real*>(this->find(lane, at...));
      add_compensated(sum[0], sum[gap], values[lane]);
    }
  }
};

template <typename Real, int kAxes>
class Scatter : public Temporary<Real, Real, kAxes, 2> {
  using Base = Temporary<Real, Real, kAxes, 2>;

 public:
  using Base::Base;

  C10_ALWAYS_INLINE Sums<Real, kAxes> view() const { return {Base::view(), this->count_}; }
  void clear() { std::memset(this->buffer_.data(), 0, this->count_ * sizeof(Real)); }
};

}  // namespace opwright::tensor
