// How a scatter that is no sum of floats takes in one more term. Both devices use these.
#pragma once

#include <c10/macros/Macros.h>

#include <cstdint>
#include <limits>

namespace opwright::tensor {

struct Summing {
  template <typename T>
  static constexpr T kStart = 0;

  C10_HOST_DEVICE static int64_t with(int64_t sum, int64_t term) {
    return static_cast<uint64_t>(sum) + static_cast<uint64_t>(term);
  }
};

// A NaN beats every number.
template <bool kIsMax>
struct Picking {
  template <typename T, typename Limits = std::numeric_limits<T>>
  static constexpr T kStart = Limits::has_infinity ? (kIsMax ? -1 : 1) * Limits::infinity()
                              : kIsMax             ? Limits::lowest()
                                                   : Limits::max();

  template <typename T>
  C10_HOST_DEVICE static T with(T best, T term) {
    const T better = (kIsMax ? term > best : term < best) ? term : best;
    return term == term ? better : term;
  }
};

using Largest = Picking<true>;
using Smallest = Picking<false>;

}  // namespace opwright::tensor
