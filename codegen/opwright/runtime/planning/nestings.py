"""Picks the nesting of a tensor formula's loops that suits the strides and sizes of a call.

Nestings sum in different orders. So the number of rows must not count, or it would change a row's
bits. The picker guesses that number from the length of a row.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from math import inf, prod
from typing import Any, NamedTuple

import torch

from opwright.axes.model import ELLIPSIS
from opwright.axes.syntax import parse_axes
from opwright.base.op_table import Formula, Nesting, Op

_USUAL_ELEMENTS, _LONG_ROW = 2**21, 2**15
# Rows that lie side by side in memory, as channels do, are taken to be at least so many.
_DENSE_ROWS = 64
_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
# Times, in units of about half a nanosecond, fitted to timings of every nesting on random layouts.
# To start and to end a line; to end it in part of a vector; and to jump to one that lies far away.
_LINE, _TAIL, _JUMP = 16, 8, 40
# For each addition of the formula: what a line waits for its first result, and one wasted element.
_LATENCY, _WASTED = 0.9, 0.1
# The additions that a processor overlaps with those of the next vector. No line waits for more.
_OVERLAPPED = 50
# To move an element that lies apart from its neighbours, by itself or by shuffles.
_SPACED, _SHUFFLED = 1.5, 0.5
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
    #: For some of the kernel's axes, the call's axis that it gets in that place.
    swaps: Mapping[str, str]


class _Layout(NamedTuple):
    """How an operand lies in memory."""

    elements: int
    strides: dict[str, int]
    #: The axes along which its elements lie apart. Each has its stride if a contiguous tensor has
    #: the same one, or else -1.
    apart: dict[str, int]

    def continues(self, outer: str, inner: str, length: int) -> bool:
        """Whether a line along `inner` runs on into that of the next position along `outer`."""
        if inner in self.apart:  # a copy moves that axis to the end, and leaves the others in order
            return inner == [*self.strides][-1]
        return self.strides[outer] == length * self.strides[inner]

    def jumps(self, around: Sequence[str], lane: str) -> bool:
        """Whether the lines of an outer loop lie between those that the next loop reaches."""
        *others, far = [0, *(self.strides.get(axis, 0) for axis in around)]
        return any(self.strides.get(lane, inf) < stride < far for stride in others)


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


def _with_usual_rows(sizes: Mapping[str, int], rows: Sequence[str]) -> dict[str, int]:
    """Give the axes of rows the sizes that they would have in a call of the usual size."""
    known = {axis: max(size, 1) for axis, size in sizes.items() if axis not in rows}
    bits = (_USUAL_ELEMENTS // prod(known.values())).bit_length() // max(len(rows), 1)
    return known | dict.fromkeys(rows, 2 ** min(max(bits, 2), 12))


def _bundled_time(bundles: Mapping[str, int], sizes: Mapping[str, int]) -> float:
    """For one term of a product. A bundle shares its loads, but its spare positions are wasted."""
    waste = prod(
        -(-max(sizes[axis], 1) // n) * n / max(sizes[axis], 1) for axis, n in bundles.items()
    )
    loads = sum(1 / count for count in [*bundles.values(), 1][:2])
    return waste * (1 + _LOAD * loads)


def _swapped(nesting: Nesting, swaps: Mapping[str, str]) -> Nesting:
    def renamed(axes: Sequence[str]) -> tuple[str, ...]:
        return tuple(swaps.get(axis, axis) for axis in axes)

    lines = {name: swaps.get(axis, axis) for name, axis in nesting.lines.items()}
    return replace(
        nesting, lanes=renamed(nesting.lanes), around=renamed(nesting.around), lines=lines
    )


def in_kernel_order(
    axes: Sequence[str], places: Sequence[Place], swaps: Mapping[str, str]
) -> list[Place]:
    return [places[axes.index(swaps.get(axis, axis))] for axis in axes]


def _swaps(nesting: Nesting, layouts: Collection[_Layout]) -> Iterator[dict[str, str]]:
    """Yield no swap, and then each one that puts the lanes in the order of an operand's memory."""
    yield {}
    lanes = nesting.lanes
    for strides in (each.strides for each in layouts if nesting.is_symmetric):
        if all(strides.get(axis) for axis in lanes):
            yield dict(
                zip(lanes, sorted(lanes, key=strides.__getitem__, reverse=True), strict=True)
            )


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

    def _layouts(
        self, arguments: Sequence[Any], long: Mapping[str, int], places: Sequence[Sequence[Place]]
    ) -> Iterator[tuple[str, _Layout]]:
        for at, ((name, axes), model) in enumerate(zip(self._operands, self._models, strict=True)):
            x = None if model is None else arguments[model]
            if x is None and at >= self._outputs:
                continue
            steps = [prod(long[each] for each in axes[n + 1 :]) for n in range(len(axes))]
            strides = self._strides(at, x, places[at]) or steps
            apart = {
                axis: step if stride == step else -1
                for axis, stride, step in zip(axes, strides, steps, strict=True)
                if stride != (step if self._is_interlaced(axes, axis) else 1)
                and (axis == ELLIPSIS or (long[axis] > 1 and stride != 0))
            }
            read = prod(long[a] for a in self._kernel.nestings[0].parts.get(name, axes))
            yield name, _Layout(read, dict(zip(axes, strides, strict=True)), apart)

    def _line(
        self, nesting: Nesting, long: Mapping[str, int], layouts: Collection[_Layout]
    ) -> tuple[int, list[str]]:
        """Return the length of a line, and the axes of the loops around it."""
        *joining, lane = nesting.lanes
        rows, length, joined = self._kernel.rows, long[lane], {lane}
        along = [each for each in layouts if lane in each.strides]
        for axis in reversed(joining):
            is_asked = joined.isdisjoint(rows) and not nesting.is_merged
            if is_asked and not all(each.continues(axis, lane, length) for each in along):
                break
            length, joined = length * long[axis], {*joined, axis}
        return length, [axis for axis in nesting.around if axis not in joined]

    def _time(
        self, nesting: Nesting, long: Mapping[str, int], layouts: Mapping[str, _Layout]
    ) -> float:
        """Return the time for each element of the largest tensor."""
        least, largest = nesting.sizes
        if nesting.short and not least <= long[nesting.short] <= largest:
            return inf
        length, around = self._line(nesting, long, layouts.values())
        spare, cost, moves = -length % _LANES, self._kernel.cost, 0.0
        line = _LINE + min(cost, _OVERLAPPED) * _LATENCY
        line += _TAIL + cost * _WASTED * spare if spare else 0
        for name, axis in nesting.lines.items():
            if not (own := layouts.get(name)):
                continue
            # Shuffles serve elements that take turns along a short axis. For 4, nothing else does.
            takes_turns = own.apart.get(axis) == least == largest
            if least == 4 and nesting.short in own.strides and not takes_turns:
                return inf
            if axis in own.apart:
                moves += own.elements * (_SHUFFLED if takes_turns else _SPACED)
            elif own.jumps(around, axis):
                moves += own.elements * _JUMP / length
        most, lane = max(layouts.values(), key=lambda each: each.elements), nesting.lanes[-1]
        is_guessed = {*(nesting.lanes if nesting.is_merged else [lane])} & {*self._kernel.rows}
        if is_guessed and lane not in most.apart:
            length = max(length, _DENSE_ROWS)
        moves = moves / most.elements + _SPACED * nesting.single_moves
        if nesting.short:  # with one position, unrolling only adds the tests for the others
            moves += _UNROLLED if long[nesting.short] == 1 else -_UNROLLED
        return line / length + moves

    def _fastest(
        self, arguments: Sequence[Any], sizes: Mapping[str, int], places: Sequence[Sequence[Place]]
    ) -> tuple[int, dict[str, str]]:
        long, nestings = _with_usual_rows(sizes, self._kernel.rows), self._kernel.nestings
        layouts = dict(self._layouts(arguments, long, places))
        ways = [
            (number, swaps)
            for number, nesting in enumerate(nestings)
            for swaps in _swaps(nesting, layouts.values())
            if all(sizes[axis] for axis in swaps)
        ]
        times = [self._time(_swapped(nestings[n], own), long, layouts) for n, own in ways]
        fastest, swaps = ways[times.index(min(times)) if min(times) < times[0] - _WORTHWHILE else 0]
        is_long = prod(sizes[axis] for axis in nestings[-1].long) >= _LONG_ROW
        if fastest == 0 and is_long:
            return len(nestings) - 1, swaps
        if not nestings[fastest].bundles:
            return fastest, swaps
        alike = (
            n for n, e in enumerate(nestings) if e.bundles and e.lanes == nestings[fastest].lanes
        )
        return min(alike, key=lambda number: _bundled_time(nestings[number].bundles, sizes)), swaps

    def pick(
        self, arguments: Sequence[Any], sizes: Mapping[str, int], places: Sequence[Sequence[Place]]
    ) -> Loops:
        nestings = self._kernel.nestings or [Nesting("", (), {})]
        is_on_cpu = all(getattr(each, "is_cpu", True) for each in arguments)
        has_choice = is_on_cpu and (len(nestings) > 1 or nestings[0].is_symmetric)
        number, swaps = self._fastest(arguments, sizes, places) if has_choice else (0, {})
        nesting = nestings[number]
        loops = Loops(number, [sizes[swaps.get(axis, axis)] for axis in sizes], [], [], [], swaps)
        loops.sizes.extend([prod(sizes[axis] for axis in nesting.lanes)] * nesting.is_merged)
        for (name, axes), given in zip(self._operands, places, strict=True):
            own = dict(zip(axes, in_kernel_order(axes, given, swaps), strict=True))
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
