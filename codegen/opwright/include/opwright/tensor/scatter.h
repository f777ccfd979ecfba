// The two ways to do a scatter, which is the gradient of `take`.
#pragma once

#include <opwright/tensor/compensated.h>
#include <opwright/tensor/temporaries.h>
#include <opwright/tensor/windows.h>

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

// Or else each term is added in memory. Each sum has its error `gap` elements on, which a sum of
// at most so many terms does without.
inline constexpr int64_t kFewTerms = 32;

template <typename Real>
C10_ALWAYS_INLINE void add_to_one(Real* sum, int64_t gap, Real term) {
  // As vectors, since scalars would branch on whether a sum is still zero.
  Floats<Real> total(sum[0]), lost(sum[gap]);
  add_compensated(total, lost, Floats<Real>(term));
  sum[0] = first_of(total);
  sum[gap] = first_of(lost);
}

template <typename Real>
struct SlidingSums;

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

  // For positions that are often all the same, or adjacent.
  template <typename Lanes>
  C10_ALWAYS_INLINE void add_near(const Longs<Real>& at, Lanes lanes,
                                  const Floats<Real>& value) const {
    using Long = Longs<Real>;
    const int64_t start = at[0], last = kLanes<Real> - 1;
    const bool is_whole = count_of<Real>(lanes) > last, is_line = is_whole && this->is_dense;
    if (is_whole && are_zero(at - Long(start))) {
      const auto terms = same_bits<Native<Real, kLanes<Real>>>(value);
      add_at(start, folded(terms, [](auto a, auto b) { return a + b; })[0]);
    } else if (is_line && are_zero(at - Long::from(start))) {
      add(start, Whole{}, value);
    } else if (is_line && are_zero(at + Long::from(-start))) {
      add(start - last, Whole{}, permuted(value, Ints<Real>(last) - Ints<Real>::from(0)));
    } else {
      add_runs(*this, at, count_of<Real>(lanes), value);
    }
  }

  // Each of so many `passes` gives a sum one term, unless the step is 0.
  C10_ALWAYS_INLINE SlidingSums<Real> sliding(int64_t offset, int64_t size, int64_t step,
                                              int64_t passes) const {
    return {Line<Real, Real>::shifted(offset, size, step), gap, passes <= kFewTerms && step != 0};
  }

 private:
  C10_ALWAYS_INLINE void add_at(int64_t at, Real term) const {
    add_to_one(reinterpret_cast<Real*>(this->first + at * this->stride), gap, term);
  }

  __attribute__((noinline)) static void add_runs(SumLine line, Longs<Real> given, int count,
                                                 Floats<Real> value) {
    int64_t at[kLanes<Real>];
    Real terms[kLanes<Real>], run = 0;
    given.store(at);
    value.store(terms);
    for (int lane = 0; lane < count; ++lane) {
      run += terms[lane];
      if (lane + 1 == count || at[lane + 1] != at[lane]) {
        line.add_at(at[lane], std::exchange(run, 0));
      }
    }
  }
};

// A dense line of sums that slides with a loop, as the gradient of a window does.
template <typename Real>
struct SlidingSums : Stepped<Line<Real, Real>> {
  using Base = Stepped<Line<Real, Real>>;
  using Base::kWidth, Base::line, Base::offset, Base::size, Base::step;

  int64_t gap;
  bool has_few_terms;

  template <typename All, bool kHasUnitSteps>
  C10_ALWAYS_INLINE void add(int64_t i, InRange<All, kHasUnitSteps>,
                             const Floats<Real>& value) const {
    using Bits = Native<Real, kWidth>;
    const auto terms = same_bits<Bits>(value);
    if (kHasUnitSteps || step == 1) {
      add_adjacent(i + offset, value);
    } else if (const int64_t at = i * step + offset; step == 2) {
      add_adjacent(at, same_bits<Floats<Real>>(shuffled<Interleaved<0>>(terms, Bits{})));
      add_adjacent(at + kWidth, same_bits<Floats<Real>>(shuffled<Interleaved<1>>(terms, Bits{})));
    } else if (has_few_terms) {
#pragma GCC unroll 16
      for (int lane = 0; lane < kWidth; ++lane) {
        sums()[at + lane * step] += terms[lane];
      }
    } else {
      add(i, Whole{}, value);
    }
  }

  template <typename Lanes>
  C10_ALWAYS_INLINE void add(int64_t i, Lanes lanes, const Floats<Real>& value) const {
    Real terms[kWidth];
    value.store(terms);
    add_each(sums(), size, has_few_terms ? 0 : gap, i * step + offset, step, terms,
             count_of<Real>(lanes));
  }

 private:
  C10_ALWAYS_INLINE Real* sums() const { return reinterpret_cast<Real*>(line.first); }

  C10_ALWAYS_INLINE void add_adjacent(int64_t at, const Floats<Real>& terms) const {
    has_few_terms ? line.store(at, Whole{}, line.load(at, Whole{}) + terms)
                  : SumLine<Real>{line, gap}.add(at, Whole{}, terms);
  }

  __attribute__((noinline)) static void add_each(Real* sums, int64_t size, int64_t gap, int64_t at,
                                                 int64_t step, const Real* terms, int count) {
    for (int lane = 0; lane < count; ++lane, at += step) {
      Real* const sum = sums + std::max<int64_t>(std::min(at, size - 1), 0);
      gap ? add_to_one(sum, gap, terms[lane]) : void(*sum += terms[lane]);
    }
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
      add_to_one(reinterpret_cast<Real*>(this->find(lane, at...)), gap, values[lane]);
    }
  }

  // For a scatter of so many `terms` in all.
  template <typename Lanes, typename... At>
  C10_ALWAYS_INLINE void scatter_of(int64_t terms, Lanes lanes, const Floats<Real>& value,
                                    const At&... at) const {
    if (terms > kFewTerms) {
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
