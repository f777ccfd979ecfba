// The lines that slide with a loop, as those of a window do. Beyond its ends, a line repeats them.
#pragma once

#include <opwright/tensor/lines.h>
#include <opwright/tensor/spans.h>

namespace opwright::tensor {

// Offsets and steps below it cannot overflow in the sums that find a range.
inline constexpr int64_t kFarthest = int64_t{1} << 30;

// It is read at a distance from the loop's position.
template <typename Line>
struct Shifted {
  using Value = typename Line::Value;
  using Lane = typename Line::Lane;
  static constexpr int64_t kWidth = Line::kWidth;

  Line line;
  int64_t offset, size;
  bool is_dense;

  C10_ALWAYS_INLINE bool is_plain() const { return line.is_plain(); }
  C10_ALWAYS_INLINE bool has_unit_step() const { return true; }
  C10_ALWAYS_INLINE bool is_near() const { return offset > -kFarthest && offset < kFarthest; }

  // The positions of the loop at which a whole vector is in range.
  C10_ALWAYS_INLINE Span in_range() const {
    return is_near() ? Span(-offset, size - offset - kWidth + 1) : Span(0);
  }

  template <typename Lanes>
  C10_ALWAYS_INLINE void look_ahead(int64_t i, Lanes lanes) const {
    line.look_ahead(i + offset, lanes);
  }

  template <typename All, bool kHasUnitSteps>
  C10_ALWAYS_INLINE Value load(int64_t i, InRange<All, kHasUnitSteps>) const {
    return line.load(i + offset, All{});
  }

  template <typename Lanes>
  C10_ALWAYS_INLINE Value load(int64_t i, Lanes lanes) const {
    const int64_t at = i + offset;
    if (C10_LIKELY(at >= 0 && at <= size - kWidth)) {
      return line.load(at, lanes);
    }
    if constexpr (!std::is_same_v<Lanes, Scattered>) {
      if (size < kWidth && size > 0 && at >= size - 1) {  // as a short state before a long row is
        return line.load_apart(size - 1, 0);
      }
      if (size >= kWidth) {
        const int64_t first = at < 0 ? 0 : size - kWidth;
        using All = std::conditional_t<std::is_same_v<Lanes, Spaced>, Spaced, Whole>;
        return moved(line.load(first, All{}), std::clamp(at - first, -kWidth, kWidth));
      }
    }
    return load_each(at, 1);
  }

 protected:
  C10_ALWAYS_INLINE Value load_each(int64_t at, int64_t step) const {
    Lane values[kWidth];
    read_each(values, line.first, *line.axis, at, step, size);
    return Line::As::load(values);
  }

 private:
  // Each lane takes the one that lies so much further on, or else the nearest.
  C10_ALWAYS_INLINE static Value moved(const Value& value, int64_t distance) {
    const auto given = same_bits<Native<Lane, kWidth>>(value);
#ifdef __clang__
    auto result = given;
    for (int lane = 0; lane < kWidth; ++lane) {
      result[lane] = given[std::clamp<int64_t>(lane + distance, 0, kWidth - 1)];
    }
    return same_bits<Value>(result);
#else
    using Number = std::conditional_t<sizeof(Lane) == 4, int32_t, int64_t>;
    static constexpr auto kNumbers = [] {
      std::array<Number, 3 * kWidth> numbers{};
      for (int64_t at = 0; at < 3 * kWidth; ++at) {
        numbers[at] = std::clamp<int64_t>(at - kWidth, 0, kWidth - 1);
      }
      return numbers;
    }();
    Native<Number, kWidth> sources;
    std::memcpy(&sources, &kNumbers[kWidth + distance], sizeof(sources));
    return same_bits<Value>(__builtin_shuffle(given, sources));
#endif
  }

  __attribute__((noinline)) static void read_each(Lane* values, char* first, const Axis& axis,
                                                  int64_t at, int64_t step, int64_t size) {
    for (int lane = 0; lane < kWidth; ++lane) {
      const int64_t own = std::max<int64_t>(std::min(at + lane * step, size - 1), 0);
      values[lane] =
          Line::As::one(axis, first + (axis.dims ? offset_in_dims(axis, own) : own * axis.stride));
    }
  }
};

// It moves by `step` for each position of the loop. That may be any number.
template <typename Line>
struct Stepped : Shifted<Line> {
  using Base = Shifted<Line>;
  using Base::kWidth, Base::line, Base::offset, Base::size;
  using typename Base::Value;

