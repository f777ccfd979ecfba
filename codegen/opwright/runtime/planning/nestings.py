"""Picks the nesting of a tensor formula's loops that suits the strides and sizes of a call.

Nestings sum in different orders. So the number of rows must not count, or it would change a row's
bits: every axis of rows is taken to be long.
"""

from collections.abc import Mapping, Sequence
from math import inf, prod
from typing import Any, NamedTuple

from opwright.axes.model import ELLIPSIS
from opwright.axes.syntax import parse_axes
from opwright.base.op_table import Formula, Nesting, Op

_MANY_ROWS, _LONG_ROW = 4096, 2**15
# Times, as multiples of that for one adjacent element: to start and to end a loop, and to move an
# element that lies apart from its neighbours, by itself or by shuffles.
_LOOP, _SPACED, _SHUFFLED = 24, 2, 0.5
# For each element: what a sum saves by staying in a register, and the least saving that is worth
# another compilation.
_UNROLLED, _WORTHWHILE = 0.5, 0.25
# To load and convert a factor, as a multiple of the time to add a product.
_LOAD = 2


class Place(NamedTuple):
    """Where an axis lies in a tensor."""

    size: int
    dim: int
    #: Along that dim.
    step: int
    #: For `...` its number of dims, or else -1.
    rest_dims: int


class Loops(NamedTuple):
    """What the CPU's kernel gets. A device has one nesting, which is like the first."""

    nesting: int
    sizes: list[int]
    #: For each output and then each input: its axes, and the one that a copy may make dense, or -1.
    places: list[list[Place]]
    lines: list[int]
    #: Whether the kernel is fast on such a line if its elements lie a few bytes apart.
    spaced: list[bool]


def _is_in_order(shape: Sequence[int], strides: Sequence[int], dims: Sequence[int]) -> bool:
    """Whether a tensor has no gaps, and its `dims` lie in this order, the slowest first."""
    steps = ((dim, prod(shape[each] for each in dims[at + 1 :])) for at, dim in enumerate(dims))
    return all(shape[dim] == 1 or strides[dim] == step for dim, step in steps)


def _stride(place: Place, shape: Sequence[int], strides: Sequence[int]) -> int:
    """That of `...` is its fastest dim's, since a copy can join the others to it."""
    if place.rest_dims < 0:
        return strides[place.dim] * place.step
    dims = range(place.dim, place.dim + place.rest_dims)
    return [0, *(strides[dim] for dim in (*dims, *(d for d in dims if shape[d] > 1)))][-1]


