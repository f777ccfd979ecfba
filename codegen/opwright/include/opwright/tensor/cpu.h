// Runs the loops of a tensor formula on the CPU.
//
// A loop that reduces is cut into pieces by its sizes alone. Each piece has accumulators of its
// own, and they are merged in order. So no bit of a result depends on the number of threads.
#pragma once

#include <opwright/forms/positions.h>
#include <opwright/forms/random.h>
#include <opwright/forms/ranking.h>
#include <opwright/forms/scans.h>
#include <opwright/tensor/columns.h>
#include <opwright/tensor/deviations.h>
#include <opwright/tensor/division.h>
#include <opwright/tensor/scatter.h>
#include <opwright/tensor/windows.h>
#include <opwright/vector_skips.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <tuple>

namespace opwright::tensor {

// In additions. Less is not worth a thread.
inline constexpr int64_t kLeastWork = 1 << 17;

// `turns` of a loop, each of which costs `work`.
struct Range {
  int64_t turns;
  int64_t work;
  int64_t unit = 1;  // a piece starts at a multiple of this
  // Whether a long turn can be spread over threads itself.
  bool splits_inside = false;

  int64_t units() const { return (turns + unit - 1) / unit; }
  int64_t start(int64_t piece, int64_t pieces) const {
    return std::min(turns, (units() / pieces * piece + units() % pieces * piece / pieces) * unit);
  }
  // As a double, because an expanded tensor can have any number of elements.
  int64_t shares() const { return std::min(1e6, static_cast<double>(turns) * work / kLeastWork); }

  // For accumulators that hold so many `results`. Each piece has to clear and to merge them all, so
  // their pieces grow slowly, and with the turns alone if each turn adds once to each result.
  int64_t pieces(int64_t results) const {
    if (results == 0) {
      return std::clamp<int64_t>(std::min(shares(), units()), 1, 64);
    }
    const double terms = static_cast<double>(turns) * std::max<int64_t>(1, work / results / 64);
    int64_t count = 1;
    const double least =
        splits_inside ? 32 : 128;  // the loops around an inner one have threads too
    while (count < 32 && least * count * count <= terms && 2 * count <= turns) {
      count *= 2;
    }
    return count;
  }

  // How many threads should share this many tasks.
  int64_t threads_for(int64_t tasks, const Threads& threads) const {
    const int64_t available = shares() < 2 ? 1 : threads.available();
    const bool is_uneven = tasks < 4 * available && tasks % available != 0;
    return splits_inside && is_uneven && work >= 2 * available * kLeastWork
               ? 1
               : std::min({available, tasks, shares()});
  }
};

template <typename... Totals>
struct Pieces {
  using Body = c10::function_ref<void(int64_t begin, int64_t end, Totals&...)>;
  using Own = std::tuple<Totals...>;

