"""Decides from the sizes and strides of a CPU call whether fusing its formula would lose time.

Nothing here adds a guard, so no size makes `torch.compile` compile again.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from opwright.axes.binding import BoundAxes
from opwright.axes.model import ELLIPSIS, Decided, Pattern, Size
from opwright.runtime.adapters.compiler_internals import always_holds
from opwright.runtime.inductor.axes import MOST_TERMS

# What calling a kernel from compiled code costs, in the unit of the weights.
_CALL = 2**16
# A symbolic size counts as this. To call a kernel in vain loses little, and to fuse may lose much.
_USUAL_SIZE = 1024
# Inductor unrolls a reduction of fewer terms.
_UNROLLED = 8
# Along a shorter row, merging the lanes of its vectors takes most of the time.
_SHORT_ROW = 32


class Loss(NamedTuple):
    """One estimate of compiler/passes/fusing.py, which explains the fields."""

    weight: float
    axes: tuple[str, ...]
    outputs: tuple[int, ...]
    reduced: tuple[str, ...] = ()


def _usual(*sizes: Any) -> int:
    return prod(size if isinstance(size, int) else _USUAL_SIZE for size in sizes)


def _dense_axes(x: Tensor, items: Decided) -> tuple[str, ...]:
    """Return the axes that lie in memory with no gaps, from the fastest."""
    dims: list[Sequence[str]] = []
    for item in items:
        dims += [item.axes] if isinstance(item, Size) else [[ELLIPSIS]] * (x.dim() - len(items) + 1)
    waiting = [dim for dim in range(x.dim()) if not always_holds(x.shape[dim] == 1)]
    axes, step = list[str](), 1
    while found := [dim for dim in waiting if always_holds(x.stride(dim) == step)]:
        waiting.remove(dim := found[0])
        axes += reversed(dims[dim])
        step *= x.shape[dim]
    return tuple(dict.fromkeys(axes))


@dataclass(frozen=True)
class Extent:
    """What the decision needs to know of a call."""

    sizes: Mapping[str, int]
    #: The axes of each result that the call wants, by its position.
    results: Mapping[int, Sequence[str]]
    #: The dense axes of the largest tensor that the formula reads, from the fastest.
    dense: tuple[str, ...] = ()

    @classmethod
    def elementwise(cls, results: Sequence[Tensor | None]) -> "Extent":
        wanted = {at: each for at, each in enumerate(results) if each is not None}
        size = max((_usual(*each.shape) for each in wanted.values()), default=0)
        return cls({ELLIPSIS: size}, dict.fromkeys(wanted, (ELLIPSIS,)))

    @classmethod
    def along_axes(
        cls,
        bound: BoundAxes,
        sizes: Mapping[str, Any],
        read: Mapping[str, Tensor],
        results: Sequence[Tensor | None],
    ) -> "Extent":
        usual = {axis: _usual(size) for axis, size in sizes.items()}
        pairs = enumerate(zip(bound.outputs, results, strict=True))
        layouts = [(_usual(*x.shape), _dense_axes(x, bound.inputs[n])) for n, x in read.items()]
        return cls(
            usual | {ELLIPSIS: _usual(*bound.leading)},
            {at: Pattern(items).axes for at, (items, like) in pairs if like is not None},
            max(layouts, key=lambda each: (each[0], len(each[1])), default=(0, ()))[1],
        )

    def _count(self, axes: Iterable[str]) -> int:
        return prod(self.sizes[axis] for axis in axes)

    def _is_awkward(self, reduced: Sequence[str]) -> bool:
        terms = self._count(reduced)
        row = self._count(takewhile(lambda a: a in reduced or self.sizes[a] == 1, self.dense))
        if row == 1:
            return terms >= _UNROLLED
        return row < _SHORT_ROW or terms > MOST_TERMS

    def loses_by_fusing(self, losses: Iterable[Loss]) -> bool:
        """At best, fusing keeps the results out of memory, and an input as large as the loops."""
        wanted = [each for each in losses if not self.results.keys().isdisjoint(each.outputs)]
        lost = sum(
            each.weight * self._count(each.axes)
            for each in wanted
            if not each.reduced or self._is_awkward(each.reduced)
        )
        loops = max((self._count(each.axes) for each in wanted), default=0)
        return lost > _CALL + loops + sum(map(self._count, self.results.values()))
