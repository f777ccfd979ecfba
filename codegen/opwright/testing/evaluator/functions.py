"""The elementwise functions of formulas, as torch and Python compute them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opwright.base.operators import OPERATORS
from opwright.compiler.ir.expr import Kind
from opwright.testing.tensors import is_inexact

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
ROUNDINGS = ("floor", "ceil", "round", "trunc")
ALIASES = {"max": "maximum", "min": "minimum", "clip": "clamp", "neg": "negative", "sgn": "sign"}


def _floating(x: Tensor) -> Tensor:
    return x if is_inexact(x.dtype) else x.double()


_AS_IN_TORCH = (
    *("add", "subtract", "multiply", "divide", "negative", "floor_divide", "remainder", "fmod"),
    *("pow", "square", "reciprocal", "abs", "copysign", "hypot", *ROUNDINGS),
    *("where", "maximum", "minimum", "clamp", "relu", "sigmoid", "erf", "erfc"),
    *("sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *(*_COMPARISONS, "isnan", "isinf", "isfinite", "real", "conj", "detach"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
)
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH},
    "equal": torch.eq,
    "sign": torch.sgn,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "silu": lambda x: x * x.sigmoid(),
    "softplus": lambda x: torch.where(x > 20, x, x.exp().log1p()),
    "gelu": lambda x: functional.gelu(_floating(x)),
    "logsigmoid": lambda x: functional.logsigmoid(_floating(x)),
    "bool": lambda x: x != 0,
    "float": _floating,
    "imag": lambda x: x.imag if x.is_complex() else torch.zeros_like(x),
}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    "pow": pow,
    "abs": abs,
    "maximum": max,
    "minimum": min,
    "where": lambda condition, taken, other: taken if condition else other,
}


def kind_of(value: Any) -> Kind:
    dtype = value if isinstance(value, torch.dtype) else as_tensor(value).dtype
    if is_inexact(dtype):
        return Kind.COMPLEX if dtype.is_complex else Kind.FLOATING
    return Kind.BOOL if dtype == torch.bool else Kind.INTEGER


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        value = float(value)
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=_DTYPES[type(value)])


def _of_numbers(name: str, numbers: Sequence[Any]) -> Any:
    """Python decides where it has the operator. Where it then raises, torch does."""
    if name == "bitwise_not" and isinstance(numbers[0], bool):
        return not numbers[0]
    with suppress(ArithmeticError, ValueError, KeyError):
        result = _OPERATORS[name](*numbers)
        if not isinstance(result, complex) or any(isinstance(n, complex) for n in numbers):
            return result
    if name in ("divide", "floor_divide", "remainder", "pow"):
        numbers = [each * 1.0 for each in numbers]
    return _of_tensors(name, numbers).item()


def _of_tensors(name: str, given: Sequence[Any]) -> Tensor:
    values = list(map(as_tensor, given))
    if name in ("copysign", "hypot", "atan2"):
        values = list(map(_floating, values))
    if name == "subtract":  # torch refuses a bool, even beside a number
        values = [each.long() if each.dtype == torch.bool else each for each in values]
    is_exact = max(map(kind_of, values)) <= Kind.INTEGER
    orders = name in (*_COMPARISONS, "minimum", "maximum", "clamp")
    if orders and is_exact and not all(map(torch.is_tensor, given)):
        # torch would wrap a number around to the dtype of the tensor beside it.
        narrow = [each for each in given if torch.is_tensor(each) and kind_of(each) == Kind.INTEGER]
        if narrow:
            result = _of_tensors(name, [each.long() for each in values])
            return result if name in _COMPARISONS else result.to(narrow[0].dtype)
    if name == "clamp" and not any(map(torch.is_tensor, given[1:])) and given[1] <= given[2]:
        # At a bound, a formula passes on the whole gradient, which some versions of torch split.
        x, low, high = values
        return torch.where(x < low, low, torch.where(x > high, high, x))
    result = FUNCTIONS[name](*values)
    if is_exact and is_inexact(result.dtype):  # torch has gone through float32
        return FUNCTIONS[name](*map(_floating, values))
    return result


def apply(name: str, given: Sequence[Any]) -> Any:
    """Return a tensor, or a Python number if only those are given."""
    return (_of_tensors if any(map(torch.is_tensor, given)) else _of_numbers)(name, given)
