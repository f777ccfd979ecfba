// Lets a CPU loop skip the dear branches of `where` that no lane of a vector takes.
//
// A formula asks its parameter `any_lane` before each such branch. Those tests cost a third more
// time if they skip nothing, and twice the time if their outcomes are random. So a loop has a
// second version, with EveryBranch for that parameter. Both versions give the same bits.
#pragma once

#include <opwright/math.h>
#include <opwright/vector_choices.h>

namespace opwright::math {

// The `any_lane` that tests. It counts the branches that it skips.
struct Skipper {
  int64_t& skips;

  template <typename Bool>
  C10_ALWAYS_INLINE bool operator()(const Bool& condition) const {
    if (any_lane(condition)) {
      return true;
    }
    ++skips;
    return false;
  }
};

// Only a formula that takes `any_lane`, and a Skippable, have this member.
template <typename Formula, typename = void>
inline constexpr bool kCanSkip = false;
template <typename Formula>
inline constexpr bool kCanSkip<Formula, std::void_t<decltype(Formula::kCanSkip)>> = true;

// An elementwise loop tests a short stretch of elements. Unless nearly all its vectors skip a
// branch, a long stretch with no tests follows.
struct Stretch {
  static constexpr int64_t kShort = 128, kLong = 8192;
  bool has_tests = true;
  int64_t left = kShort, skips = 0;

  C10_ALWAYS_INLINE void advance(int64_t elements, int64_t lanes) {
    if ((left -= elements) == 0) {
      has_tests = !has_tests || skips * lanes >= kShort * 7 / 8;
      left = has_tests ? kShort : kLong;
      skips = 0;
    }
  }
};

// The body of a tensor formula's loop that has a dear branch. Its first parameter is `any_lane`.
template <typename Body>
struct Skippable {
  static constexpr bool kCanSkip = true;
  Body body;

  template <typename... Arguments>
  C10_ALWAYS_INLINE void operator()(Arguments&&... arguments) const {
    body(EveryBranch{}, arguments...);
  }

  // Takes the same step with tests, and returns whether it skipped a branch.
  template <typename... Arguments>
  C10_ALWAYS_INLINE bool skips(Arguments&&... arguments) const {
    int64_t count = 0;
    body(Skipper{count}, arguments...);
    return count > 0;
  }
};

template <typename Body>
C10_ALWAYS_INLINE Skippable<Body> skippable(const Body& body) {
  return {body};
}

}  // namespace opwright::math