def _bundled_time(bundles: Mapping[str, int], sizes: Mapping[str, int]) -> float:
    """For one term of a product. A bundle shares its loads, but its spare positions are wasted."""
    waste = prod(
        -(-max(sizes[axis], 1) // n) * n / max(sizes[axis], 1) for axis, n in bundles.items()
    )
    loads = sum(1 / count for count in [*bundles.values(), 1][:2])
    return waste * (1 + _LOAD * loads)


class NestingPicker:
    """`names` has the op's arguments as its schema spells them, and `inputs` its tensors."""

    def __init__(self, op: Op, names: Sequence[str], inputs: Sequence[str]) -> None:
        assert isinstance(op.kernel, Formula) and op.shapes and op.shapes.axes
        self._kernel, self._is_backward = op.kernel, op.is_backward
        self._fixed = {axis for axis, size in op.shapes.sizes.items() if isinstance(size, int)}
        axes, outputs = parse_axes(op.shapes.axes), op.shapes.outputs
        patterns = zip((*outputs, *inputs), (*axes.outputs, *axes.inputs), strict=False)
        #: For each operand: its name, and its axes.
        self._operands = [(name, pattern.axes) for name, pattern in patterns]
        models = (op.kernel.layouts or [""] * len(outputs))[: len(outputs)]
        #: And the position of the argument whose strides it may have.
        self._models = [names.index(each) if each else None for each in models]
        self._models += map(op.shapes.arguments.index, inputs)
        self._outputs = len(outputs)

    def _strides(self, operand: int, x: Any, places: Sequence[Place]) -> list[int] | None:
        """Return the stride along each axis, or None for a contiguous tensor."""
        if x is None or not all(type(each) is int for each in (*x.shape, *x.stride())):
            return None
        shape, strides = x.shape[self._kernel.batched :], x.stride()[self._kernel.batched :]
        dims = [*range(len(shape))]
        is_channels_last = len(dims) in (4, 5) and _is_in_order(shape, strides, [0, *dims[2:], 1])
        is_followed = not self._kernel.batched and (self._is_backward or is_channels_last)
        # An output has no model that is broadcast to it, or that stands for an unsaved tensor.
        rank = max((each.dim + abs(each.rest_dims) for each in places), default=0)
        is_followed &= rank == len(dims) and any(strides)
        if _is_in_order(shape, strides, dims) or (operand < self._outputs and not is_followed):
            return None
        # One with gaps along every dim goes through a copy, which can lie in any order.
        return [_stride(each, shape, strides) for each in places] if 1 in strides else None

    def _is_interlaced(self, axes: Sequence[str], axis: str) -> bool:
        return axes[-2:-1] == (axis,) and axes[-1] in self._fixed

    def _fastest(
        self, arguments: Sequence[Any], sizes: Mapping[str, int], places: Sequence[Sequence[Place]]
    ) -> int:
        long = {a: _MANY_ROWS if a in self._kernel.rows else max(n, 1) for a, n in sizes.items()}
        most, spaced = 1, dict[tuple[str, str], tuple[int, int]]()
        for at, ((name, axes), model) in enumerate(zip(self._operands, self._models, strict=True)):
            x = None if model is None else arguments[model]
            if x is None and at >= self._outputs:
                continue
            elements, strides = prod(long[a] for a in axes), self._strides(at, x, places[at])
            most = max(most, elements)
            for position, axis in enumerate(axes):
                step = prod(long[each] for each in axes[position + 1 :])
                dense = step if self._is_interlaced(axes, axis) else 1
                stride = strides[position] if strides else step
                is_single = (long[axis] == 1 or stride == 0) and axis != ELLIPSIS
                if stride != dense and not is_single:
                    spaced[name, axis] = elements, step if stride == step else -1

        def time(nesting: Nesting) -> float:
            least, largest = nesting.sizes
            if nesting.short and not least <= sizes[nesting.short] <= largest:
                return inf
            loops = _LOOP / prod(long[a] for a in nesting.lanes) - _UNROLLED * bool(nesting.short)
            apart = (spaced.get(each, (0, 0)) for each in nesting.lines.items())
            # Shuffles serve lines whose elements take turns along an axis of a known size.
            moves = (n * (_SHUFFLED if step == least == largest else _SPACED) for n, step in apart)
            return most * loops + sum(moves)

        times = list(map(time, self._kernel.nestings))
        fastest = times.index(min(times)) if min(times) < times[0] - most * _WORTHWHILE else 0
        nestings = self._kernel.nestings
        if fastest == 0 and prod(sizes[axis] for axis in nestings[-1].long) >= _LONG_ROW:
            return len(nestings) - 1
        if not nestings[fastest].bundles:
            return fastest
        alike = (
            n for n, e in enumerate(nestings) if e.bundles and e.lanes == nestings[fastest].lanes
        )
        return min(alike, key=lambda number: _bundled_time(nestings[number].bundles, sizes))

    def pick(
        self, arguments: Sequence[Any], sizes: Mapping[str, int], places: Sequence[Sequence[Place]]
    ) -> Loops:
        nestings = self._kernel.nestings or [Nesting("", (), {})]
        is_on_cpu = all(getattr(each, "is_cpu", True) for each in arguments)
        number = self._fastest(arguments, sizes, places) if is_on_cpu and nestings[1:] else 0
        nesting, loops = nestings[number], Loops(number, [*sizes.values()], [], [], [])
        loops.sizes.extend([prod(sizes[axis] for axis in nesting.lanes)] * nesting.is_merged)
        for (name, axes), given in zip(self._operands, places, strict=True):
            own = dict(zip(axes, given, strict=True))
            if nesting.is_merged and (inner := nesting.lanes[1]) in own:
                size = own.pop(nesting.lanes[0]).size * own[inner].size
                own[inner] = own[inner]._replace(size=size)
            axis = nesting.lines.get(name, "")
            is_split = self._is_interlaced(axes, axis) and given[-1].dim != given[-2].dim
            part = prod(sizes[each] for each in nesting.parts.get(name, axes))
            is_worth_a_copy = not is_split and 4 * part >= prod(each.size for each in given)
            loops.places.append([*own.values()])
            loops.lines.append([*own].index(axis) if axis in own and is_worth_a_copy else -1)
            loops.spaced.append(name in nesting.spaced)
        return loops