  int64_t step;

  // With the gap after the last lane, since a load may take that too.
  C10_ALWAYS_INLINE Span in_range() const {
    if (step == 1) {
      return Base::in_range();
    }
    if (step < 1 || step >= kFarthest || !this->is_near()) {
      return Span(0);
    }
    const auto steps = [this](int64_t length) { return step == 2 ? length / 2 : length / step; };
    return {steps(step - 1 - offset), steps(size - offset) - kWidth + 1};
  }

  C10_ALWAYS_INLINE bool has_unit_step() const { return step == 1; }

  template <typename Lanes>
  C10_ALWAYS_INLINE void look_ahead(int64_t i, Lanes lanes) const {
    line.look_ahead(i * step + offset, lanes);
  }

  template <typename All>
  C10_ALWAYS_INLINE void look_ahead(int64_t i, InRange<All, true> lanes) const {
    Base::look_ahead(i, lanes);
  }

  template <typename All, bool kHasUnitSteps>
  C10_ALWAYS_INLINE Value load(int64_t i, InRange<All, kHasUnitSteps>) const {
    if (kHasUnitSteps || step == 1) {
      return line.load(i + offset, All{});
    }
    const int64_t at = i * step + offset;
    if (step == 2) {
      using Bits = Native<typename Line::Lane, kWidth>;
      return same_bits<Value>(shuffled<EverySecond<0>>(
          same_bits<Bits>(line.load(at, All{})), same_bits<Bits>(line.load(at + kWidth, All{}))));
    }
    return line.load_apart(at, step);
  }

  template <typename Lanes>
  C10_ALWAYS_INLINE Value load(int64_t i, Lanes lanes) const {
    return step == 1 ? Base::load(i, lanes) : this->load_each(i * step + offset, step);
  }
};

// Where whole vectors of all the lines of a loop are in range.
struct Inside {
  Span span;
  bool has_unit_steps;
};

template <typename... Lines>
C10_ALWAYS_INLINE Inside in_range(const Lines&... lines) {
  Span all(INT64_MAX);
  const auto keep_to = [&](Span own) { all = all.from(own.begin).before(own.end); };
  (keep_to(lines.in_range()), ...);
  return {all, (lines.has_unit_step() && ...)};
}

// The body of a loop. The vectors that are `inside` need no masks, and get a loop of their own,
// since the code for the ends would take their registers.
template <typename Body>
struct Sliding {
  Inside inside;
  Body body;

  template <typename... Arguments>
  C10_ALWAYS_INLINE void operator()(Arguments&&... arguments) const {
    body(arguments...);
  }

  // Takes the whole vectors from `i` to `end`, and returns where they stop.
  template <typename All, int64_t kWidth, typename... Totals>
  C10_ALWAYS_INLINE int64_t slide(int64_t i, int64_t end, Totals&... totals) const {
    const int64_t last = end - kWidth, last_inside = std::min(last, inside.span.end - 1);
    const auto run = [&](auto lanes) OPWRIGHT_STEP {
      for (; i <= last_inside; i += kWidth) {
        math::keep_branches();
        body(i, lanes, totals...);
      }
    };
    while (i <= last) {
      if (i >= inside.span.begin && i <= last_inside) {
        inside.has_unit_steps ? run(InRange<All, true>{}) : run(InRange<All, false>{});
      } else {
        math::keep_branches();
        body(i, All{}, totals...);
        i += kWidth;
      }
    }
    return i;
  }
};

template <typename Body>
inline constexpr bool kSlides = false;
template <typename Body>
inline constexpr bool kSlides<Sliding<Body>> = true;

template <typename Body>
C10_ALWAYS_INLINE Sliding<Body> sliding(Inside inside, const Body& body) {
  return {inside, body};
}

}  // namespace opwright::tensor
