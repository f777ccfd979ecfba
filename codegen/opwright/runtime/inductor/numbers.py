"""The attributes and sizes of a traced formula whose values are not known until it runs."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from opwright.runtime.inductor import arithmetic
from opwright.runtime.inductor.failing import failing_if


class UntraceableError(Exception):
    """This call is left to the op's kernel, which gives its result or says what is wrong."""


def _as_tensor(value: Any) -> Any:
    if isinstance(value, Deferred):
        return value.tensor
    if isinstance(value, Tensor):
        return value
    if type(value) in (bool, torch.SymBool):
        return torch.scalar_tensor(value, dtype=torch.bool, device="cpu")
    if isinstance(value, int):
        value = (value + 2**63) % 2**64 - 2**63
    dtype = torch.int64 if isinstance(value, int | torch.SymInt) else torch.float64
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")


def _as_float(value: Any) -> Tensor:
    if isinstance(value, Deferred) and value.near is not None:
        return value.near
    floating: Tensor = _as_tensor(float(value) if isinstance(value, int) else value).double()
    return floating


def _has_floats(values: tuple[Any, ...]) -> bool:
    return any(_as_tensor(each).is_floating_point() for each in values)


def deferred(value: Any) -> Any:
    """Return a symbolic number as a `Deferred`, and anything else as it is."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return Deferred(_as_tensor(value)) if is_symbolic else value


def _within_64_bits(value: Any) -> Any:
    if not isinstance(value, Deferred) or value.near is None:
        return value
    is_whole = value.near == value.near.floor()
    is_exact = is_whole & ((value.near - value.tensor.double()).abs() < 2.0**62)
    message = "an integer that depends on a dynamic size needs more than 64 bits"
    return Deferred(failing_if(~is_exact, message, value.tensor))


def computed(function: Callable[..., Tensor], *values: Any) -> Any:
    """The result is deferred too, unless one of the values is a tensor of the formula."""
    return _of_low_bits(
        function, *(values if _has_floats(values) else map(_within_64_bits, values))
    )


def _of_low_bits(function: Callable[..., Tensor], *values: Any) -> Any:
    if any(isinstance(each, Tensor) for each in values):
        return function(*map(_as_tensor, values))
    return Deferred(function(*map(_as_float if _has_floats(values) else _as_tensor, values)))


def _growing(
    of_floats: Callable[..., Tensor], of_integers: Callable[..., Tensor] | None = None
) -> Any:
    """Make the method for a function whose integer result may outgrow 64 bits."""

    def method(*values: Any) -> Any:
        if _has_floats(values) or any(isinstance(each, Tensor) for each in values):
            return _of_low_bits(of_floats, *values)
        low_bits = (of_integers or of_floats)(*map(_as_tensor, values))
        return Deferred(low_bits, of_floats(*map(_as_float, values)))

    return method


def _comparing(function: Callable[..., Tensor]) -> Any:
    def method(*values: Any) -> Any:
        exact = _of_low_bits(function, *values)
        if _has_floats(values) or isinstance(exact, Tensor):
            return exact
        left, right = map(_as_float, values)
        return Deferred(torch.where(left == right, exact.tensor, function(left, right)))

    return method


def _plain(function: Callable[..., Tensor]) -> Any:
    return lambda *values: computed(function, *values)


def _masked(*values: Any) -> Any:
    has_mask = any(isinstance(each, int) and 0 <= each < 2**63 for each in values)
    return (_of_low_bits if has_mask else computed)(operator.and_, *values)


def _both_ways(method: Callable[..., Any]) -> tuple[Any, Any]:
    return method, lambda right, left: method(left, right)


def chosen(test: "Deferred", first: Any, second: Any) -> Any:
    """The two are both numbers, or both tensors."""
    return _growing(lambda x, y: torch.where(test.tensor, x, y))(first, second)


@dataclass(frozen=True, slots=True, eq=False)
class Deferred:
    """A number in a 0-d tensor. Python can compute with it, but not branch on it."""

    #: A bool, a float64, or the low 64 bits of an integer.
    tensor: Tensor
    #: The nearest float64 to an integer that may have more bits, or be a negative power.
    near: Tensor | None = None

    __add__, __radd__ = _both_ways(_growing(operator.add))
    __sub__, __rsub__ = _both_ways(_growing(operator.sub))
    __mul__, __rmul__ = _both_ways(_growing(operator.mul))
    __pow__, __rpow__ = _both_ways(_growing(torch.pow))
    __lshift__, __rlshift__ = _both_ways(_growing(lambda a, b: a * b.exp2(), arithmetic.shift_left))
    __neg__ = _growing(operator.neg)
    __truediv__, __rtruediv__ = _both_ways(_plain(operator.truediv))
    __floordiv__, __rfloordiv__ = _both_ways(_plain(arithmetic.floor_divide))
    __mod__, __rmod__ = _both_ways(_plain(arithmetic.remainder))
    __rshift__, __rrshift__ = _both_ways(_plain(arithmetic.shift_right))
    __and__, __rand__ = _both_ways(_masked)
    __or__, __ror__ = _both_ways(_plain(operator.or_))
    __xor__, __rxor__ = _both_ways(_plain(operator.xor))
    __invert__ = _plain(operator.invert)
    __lt__, __gt__ = _both_ways(_comparing(operator.lt))
    __le__, __ge__ = _both_ways(_comparing(operator.le))
    __eq__, __ne__ = _comparing(operator.eq), _comparing(operator.ne)

    def converted(self, kind: type) -> "Deferred":
        if kind is float:
            return Deferred(_as_float(self))
        if kind is not int or self.tensor.is_floating_point():
            raise UntraceableError
        return Deferred(self.tensor.long(), self.near)

    def __bool__(self) -> NoReturn:
        raise UntraceableError

    __int__ = __float__ = __complex__ = __bool__
