// Puts the functions of this folder in the place of torch's, for vectors of floats.
#pragma once

#include <opwright/vector_choices.h>
#include <opwright/x86/exponentials.h>
#include <opwright/x86/logarithms.h>
#include <opwright/x86/powers.h>
#include <opwright/x86/trigonometry.h>

namespace opwright::math {

#define OPWRIGHT_UNARY(name)                              \
  C10_ALWAYS_INLINE Vector<float> name(Vector<float> x) { \
    return Vector<float>(x86::name(x86::Reals(x)));       \
  }

#define OPWRIGHT_BINARY(name)                                              \
  C10_ALWAYS_INLINE Vector<float> name(Vector<float> x, Vector<float> y) { \
    return Vector<float>(x86::name(x86::Reals(x), x86::Reals(y)));         \
  }

// clang-format off
OPWRIGHT_UNARY(acos) OPWRIGHT_UNARY(acosh) OPWRIGHT_UNARY(asin) OPWRIGHT_UNARY(asinh)
OPWRIGHT_UNARY(atan) OPWRIGHT_UNARY(atanh) OPWRIGHT_UNARY(cos) OPWRIGHT_UNARY(cosh)
OPWRIGHT_UNARY(erfc) OPWRIGHT_UNARY(exp2) OPWRIGHT_UNARY(expm1) OPWRIGHT_UNARY(log10)
OPWRIGHT_UNARY(log1p) OPWRIGHT_UNARY(log2) OPWRIGHT_UNARY(one_plus_erf) OPWRIGHT_UNARY(sin)
OPWRIGHT_UNARY(sinh) OPWRIGHT_UNARY(tan)
OPWRIGHT_BINARY(atan2) OPWRIGHT_BINARY(pow)
// clang-format on

#undef OPWRIGHT_UNARY
#undef OPWRIGHT_BINARY

    // A value that attributes alone decide.
    struct Uniform {
  float value;
};

C10_ALWAYS_INLINE Uniform uniform(Vector<float> x) { return {lanes_of(x)[0]}; }

C10_ALWAYS_INLINE Vector<float> pow(Vector<float> x, Uniform y) {
  return Vector<float>(x86::pow(x86::Reals(x), y.value));
}

}  // namespace opwright::math
