"""Arithmetic on Python's numbers that gives an infinity or NaN where a kernel would."""

import math
from collections.abc import Callable
from typing import Any

_OfOne = Callable[[float], float]


def total(function: Callable[..., float]) -> Callable[..., float]:
    def evaluate(*args: float) -> float:
        try:
            return function(*args)
        except OverflowError:
            return math.inf
        except (ValueError, ZeroDivisionError):
            return math.nan

    return evaluate


def with_pole(function: _OfOne, at: float) -> _OfOne:
    return lambda x: -math.inf if x == at else function(x)


def rounding(function: Callable[[float], int]) -> _OfOne:
    return lambda x: math.copysign(function(x), x) if math.isfinite(x) else x


def where(condition: bool, a: Any, b: Any) -> Any:
    return a if condition else b


def maximum(a: float, b: float) -> float:
    return a if a > b or a != a else b


def minimum(a: float, b: float) -> float:
    return a if a < b or a != a else b


def divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def floor_divide(a: float, b: float) -> float:
    return a // b if b or isinstance(b, int) else divide(a, b)


def remainder(a: float, b: float) -> float:
    return a % b if b or isinstance(b, int) else math.nan


def fmod(a: float, b: float) -> float:
    return (abs(a) % abs(b)) * (-1 if a < 0 else 1) if b or isinstance(b, int) else math.nan


def power(a: float, b: float) -> float:
    if isinstance(a, int) and isinstance(b, int) and b >= 0:
        return int(a**b)
    size = math.inf if a == 0 and b < 0 else total(math.pow)(a, b)
    return math.copysign(size, a) if b % 2 == 1 else size


def wrapped(number: int, bits: int = 64, *, is_signed: bool = True) -> int:
    least = -(1 << bits - 1) if is_signed else 0
    return (int(number) - least) % (1 << bits) + least
