// The two ways to do a scatter, which is the gradient of `take`.
#pragma once

#include <opwright/tensor/compensated.h>
#include <opwright/tensor/temporaries.h>

namespace opwright::tensor {

// Sorts the terms by their positions, so that each position can then sum its own. `_Groups` in
// compiler/forms/gather.py says what it leaves in its memory.
template <typename Real>
class Grouping {
 public:
  Grouping(int64_t* memory, int64_t size, int64_t terms)
      : starts_(memory), positions_(memory + size + 1 + terms), size_(size) {}

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(Lanes lanes, const Longs<Real>& position) {
    for (int lane = 0; lane < count_of<Real>(lanes); ++lane) {
      positions_[count_++] = position[lane];
    }
  }

  void carry() {}

  __attribute__((noinline)) void finish() const {
    std::fill_n(starts_, size_ + 1, 0);
    for (int64_t term = 0; term < count_; ++term) {
      ++starts_[positions_[term]];
    }
    for (int64_t position = 0, end = size_ + 1; position <= size_; ++position) {
      starts_[position] = end += starts_[position];
    }
    for (int64_t term = count_; term-- > 0;) {
      starts_[--starts_[positions_[term]]] = term;
    }
  }

 private:
  int64_t* starts_;
  int64_t* positions_;
  int64_t size_, count_ = 0;
};

// Or else each term is added in memory. Each sum has its error `gap` elements on.
template <typename Real>
struct SumLine : Line<Real, Real> {
  int64_t gap;

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(int64_t i, Lanes lanes, const Floats<Real>& value) const {
    Line<Real, Real> errors = *this;
    errors.first += gap * sizeof(Real);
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
  C10_ALWAYS_INLINE void scatter(Lanes lanes, const Floats<Real>& value, const At&... at) const {
    Real values[kLanes<Real>];
    value.store(values);
    const int count = count_of<Real>(lanes);
#pragma GCC unroll 1
    for (int lane = 0; lane < count; ++lane) {
      Real* const sum = reinterpret_cast<Real*>(this->find(lane, at...));
      // As vectors, since scalars would branch on whether a sum is still zero.
      Floats<Real> total(sum[0]), lost(sum[gap]);
      add_compensated(total, lost, Floats<Real>(values[lane]));
      sum[0] = first_of(total);
      sum[gap] = first_of(lost);
    }
  }

  // For a scatter of so many `terms` in all. A few of them need no compensation.
  template <typename Lanes, typename... At>
  C10_ALWAYS_INLINE void scatter_of(int64_t terms, Lanes lanes, const Floats<Real>& value,
                                    const At&... at) const {
    if (terms > 32) {
      return scatter(lanes, value, at...);
    }
    Real values[kLanes<Real>];
    value.store(values);
    for (int lane = 0; lane < count_of<Real>(lanes); ++lane) {
      *reinterpret_cast<Real*>(this->find(lane, at...)) += values[lane];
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
