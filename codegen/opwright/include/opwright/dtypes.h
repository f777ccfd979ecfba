// The element types, and the type that each one is computed in.
#pragma once

#include <c10/util/complex.h>
#include <opwright/abi.h>

#include <type_traits>
#include <utility>

#define OPWRIGHT_INLINE C10_HOST_DEVICE inline __attribute__((always_inline))

// clang-format off
#if OPWRIGHT_TORCH_VERSION >= OPWRIGHT_VERSION(2, 14, 0)
#define OPWRIGHT_FOR_EACH_NEW_DTYPE(_) _(c10::complex<c10::BFloat16>)
#else
#define OPWRIGHT_FOR_EACH_NEW_DTYPE(_)
#endif

#define OPWRIGHT_FOR_EACH_DTYPE(_)                                           \
  _(bool) _(uint8_t) _(uint16_t) _(uint32_t) _(uint64_t)                     \
  _(int8_t) _(int16_t) _(int32_t) _(int64_t)                                 \
  _(c10::Float8_e4m3fn) _(c10::Float8_e4m3fnuz) _(c10::Float8_e5m2)          \
  _(c10::Float8_e5m2fnuz) _(c10::Float8_e8m0fnu)                             \
  _(c10::Half) _(c10::BFloat16) _(float) _(double)                           \
  _(c10::complex<c10::Half>) _(c10::complex<float>) _(c10::complex<double>)  \
  OPWRIGHT_FOR_EACH_NEW_DTYPE(_)
// clang-format on

namespace opwright {

template <typename T>
inline constexpr c10::ScalarType kDType = c10::CppTypeToScalarType<T>::value;

// Calls `visitor` with a zero of the type that `dtype` names.
template <typename Visitor>
OPWRIGHT_INLINE auto visit_dtype(c10::ScalarType dtype, const Visitor& visitor) {
  switch (dtype) {
#define OPWRIGHT_CASE(T) \
  case kDType<T>:        \
    return visitor(T{});
    OPWRIGHT_FOR_EACH_DTYPE(OPWRIGHT_CASE)
#undef OPWRIGHT_CASE
    default:
#ifndef __CUDA_ARCH__  // a device cannot throw, and the runtime has refused other dtypes
      TORCH_INTERNAL_ASSERT(false, "unsupported dtype ", dtype);
#endif
      return decltype(visitor(false))();
  }
}

template <typename T>
inline constexpr bool kIsComplex = c10::is_complex<T>::value;

template <typename T>
struct Widened {
  using type = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
};

template <typename T>
struct Widened<c10::complex<T>> {
  using type = c10::complex<typename Widened<T>::type>;
};

// Types narrower than float32 compute in float32.
template <typename T>
using Compute = typename Widened<T>::type;

// What a kernel that computes in Real stores for an output of type T. The runtime converts the
// rest.
template <typename Real, typename T>
using Narrowed =
    std::conditional_t<sizeof(Real) == 4 && (sizeof(T) == 2 || sizeof(T) == 4), T, Real>;

// The type of a complex number's parts.
template <typename T>
using Part = typename c10::scalar_value_type<T>::type;

template <typename To, typename From>
OPWRIGHT_INLINE To cast(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (kIsComplex<To> && kIsComplex<From>) {
    return To(cast<Part<To>>(value.real()), cast<Part<To>>(value.imag()));
  } else if constexpr (kIsComplex<To>) {
    return To(cast<Part<To>>(value), cast<Part<To>>(0.0f));
  } else if constexpr (kIsComplex<From>) {
    return cast<To>(value.real());
  } else {
    return static_cast<To>(static_cast<Compute<To>>(static_cast<Compute<From>>(value)));
  }
}

// `value` as a tensor of T would hold it, in the type that T computes in.
template <typename T, typename From>
OPWRIGHT_INLINE Compute<T> rounded(From value) {
  return cast<Compute<T>>(cast<T>(value));
}

template <typename T>
OPWRIGHT_INLINE T number_as(const Number& number) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(number.integer);
  } else {
    return cast<T>(c10::complex<double>(number.real, number.imag));
  }
}

// The element types of a formula's inputs or outputs.
template <typename... T>
struct Types {};

template <typename... T>
const c10::ScalarType* dtypes_of(Types<T...>) {
  static constexpr c10::ScalarType kDTypes[] = {kDType<T>...};
  return kDTypes;
}

template <typename... T>
auto indices(Types<T...>) -> std::index_sequence_for<T...>;

}  // namespace opwright
