// Python's integers, for what attributes alone decide, and the ways in which they get a width.
#pragma once

#include <opwright/dtypes.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>

namespace opwright {
namespace math {

template <typename T, typename From>
OPWRIGHT_INLINE constexpr bool fits(From value) {
  return From(T(value)) == value && (T(value) > 0) == (value > 0);
}

}  // namespace math

// It is exact up to 127 bits. Beyond them it keeps the leading digits, and raises where the others
// would matter. After a negative power it is a float, as in Python. Only the host computes with it.
class Integer {
 public:
  template <typename T, typename = std::enable_if_t<std::is_integral_v<T>>>
  Integer(T value) : exact_(value) {}
  Integer(double value) : state_(State::Float), near_(value) {}
  // A uint64 has wrapped on its way here.
  explicit Integer(const Number& number)
      : exact_(number.real > 0 ? Exact(uint64_t(number.integer)) : Exact(number.integer)) {}

  explicit operator double() const {
    const double value = state_ == State::Exact ? double(exact_) : double(near_);
    check(state_ != State::Huge || std::isfinite(value), "an integer is too large for a float");
    return value;
  }

  // Its low bits.
  template <typename T, typename = std::enable_if_t<std::is_integral_v<T>>>
  explicit operator T() const {
    return T(exact());
  }

  template <typename T>
  bool fits() const {
    return state_ != State::Huge && math::fits<T>(exact());
  }

  std::string text() const {
    return fits<int64_t>() ? std::to_string(int64_t(exact_)) : "an integer beyond 63 bits";
  }

  friend Integer operator+(Integer a, Integer b) {
    if (Exact sum; both_exact(a, b) && !__builtin_add_overflow(a.exact_, b.exact_, &sum)) {
      return of(sum);
    }
    if (is_float(a, b)) {
      return double(a) + double(b);
    }
    check(!cancels(a.near() + b.near(), a), kTooLarge);
    return huge(a.near() + b.near());
  }

  friend Integer operator*(Integer a, Integer b) {
    if (is_float(a, b)) {
      return double(a) * double(b);
    }
    if (Exact product; both_exact(a, b) && !overflows(a.exact_, b.exact_, product)) {
      return of(product);
    }
    return a == 0 || b == 0 ? Integer(0) : huge(a.near() * b.near());
  }

  friend Integer operator-(Integer a) { return a * -1; }
  friend Integer operator-(Integer a, Integer b) { return a + -b; }
  friend Integer operator~(Integer a) { return of(~a.exact()); }
  friend Integer operator&(Integer a, Integer b) { return of(a.exact() & b.exact()); }
  friend Integer operator|(Integer a, Integer b) { return of(a.exact() | b.exact()); }
  friend Integer operator^(Integer a, Integer b) { return of(a.exact() ^ b.exact()); }
  friend bool operator==(Integer a, Integer b) { return order(a, b) == 0; }
  friend bool operator!=(Integer a, Integer b) { return order(a, b) != 0; }
  friend bool operator<(Integer a, Integer b) { return order(a, b) < 0; }
  friend bool operator<=(Integer a, Integer b) { return order(a, b) <= 0; }
  friend bool operator>(Integer a, Integer b) { return order(a, b) > 0; }
  friend bool operator>=(Integer a, Integer b) { return order(a, b) >= 0; }

  static Integer remainder(Integer a, Integer b) {
    check(b != 0, "ZeroDivisionError: integer division by zero");
    const Integer rest = is_float(a, b) ? Integer(std::fmod(double(a), double(b)))
                         : b == -1      ? Integer(0)
                                        : of(a.exact() % b.exact());
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  }

  static Integer floor_divide(Integer a, Integer b) {
    const Integer whole = a - remainder(a, b);
    if (is_float(a, b)) {
      return std::round(double(whole) / double(b));
    }
    return b == -1 ? -whole : of(whole.exact() / b.exact());
  }

  static Integer pow(Integer base, Integer exponent) {
    if (is_float(base, exponent) || exponent < 0) {
      return std::pow(double(base), double(exponent));
    }
    Integer result = 1;
    for (Exact rest = exponent.exact(); rest > 0; rest >>= 1) {
      result = rest & 1 ? result * base : result;
      base = rest > 1 ? base * base : base;
    }
    return result;
  }

