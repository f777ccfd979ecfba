"""The forms of formulas that name axes, by torch's ops on tensors that have a dim for each axis."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

import torch
from torch import Tensor

from opwright.axes.model import ELLIPSIS, Pattern, Size
from opwright.axes.sizes import Sizes, derived_sizes
from opwright.testing.evaluator.functions import as_tensor
from opwright.testing.evaluator.scans import running
from opwright.testing.tensors import is_inexact


def _floating(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dims: function(x if is_inexact(x.dtype) else x.double(), dims, True)


REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "sum": lambda x, dims: x.sum(dims, True),
    "mean": _floating(torch.mean),
    "prod": lambda x, dims: reduce(lambda y, dim: y.prod(dim, True), dims, x),
    "logsumexp": _floating(torch.logsumexp),
    "max": lambda x, dims: x.amax(dims, True),
    "min": lambda x, dims: x.amin(dims, True),
    "any": lambda x, dims: (x != 0).sum(dims, True) > 0,
    "all": lambda x, dims: (x == 0).sum(dims, True) == 0,
    "argmax": lambda x, dims: (x.long() if x.dtype == torch.bool else x).argmax(dims[0], True),
    "argmin": lambda x, dims: (x.long() if x.dtype == torch.bool else x).argmin(dims[0], True),
}


@dataclass(frozen=True, slots=True)
class Value:
    #: A tensor, a Python number or a string.
    data: Any
    #: Where it depends on an index that is out of range. That is an error only in an output.
    invalid: Tensor | None = None
    #: The dtype that it stands for, if it is an argument or comes straight from a cast.
    dtype: torch.dtype | None = None
    is_argument: bool = False
    is_absent: bool = False
    #: The dtype of the value that it was taken from, in which `bitcast` reads it.
    taken_from: torch.dtype | None = None

    @property
    def mask(self) -> Tensor:
        return torch.tensor(False) if self.invalid is None else self.invalid


def any_invalid(values: Iterable[Value]) -> Tensor | None:
    masks = [each.invalid for each in values if each.invalid is not None]
    return reduce(torch.logical_or, masks) if masks else None


def _solve(dims: Sequence[tuple[Size, int]], known: dict[str, int], stated: Sizes) -> None:
    """Add to `known` the size of each axis that the dims and the `stated` sizes decide."""

    def product(item: Size) -> int:
        return prod(known.get(f, 1) if isinstance(f, str) else f for f in item.factors)

    for _ in range(len(dims) + 1):
        known.update(derived_sizes(stated, known))
        for item, size in dims:
            unknown = [name for name in item.names if name not in known]
            if len(unknown) == 1 and product(item):
                known[unknown[0]] = size // product(item)
    for item, size in dims:
        if product(item) != size:
            raise ValueError(f"a dim of size {size} does not fit `{item}`")


class Space:
    """The axes of one call. A value has size 1 along those that it lacks, and `...` is one dim."""

    def __init__(
        self,
        patterns: Sequence[Pattern],
        given: Sequence[tuple[Pattern, Tensor]],
        fixed: Mapping[str, int],
        stated: Sizes,
    ) -> None:
        parts = [self._split(pattern, x.shape) for pattern, x in given]
        self._leading = tuple(torch.broadcast_shapes(*(rest for _, rest in parts)))
        known = {**fixed, ELLIPSIS: prod(self._leading)}
        _solve([dim for dims, _ in parts for dim in dims if not dim[0].tail], known, stated)
        self._order = list(dict.fromkeys([ELLIPSIS, *(a for each in patterns for a in each.axes)]))
        self.sizes = {a: int(a) if a.isdigit() else known.get(a, 1) for a in self._order}

    @staticmethod
    def _split(
        pattern: Pattern, shape: Sequence[int]
    ) -> tuple[list[tuple[Size, int]], Sequence[int]]:
        """Return the named dims with their sizes, and the sizes that `...` stands for."""
        named = [item for item in pattern.items if isinstance(item, Size)]
        start = pattern.items.index(ELLIPSIS) if ELLIPSIS in pattern.items else 0
        end = start + (len(shape) - len(named) if ELLIPSIS in pattern.items else 0)
        return list(zip(named, [*shape[:start], *shape[end:]], strict=True)), shape[start:end]

    def _shape(self, pattern: Pattern) -> list[int]:
        dims = (
            [prod(self.sizes[a] for a in item.axes)] if isinstance(item, Size) else self._leading
            for item in pattern.items
        )
        return [size for each in dims for size in each]

    def along(self, data: Any, axes: Iterable[str]) -> Tensor:
        """Return it with a dim for every axis, and at full size along these."""
        x, wanted = as_tensor(data), set(axes)
        x = x if x.dim() else x.reshape([1] * len(self._order))
        return x.expand([self.sizes[axis] if axis in wanted else -1 for axis in self._order])

    def spread(self, x: Tensor, pattern: Pattern) -> Tensor:
        axes = pattern.axes
        x = x[..., : self._shape(pattern)[-1]] if pattern.tail else x
        x = x.expand(self._shape(pattern)).reshape([self.sizes[axis] for axis in axes])
        x = x.permute([axes.index(axis) for axis in self._order if axis in axes])
        return x.reshape([self.sizes[axis] if axis in axes else 1 for axis in self._order])

    def gathered(self, data: Any, pattern: Pattern, is_gradient: bool) -> Tensor:
        """The reverse of `spread`. A gradient is summed along the axes that its input lacks."""
        lacking = [dim for dim, axis in enumerate(self._order) if axis not in pattern.axes]
        data = self.along(data, ()).sum(lacking, True) if is_gradient and lacking else data
        kept = [axis for axis in self._order if axis in pattern.axes]
        x = self.along(data, kept).reshape([self.sizes[axis] for axis in kept])
        return x.permute([kept.index(axis) for axis in pattern.axes]).reshape(self._shape(pattern))

    def dim(self, axis: str) -> int:
        return self._order.index(axis)

    def axes_of(self, data: Any) -> list[str]:
        """Return those along which it has other than one element."""
        sizes = self.along(data, ()).shape
        return [axis for axis, size in zip(self._order, sizes, strict=True) if size != 1]

    def count(self, axes: Iterable[str]) -> int:
        return prod(self.sizes[axis] for axis in axes)

    def index(self, axis: str) -> Value:
        shape = [self.sizes[axis] if each == axis else 1 for each in self._order]
        return Value(torch.arange(self.sizes[axis]).reshape(shape))

    def reduce(self, name: str, value: Value, axes: Sequence[str]) -> Value:
        def reduced(name: str, data: Any) -> Tensor:
            return REDUCTIONS[name](self.along(data, axes), list(map(self._order.index, axes)))

        invalid = None if value.invalid is None else reduced("any", value.invalid)
        dtype = torch.int64 if name.startswith("arg") else None
        return Value(reduced(name, value.data), invalid, dtype)

    def running(self, name: str, values: Sequence[Value], axis: str, *, reverse: bool) -> Value:
        """One index that is out of range spoils all positions along the axis."""
        terms, invalid = [self.along(each.data, [axis]) for each in values], any_invalid(values)
        invalid = None if invalid is None else self.reduce("any", Value(invalid), [axis]).data
        return Value(running(name, terms, self._order.index(axis), reverse=reverse), invalid)

    def dot(self, a: Value, b: Value, axes: Sequence[str]) -> Value:
        """By `einsum`, so that the terms need no memory."""
        x, y = self.along(a.data, ()), self.along(b.data, ())
        dtype = torch.result_type(x, y)
        x, y = (
            self.along(each, axes).to(dtype if is_inexact(dtype) else torch.int64)
            for each in (x, y)
        )
        dims = [*range(x.dim())]
        total = torch.einsum(x, dims, y, dims, [d for d in dims if self._order[d] not in axes])
        for dim in sorted(map(self._order.index, axes)):
            total = total.unsqueeze(dim)
        masks = (
            self.reduce("any", Value(v.invalid), axes) for v in (a, b) if v.invalid is not None
        )
        return Value(total, any_invalid(Value(0, each.data) for each in masks))

    def take(self, value: Value, position: Value, axis: str) -> Value:
        dim, at = self._order.index(axis), self.along(position.data, ()).long()
        outside = (at < 0) | (at >= self.sizes[axis])

        def taken(data: Any) -> Tensor:
            # An index that is out of range reads a zero, which follows the last element.
            x = self.along(data, [axis])
            x = torch.cat([x, x.new_zeros([*x.shape[:dim], 1, *x.shape[dim + 1 :]])], dim)
            index = at.masked_fill(outside, self.sizes[axis])
            sizes = [j if i == 1 else i for i, j in zip(x.shape, at.shape, strict=True)]
            sizes[dim] = -1
            return x.expand(sizes).gather(dim, index.expand(sizes))

        invalid = outside | position.mask | taken(value.mask)
        return Value(taken(value.data), invalid, taken_from=value.dtype or value.taken_from)

    def unstack(self, value: Value, axis: str) -> list[Value]:
        return [self.take(value, Value(at), axis) for at in range(self.sizes[axis])]

    def stack(self, values: Sequence[Value], axis: str) -> Value:
        def joined(parts: Iterable[Any]) -> Tensor:
            full = torch.broadcast_tensors(*(self.along(each, ()) for each in parts))
            return torch.cat(full, self._order.index(axis))

        return Value(joined(each.data for each in values), joined(each.mask for each in values))
