"""The attributes of a traced formula whose values are not known until it runs."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor


class UntraceableError(Exception):
    """This call is left to the op's kernel, which gives its result or says what is wrong."""


def _as_tensor(value: Any) -> Any:
    if isinstance(value, Deferred):
        return value.tensor
    if isinstance(value, Tensor):
        return value
    dtype = torch.bool if isinstance(value, bool) else torch.float64
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")


def computed(function: Callable[..., Tensor], *values: Any) -> Any:
    """The result is deferred too, unless one of the values is a tensor of the formula."""
    result = function(*map(_as_tensor, values))
    return result if any(isinstance(each, Tensor) for each in values) else Deferred(result)


def _method(function: Callable[..., Any]) -> Any:
    return lambda *values: computed(function, *values)


def _both_ways(function: Callable[..., Any]) -> tuple[Any, Any]:
    return _method(function), _method(lambda right, left: function(left, right))


@dataclass(frozen=True, slots=True, eq=False)
class Deferred:
    """A float or a bool in a 0-d tensor. Python can compute with it, but not branch on it."""

    tensor: Tensor

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __neg__ = _method(operator.neg)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __eq__, __ne__ = _method(operator.eq), _method(operator.ne)

    def __bool__(self) -> NoReturn:
        raise UntraceableError

    __int__ = __float__ = __complex__ = __bool__