  __attribute__((noinline)) static void run(const Threads& threads, Range range, Body body,
                                            Totals&... totals) {
    const int64_t results = (0 + ... + (totals.extent().rows * totals.extent().width));
    const int64_t count = range.pieces(results);
    if (count == 1) {
      return body(0, range.turns, totals...);
    }
    const auto fill = [&](int64_t piece) {
      auto own = std::make_unique<Own>(totals.extent()...);
      const int64_t begin = range.start(piece, count), end = range.start(piece + 1, count);
      std::apply([&](Totals&... parts) { body(begin, end, parts...); }, *own);
      return own;
    };
    std::unique_ptr<Own> parts[64];
    if (const int64_t most = range.threads_for(count, threads); most > 1) {
      threads.run(count, most, [&](int64_t first, int64_t end) {
        for (int64_t piece = first; piece < end; ++piece) {
          parts[piece] = fill(piece);
        }
      });
    }
    for (int64_t piece = 0; piece < count; ++piece) {
      const std::unique_ptr<Own> own = parts[piece] ? std::move(parts[piece]) : fill(piece);
      std::apply([&](const Totals&... later) { (totals.merge(later), ...); }, *own);
    }
  }
};

// With nothing to reduce, the cuts may follow the threads.
template <>
struct Pieces<> {
  __attribute__((noinline)) static void run(const Threads& threads, Range range,
                                            c10::function_ref<void(int64_t, int64_t)> body) {
    const int64_t count = range.units(), most = range.threads_for(count, threads);
    if (most <= 1) {
      return body(0, range.turns);
    }
    threads.run(count, most, [&](int64_t first, int64_t end) {
      body(first * range.unit, std::min(end * range.unit, range.turns));
    });
  }
};

// A copy of an accumulator can stay in registers from one turn to the next.
template <typename Total>
using Held = std::conditional_t<std::is_base_of_v<InRegisters, Total>, Total, Total&>;

template <typename Total>
C10_ALWAYS_INLINE void put_back(Total& total, const Total& held) {
  if constexpr (std::is_base_of_v<InRegisters, Total>) {
    total = held;
  }
}

template <typename Body, typename... Totals>
C10_ALWAYS_INLINE void for_turns(const Threads& threads, int64_t first, Range range,
                                 const Body& body, Totals&... totals) {
  const auto piece = [body, first](int64_t begin, int64_t end, Totals&... own)
                         __attribute__((noinline)) {
                           const Body near = body;  // no store can change a local copy
                           [&](Held<Totals>... held) OPWRIGHT_STEP {
                             for (int64_t turn = first + begin; turn < first + end; ++turn) {
                               near(turn, held...);
                             }
                             (put_back(own, held), ...);
                           }(own...);
                         };
  const bool has_columns = (false || ... || (totals.extent().rows > 0));
  if (!has_columns && static_cast<double>(range.turns) * range.work < 2 * kLeastWork) {
    return piece(0, range.turns, totals...);
  }
  Pieces<Totals...>::run(threads, range, piece, totals...);
}

// Calls `body(turn, totals...)` for each turn of the outermost loop.
template <typename Body, typename... Totals>
C10_ALWAYS_INLINE void for_each_row(const Threads& threads, Span span, int64_t work,
                                    const Body& body, Totals&... totals) {
  for_turns(threads, span.begin, {span.size(), work, 1, true}, body, totals...);
}

// The same for a loop further in.
template <typename Body, typename... Totals>
C10_ALWAYS_INLINE void for_each(const Threads& threads, Span span, int64_t work, const Body& body,
                                Totals&... totals) {
  for_turns(threads, span.begin, {span.size(), work}, body, totals...);
}

// The accumulators carry before each block but the first. Each way through a loop keeps to that,
// so that the strides of a tensor change no bit.
template <typename Real>
inline constexpr int64_t kBlock = 32 * kLanes<Real>;

// Whether to carry after one of so many `lines`. Short ones share a block.
template <typename Real>
C10_ALWAYS_INLINE bool ends_block(int64_t line, int64_t lines, int64_t length) {
  return line + 1 == lines || uint64_t((line + 1) * length) % kBlock<Real> < uint64_t(length);
}

// For any strides and dtypes. It is a function of its own, since its calls would make the other
// loops spill their registers.
template <typename Real, typename Body, typename... Totals>
__attribute__((noinline)) void in_any_steps(int64_t begin, int64_t end, const Body& body,
                                            Totals&... totals) {
  for (int64_t i = begin; i < end; i += kLanes<Real>) {
    if (i > begin && (i - begin) % kBlock<Real> == 0) {
      (totals.carry(), ...);
    }
    math::keep_branches();
    body(i, Scattered{{std::min<int64_t>(end - i, kLanes<Real>)}}, totals...);
  }
}

// As `kVectors`, it stands for one vector in each turn, of lines that need only be plain.
inline constexpr int kSpaced = 0;

// For dense lines. The accumulators come as copies, which can stay in registers.
template <typename Real, int kVectors, bool kHasTail, typename Body, typename... Totals>
C10_ALWAYS_INLINE std::tuple<Totals...> in_dense_steps(int64_t i, int64_t end, const Body& body,
                                                       Totals... totals) {
  constexpr int64_t kWidth = kLanes<Real>, kStep = std::max(kVectors, 1) * kWidth;
  using All = std::conditional_t<kVectors == kSpaced, Spaced, Whole>;
  using Few = std::conditional_t<kVectors == kSpaced, Scattered, Some>;
  [[maybe_unused]] int64_t begin = i, next_test = i;
  while (true) {
    constexpr bool kHasBlocks = sizeof...(Totals) > 0 || math::kCanSkip<Body>;
    const int64_t stop = kHasBlocks ? std::min(i + kBlock<Real>, end) : end;
    if constexpr (math::kCanSkip<Body>) {
      // It tests lanes until that skips nothing, and tries again once it has come twice as far.
      for (; i >= next_test && i <= stop - kStep; i += kStep) {
        math::keep_branches();
        bool skips = body.skips(i, All{}, totals...);
        if constexpr (kVectors == 2) {
          skips &= body.skips(i + kWidth, Second{}, totals...);
        }
        next_test = skips ? next_test : std::max(stop, 2 * i - begin + kBlock<Real>);
      }
    }
    if constexpr (kSlides<Body>) {
      i = body.template slide<All, kWidth>(i, stop, totals...);
    } else {
      for (const int64_t last = stop - kStep; i <= last; i += kStep) {
        math::keep_branches();
        body(i, All{}, totals...);
        if constexpr (kVectors == 2) {
          body(i + kWidth, Second{}, totals...);
        }
      }
    }
    if (stop == end) {
      break;
    }
    (totals.carry(), ...);
  }
  if constexpr (kHasTail) {
    if (kVectors == 2 && !kSlides<Body> && i <= end - kWidth) {
      math::keep_branches();
      body(i, All{}, totals...);
      i += kWidth;
    }
    if (i < end) {
      math::keep_branches();
      body(i, Few{Some{end - i}}, totals...);
    }
  }
  return {totals...};
}

// Calls `body(first, lanes, totals...)` for each vector of an innermost loop. A short body is
// faster with 2 `kVectors` in each turn.
template <typename Real, int kVectors = 1, typename Body, typename... Totals>
C10_ALWAYS_INLINE void for_lanes(Span span, bool is_dense, const Body& body, Totals&... totals) {
  if (C10_LIKELY(is_dense)) {
    std::tie(totals...) =
        in_dense_steps<Real, kVectors, true>(span.begin, span.end, body, totals...);
    return;
  }
  std::tuple<Totals...> copies(totals...);
  std::apply([span, near = body](
                 Totals&... own) { in_any_steps<Real>(span.begin, span.end, near, own...); },
             copies);
  std::tie(totals...) = copies;
}

// The same for a row that may be long enough for several threads.
template <typename Real, int kVectors = 1, typename Body, typename... Totals>
C10_ALWAYS_INLINE void for_lanes(const Threads& threads, Span span, int64_t work, bool is_dense,
                                 const Body& body, Totals&... totals) {
  if (C10_LIKELY(is_dense && span.size() < 2 * kLeastWork / work)) {
    std::tie(totals...) =
        in_dense_steps<Real, kVectors, true>(span.begin, span.end, body, totals...);
    return;
  }
  const auto piece = [body, is_dense, span](int64_t from, int64_t to, Totals&... own) {
    const int64_t begin = span.begin + from, end = span.begin + to;
    const int64_t middle = is_dense ? end - (end - begin) % kBlock<Real> : begin;
    std::tie(own...) =
        in_dense_steps<Real, std::min(kVectors, 1), false>(begin, middle, Body(body), own...);
    if (middle > begin && middle < end) {
      (own.carry(), ...);
    }
    in_any_steps<Real>(middle, end, body, own...);
  };
  std::tuple<Totals...> copies(totals...);
  std::apply(
      [&](Totals&... each) {
        Pieces<Totals...>::run(threads, {span.size(), work, kBlock<Real>}, piece, each...);
      },
      copies);
  std::tie(totals...) = copies;
}

template <typename Real, typename All, typename Few, typename Body, typename... Totals>
C10_ALWAYS_INLINE std::tuple<Totals...> in_steps_backward(int64_t size, Few few, const Body& body,
                                                          Totals... totals) {
  int64_t i = size - few.count;
  if (few.count > 0) {
    body(i, few, totals...);
  }
  while (i > 0) {
    for (const int64_t stop = (i - 1) / kBlock<Real> * kBlock<Real>; i > stop;) {
      math::keep_branches();
      i -= kLanes<Real>;
      if constexpr (std::is_same_v<All, Scattered>) {
        body(i, Scattered{{kLanes<Real>}}, totals...);
      } else {
        body(i, All{}, totals...);
      }
    }
    if (i > 0) {
      (totals.carry(), ...);
    }
  }
  return {totals...};
}

// As `for_lanes`, from the last vector to the first.
template <typename Real, int kVectors, typename Body, typename... Totals>
C10_ALWAYS_INLINE void for_lanes_backward(int64_t size, bool is_dense, const Body& body,
                                          Totals&... totals) {
  using All = std::conditional_t<kVectors == kSpaced, Spaced, Whole>;
  using Few = std::conditional_t<kVectors == kSpaced, Scattered, Some>;
  const Some tail{size % kLanes<Real>};
  if (C10_LIKELY(is_dense)) {
    std::tie(totals...) = in_steps_backward<Real, All>(size, Few{tail}, body, totals...);
    return;
  }
  std::tie(totals...) = [size, tail, near = body](Totals... own) __attribute__((noinline)) {
    return in_steps_backward<Real, Scattered>(size, Scattered{tail}, near, own...);
  }(totals...);
}

// False if that takes more than to move bytes, or is worth several threads.
template <typename Source, typename Target>
C10_ALWAYS_INLINE bool copy_line(Span span, const Source& source, const Target& target) {
  const bool is_medium = span.size() >= 64 && span.size() < kLeastWork;
  const int64_t bytes = source.stride;  // 0 if it is absent
  const bool are_alike = source.dtype == target.dtype && bytes == target.stride && bytes > 0;
  if (!(is_medium && are_alike && are_dense(source, target))) {
    return false;
  }
  std::memmove(target.first + span.begin * bytes, source.first + span.begin * bytes,
               span.size() * bytes);
  return true;
}

[[noreturn]] __attribute__((noinline)) inline void refuse_index(int64_t index, int64_t size,
                                                                const char* subject,
                                                                const char* axis) {
  throw std::out_of_range(subject + (" is " + std::to_string(index)) +
                          ", which is out of range for axis `" + axis + "` of size " +
                          std::to_string(size));
}

template <typename Real, typename Lanes>
C10_ALWAYS_INLINE void check_index(Lanes lanes, Floats<Real> is_wrong, const Longs<Real>& index,
                                   int64_t size, const char* subject, const char* axis) {
  const auto fine = static_cast<uint32_t>(padded(is_wrong & Floats<Real>(1), lanes, 0).zero_mask());
  if (const int lane = __builtin_ctz(~fine); C10_UNLIKELY(lane < kLanes<Real>)) {
    refuse_index(index[lane], size, subject, axis);
  }
}

template <typename Formula>
Kernel kernel() {
  return {kDType<typename Formula::Element>,
          dtypes_of(typename Formula::Operands{}),
          nullptr,
          nullptr,
          nullptr,
          [](const TensorCall& call) { Formula(call).run(call.threads); }};
}

}  // namespace opwright::tensor
