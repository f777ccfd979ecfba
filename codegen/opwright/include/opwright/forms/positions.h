// The forms that go to positions which the data decides, one lane at a time: a scatter that is no
// sum of floats, and `put`.
#pragma once

#include <opwright/tensor/picks.h>
#include <opwright/tensor/temporaries.h>

namespace opwright::tensor {

template <typename Real, typename T, typename Rule, int kAxes>
struct PickedView : Tensor<Real, T, kAxes> {
  template <typename Lanes, typename V, typename... At>
  C10_ALWAYS_INLINE void scatter(Lanes lanes, const V& value, const At&... at) const {
    T terms[kLanes<Real>];
    value.store(terms);
    const int count = count_of<Real>(lanes);
#pragma GCC unroll 1
    for (int lane = 0; lane < count; ++lane) {
      T& result = *reinterpret_cast<T*>(this->find(lane, at...));
      result = Rule::with(result, terms[lane]);
    }
  }
};

template <typename Real, typename T, typename Rule, int kAxes>
class Picked : public Temporary<Real, T, kAxes> {
  using Base = Temporary<Real, T, kAxes>;

 public:
  using Base::Base;

  C10_ALWAYS_INLINE PickedView<Real, T, Rule, kAxes> view() const { return {Base::view()}; }
  void clear() { std::fill_n(this->buffer_.data(), this->count_, Rule::template kStart<T>); }
};

C10_ALWAYS_INLINE int64_t position_in(int64_t position, int) { return position; }

template <typename Real, typename Int>
C10_ALWAYS_INLINE int64_t position_in(const Integers<Real, Int>& positions, int lane) {
  return positions[lane];
}

// Stores the lanes that `counts` marks, in order.
template <typename Real, typename Lanes, typename Target, typename V, typename... At>
C10_ALWAYS_INLINE void put(Lanes lanes, const Target& target, const V& value,
                           const Longs<Real>& counts, const At&... at) {
  typename V::value_type values[kLanes<Real>];
  value.store(values);
  const int count = count_of<Real>(lanes);
#pragma GCC unroll 1
  for (int lane = 0; lane < count; ++lane) {
    if (counts[lane]) {
      target.set(V(values[lane]), position_in(at, lane)...);
    }
  }
}

}  // namespace opwright::tensor
