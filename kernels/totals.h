// Long sums whose rounding error stays that of a short one.
#pragma once

#include <c10/macros/Macros.h>

#include <cstdint>

namespace kernels {

// Each level of a sum takes this many terms, and is then added to the level above.
inline constexpr int64_t kTermsALevel = 32;

// A running sum of numbers, or of vectors. Compensated summation would turn an infinity into NaN.
template <typename V>
class Total {
 public:
  C10_HOST_DEVICE C10_ALWAYS_INLINE void operator+=(const V& term) {
    low_ = low_ + term;
    if (++count_ % kTermsALevel == 0) {
      carry(low_, middle_);
      if (count_ % (kTermsALevel * kTermsALevel) == 0) {
        carry(middle_, high_);
      }
    }
  }

  C10_HOST_DEVICE C10_ALWAYS_INLINE V value() const { return low_ + middle_ + high_; }

 private:
  C10_HOST_DEVICE C10_ALWAYS_INLINE static void carry(V& from, V& to) {
    to = to + from;
    from = V(0);
  }

  V low_ = V(0), middle_ = V(0), high_ = V(0);
  uint64_t count_ = 0;
};

}  // namespace kernels