  static Integer shift_left(Integer a, Integer count) {
    return a.exact() == 0 ? a : a * pow(2, of(shift_count(count)));
  }

  static Integer shift_right(Integer a, Integer count) {
    return of(a.exact() >> std::min<Exact>(shift_count(count), 127));
  }

 private:
  using Exact = __int128;
  enum class State { Exact, Huge, Float };
  static constexpr const char* kTooLarge = "an integer is too large to work out exactly";

  static void check(bool holds, const char* message) {
    if (!holds) {
      throw std::runtime_error(message);
    }
  }

  static Integer of(Exact value) {
    Integer result = 0;
    result.exact_ = value;
    return result;
  }

  static Integer huge(long double value) {
    check(std::isfinite(value), kTooLarge);
    Integer result = 0;
    result.state_ = State::Huge;
    result.near_ = value;
    return result;
  }

  // clang's builtin for this needs a library that it does not link by default.
  static bool overflows(Exact a, Exact b, Exact& product) {
    product = Exact(static_cast<unsigned __int128>(a) * static_cast<unsigned __int128>(b));
    return std::abs(static_cast<long double>(a) * static_cast<long double>(b)) >= 0x1p127L;
  }

  static bool both_exact(Integer a, Integer b) {
    return a.state_ == State::Exact && b.state_ == State::Exact;
  }

  static bool is_float(Integer a, Integer b) {
    return a.state_ == State::Float || b.state_ == State::Float;
  }

  // Whether a sum is so much smaller than its term that the digits which were dropped would show.
  static bool cancels(long double sum, Integer term) {
    return std::abs(sum) < std::abs(term.near()) / 256;
  }

  // Has the sign of `a - b`.
  static long double order(Integer a, Integer b) {
    if (both_exact(a, b)) {
      return (a.exact_ > b.exact_) - (a.exact_ < b.exact_);
    }
    const long double gap = a.near() == b.near() ? 0 : a.near() - b.near();
    const bool has_digits = std::abs(a.near()) < 0x1p63L || a.state_ == b.state_;
    const bool is_sure = is_float(a, b) && has_digits;
    check(is_sure || !(std::abs(gap) < std::abs(a.near()) * 0x1p-56L), kTooLarge);
    return gap;
  }

  static Exact shift_count(Integer count) {
    check(count >= 0, "negative shift count");
    return count.exact();
  }

  Exact exact() const {
    check(state_ != State::Float, "integers to negative integer powers are not integers");
    check(state_ != State::Huge, kTooLarge);
    return exact_;
  }

  long double near() const { return state_ == State::Exact ? exact_ : near_; }

  State state_ = State::Exact;
  Exact exact_ = 0;
  long double near_ = 0;
};

namespace math {

template <typename T>
bool fits(Integer value) {
  return value.fits<T>();
}

template <typename T>
[[noreturn]] void refuse_integer(Integer value) {
  throw std::runtime_error("the formula needs " + value.text() + " as " +
                           (std::is_signed_v<T> ? "int" : "uint") + std::to_string(8 * sizeof(T)) +
                           ", which cannot hold it");
}

template <typename T>
T fitted(Integer value) {
  return value.fits<T>() ? T(value) : (refuse_integer<T>(value), T());
}

// For an element. A device cannot throw, so there it asserts.
template <typename T, typename From>
OPWRIGHT_INLINE T fitted(From value) {
#ifdef __CUDA_ARCH__
  CUDA_KERNEL_ASSERT(fits<T>(value) && "an integer of the formula does not fit its dtype");
#else
  if (!fits<T>(value)) {
    refuse_integer<T>(value);
  }
#endif
  return T(value);
}

// As in torch, a number that is added or multiplied wraps around, if it has at most 64 bits.
template <typename T>
T wrapped(Integer value) {
  return value.fits<uint64_t>() ? T(value) : T(fitted<int64_t>(value));
}

}  // namespace math
}  // namespace opwright
