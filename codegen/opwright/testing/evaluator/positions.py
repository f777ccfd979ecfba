"""The forms whose positions come from the data: reductions with `by`, `put` and `topk`."""

from collections.abc import Mapping, Sequence
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from opwright.testing.evaluator.functions import as_tensor
from opwright.testing.evaluator.named_axes import Space, Value
from opwright.testing.tensors import is_inexact


class _Bins:
    """Lays terms out along a last dim. One that does not count goes to a bin after all others."""

    def __init__(
        self, space: Space, parts: Sequence[Value], axis: str, spread: Sequence[str]
    ) -> None:
        """`parts` has the terms, their positions, and whether each counts."""
        self._space, self._axis, self._spread = space, axis, spread
        value, position, counts = parts
        if axis not in spread and axis in space.axes_of(value.data):
            value = space.take(value, position, axis)
        given = (value.data, position.data, counts.data, value.mask, position.mask, counts.mask)
        self.terms, at, kept, *masks = map(self._flat, self._alike(given))
        self.size, kept = space.sizes[axis], kept != 0
        is_outside = (at < 0) | (at >= self.size)
        self._places = at.long().masked_fill(is_outside | ~kept, self.size)
        self.invalid = (masks[2] | (kept & (is_outside | masks[0] | masks[1]))).any()

    def _alike(self, given: Sequence[Any]) -> Sequence[Tensor]:
        aligned = (self._space.along(each, self._spread) for each in given)
        alike: Sequence[Tensor] = torch.broadcast_tensors(*aligned)
        return alike

    def _flat(self, x: Tensor) -> Tensor:
        dims, x = list(map(self._space.dim, self._spread)), x.unsqueeze(-1)
        for dim in dims:
            x = x.unsqueeze(-1).transpose(dim, -1)
        return x.flatten(-1 - len(dims))

    def reduced(self, how: str, terms: Tensor, empty: Any) -> Tensor:
        bins = terms.new_full([*terms.shape[:-1], self.size + 1], empty)
        return bins.scatter_reduce(-1, self._places, terms, how, include_self=False)

    def of_terms(self, bins: Tensor) -> Tensor:
        return bins.gather(-1, self._places)

    def is_dropped(self) -> Tensor:
        return self._places == self.size

    def along_axis(self, bins: Tensor) -> Tensor:
        return bins[..., : self.size].transpose(self._space.dim(self._axis), -1).squeeze(-1)


def _parts(value: Value, position: Value, options: Mapping[str, Value]) -> list[Value]:
    return [value, position, options.get("where", Value(True))]


def _logsumexp(bins: _Bins, x: Tensor) -> Tensor:
    shift = bins.reduced("amax", x.detach(), 0).nan_to_num(nan, 0, 0)
    total = bins.reduced("sum", (x - bins.of_terms(shift)).exp(), 0)
    return torch.where(total == 0, -inf, shift + total.masked_fill(total == 0, 1).log())


def by_position(
    space: Space, name: str, value: Value, options: Mapping[str, Value], axes: Sequence[str]
) -> Value:
    """`axes` has that of `into`, and then those of `over`."""
    bins = _Bins(space, _parts(value, options["by"], options), axes[0], axes[1:])
    x = bins.terms.masked_fill(bins.is_dropped(), 0)
    if name in ("mean", "logsumexp"):
        x = x if is_inexact(x.dtype) else x.double()
        found = bins.reduced("mean", x, nan) if name == "mean" else _logsumexp(bins, x)
    elif name == "sum":
        found = bins.reduced("sum", x if is_inexact(x.dtype) else x.long(), 0)
    elif x.dtype == torch.bool:
        found = bins.reduced(f"a{name}", x.long(), name == "min") != 0
    else:
        limits = None if is_inexact(x.dtype) else torch.iinfo(x.dtype)
        ends = (limits.min, limits.max) if limits else (-inf, inf)
        found = bins.reduced(f"a{name}", x, ends[name == "min"])
    return Value(bins.along_axis(found), bins.invalid)


def put(
    space: Space,
    given: Sequence[Value],
    options: Mapping[str, Value],
    axis: str,
    orders: Sequence[Sequence[str]],
) -> Value:
    """`orders` has the axes of the tensors that the index is written with."""
    target, _, position = given
    own, kept = (space.axes_of(each.data) for each in (position, target))
    order = next((each for each in orders if {*own} <= {*each}), own)
    consumed = [each for each in order if each in own and (each == axis or each not in kept)]
    bins = _Bins(space, _parts(given[1], position, options), axis, consumed)
    count = bins.terms.shape[-1]
    last = bins.reduced("amax", torch.arange(count).expand(bins.terms.shape), count)
    padded = torch.cat([bins.terms, bins.terms.new_zeros([*last.shape[:-1], 1])], -1)
    is_new, new = (bins.along_axis(each) for each in (last < count, padded.gather(-1, last)))
    return Value(torch.where(is_new, new, as_tensor(target.data)), bins.invalid | target.mask)


def topk(space: Space, value: Value, into: str, axis: str) -> list[Value]:
    x, dim = space.along(value.data, [axis]), space.dim(axis)
    order = x.sort(dim=dim, descending=True, stable=True).indices
    position = order.narrow(dim, 0, space.sizes[into]).transpose(dim, space.dim(into))
    invalid = space.reduce("any", Value(value.mask), [axis]).data
    ranked = Value(position, invalid, torch.int64)
    return [space.take(value, ranked, axis), ranked]
