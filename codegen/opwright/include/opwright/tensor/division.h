// Divides vectors of integers. No instruction does that, but doubles are exact for most numbers.
#pragma once

#include <opwright/tensor/integers.h>

namespace opwright::tensor {

template <typename Real>
struct Division {
  Longs<Real> quotient, remainder;

  // Whether the divisors are positive, and all numbers have at most 50 bits.
  C10_ALWAYS_INLINE static bool takes(const Longs<Real>& x, const Longs<Real>& y) {
    using Long = Longs<Real>;
    const Long bits = (x + Long(int64_t{1} << 49)) | (y - Long(1));
    return are_zero(bits & Long(-(int64_t{1} << 50)));
  }

  C10_ALWAYS_INLINE Division(const Longs<Real>& x, const Longs<Real>& y) {
    using Part = typename Longs<Real>::Part;
    using Doubles = Native<double, Longs<Real>::kPartLanes>;
    // Adding it rounds a double to an integer, which its low bits then hold.
    constexpr double kShifter = 0x1.8p52;
    constexpr int64_t kShifterBits = 0x4338000000000000;
    for (int part = 0; part < Longs<Real>::kParts; ++part) {
      const Doubles a = Doubles(x.parts[part] + kShifterBits) - kShifter,
                    b = Doubles(y.parts[part] + kShifterBits) - kShifter;
      const Doubles nearest = a / b + kShifter, rest = a - (nearest - kShifter) * b;
      const Part is_above = Part(rest < 0);
      quotient.parts[part] = Part(nearest) - kShifterBits + is_above;
      remainder.parts[part] = Part(rest + kShifter) - kShifterBits + (y.parts[part] & is_above);
    }
  }
};

template <typename V, typename Function>
__attribute__((noinline)) V one_by_one(V x, V y, Function function) {
  return V::by_lane(x, y, function);
}

}  // namespace opwright::tensor

namespace opwright::math {

#define OPWRIGHT_DIVISION(name, field)                                                     \
  template <typename Real, typename Int, typename V = tensor::Integers<Real, Int>>         \
  C10_ALWAYS_INLINE V name(tensor::Integers<Real, Int> x, tensor::Integers<Real, Int> y) { \
    const tensor::Longs<Real> a(x), b(y);                                                  \
    return C10_LIKELY(tensor::Division<Real>::takes(a, b))                                 \
               ? V(tensor::Division<Real>(a, b).field)                                     \
               : tensor::one_by_one(x, y, [](Int c, Int d) { return name(c, d); });        \
  }
OPWRIGHT_DIVISION(floor_divide, quotient)
OPWRIGHT_DIVISION(remainder, remainder)
#undef OPWRIGHT_DIVISION

template <typename Real, typename Int, typename V = tensor::Integers<Real, Int>>
C10_ALWAYS_INLINE V fmod(tensor::Integers<Real, Int> x, tensor::Integers<Real, Int> y) {
  return V::by_lane(x, y, [](Int a, Int b) { return fmod(a, b); });
}

}  // namespace opwright::math
