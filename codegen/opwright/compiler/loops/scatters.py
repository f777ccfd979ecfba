"""Chooses how the loops do a scatter. Where it can, each position fetches its own terms, so that
threads share no memory. It finds them by solving for the index, or else by a sort."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import GROUPS, LOAD, Scatter, is_within, row_major
from opwright.compiler.forms.leaves import constant, index, size
from opwright.compiler.forms.reductions import SUM, count
from opwright.compiler.ir.expr import Expr, Kind, interned
from opwright.compiler.passes.affine import Affine, affine_in, longest_axes
from opwright.compiler.passes.points import points_along

if TYPE_CHECKING:
    from opwright.compiler.loops.elements import Elements


class Scattering:
    """For the scatter `node`, whose terms run along the loops of `summed`."""

    def __init__(self, node: Expr, summed: Sequence[str], kind: Kind, loops: Elements) -> None:
        assert isinstance(node.op, Scatter)
        self._node, self._scatter, self._summed, self._loops = node, node.op, summed, loops
        self._op, self._kind, self._nothing = node.op.reducer, kind, node.op.nothing(kind)

    def of(self, value: Expr, position: Expr) -> Expr:
        loops, summed, axis = self._loops, self._summed, self._node.over[0]
        if not summed:
            return loops.typed(fn.WHERE(fn.EQUAL(index(axis), position), value, self._nothing))
        # Solved for a window's own axis, each position would look through a whole row of terms.
        longest = [axis] if axis in summed else longest_axes(position, summed, loops.frame)
        lines = {each: line for each in longest if (line := affine_in(position, each))}
        if lines and len(lines) == len(longest):
            along = loops.nesting.ordered(lines)[-1]
            return self._solved(value, along, lines[along])
        return self._placed(value, {axis: loops.clamped(position, axis)})

    def _solved(self, value: Expr, along: str, line: Affine) -> Expr:
        loops, others = self._loops, [each for each in self._summed if each != along]
        source = loops.typed(fn.SUBTRACT(*(index(self._node.over[0]), line.offset)[:: line.sign]))
        term = loops.at(value, along, loops.clamped(source, along), source)
        term = fn.WHERE(is_within(source, constant(0), size(along)), term, self._nothing)
        return loops.accumulated(self._op, loops.typed(term), others)

    def _placed(self, value: Expr, places: Mapping[str, Expr]) -> Expr:
        """A term that counts at one position of another axis goes there too, as for `x[i, j]`."""
        loops, summed = self._loops, set(self._summed)
        others = value.axes.difference(summed, places, *(each.axes for each in places.values()))
        for axis in loops.nesting.loops(others) if self._op is SUM else ():
            points = points_along(value, axis)
            if points and all(at.axes.isdisjoint(places) and at.axes & summed for _, at in points):
                parts = []
                for term, given in points:
                    there = loops.at(loops.typed(term), axis, at := loops.clamped(given, axis))
                    parts.append(self._placed(there, {**places, axis: at}))
                return reduce(fn.ADD, parts)
        axes = loops.nesting.ordered(places)
        if len(axes) == 1:
            return self._along(value, axes[0], places[axes[0]])
        flat = " ".join([axes[-1], "with", *axes[:-1]])
        loops.extents[flat] = loops.typed(count(axes))
        position = loops.clamped(row_major({axis: places[axis] for axis in axes}), flat)
        own = loops.clamped(row_major({axis: index(axis) for axis in axes}), flat)
        return loops.at(loops.typed(self._along(value, flat, position)), flat, own)

    def _along(self, value: Expr, axis: str, position: Expr) -> Expr:
        nesting, summed = self._loops.nesting, self._summed
        has_lines = nesting.loops(value.axes.difference(summed) | {axis})[-1] != axis
        pays_on_cpu = nesting.is_tuned and has_lines and self._kind == Kind.FLOATING
        if (nesting.on_gpu or pays_on_cpu) and position.axes.issubset(summed):
            return self._sorted(value, axis, position)
        return self._loops.load(self._scatter(value, position, over=(axis, *summed)))

    def _sorted(self, value: Expr, axis: str, position: Expr) -> Expr:
        loops, over = self._loops, self._loops.nesting.ordered(self._summed)
        hit = " ".join([axis, "hit", *over])
        twice = fn.MULTIPLY(constant(2), count(over))  # the sort needs a second copy of the terms
        loops.extents[hit] = loops.typed(fn.ADD(fn.ADD(loops.size(axis), constant(1)), twice))
        groups = interned(GROUPS, (position,), name=axis, over=(hit, *over))
        places = index(axis), fn.ADD(index(axis), constant(1)), index(hit)
        start, end, number = (LOAD(groups, each, over=[hit]) for each in places)
        for each in reversed(over):
            place = loops.typed(number if each == over[0] else fn.REMAINDER(number, size(each)))
            value, position = (loops.at(part, each, place) for part in (value, position))
            number = fn.FLOOR_DIVIDE(number, size(each))
        if position.axes:
            value = loops.when_at(value, axis, position)
        own = fn.WHERE(is_within(index(hit), start, end), value, self._nothing)
        total = loops.load(self._op(own, over=[hit]))
        if loops.nesting.on_gpu or axis in loops.extents or loops.is_taken(self._node, axis):
            loops.read_when_empty.add(hit)
            return total
        # Most rows of a table get no term. As a bound, that lets a store write plain zeros.
        line = loops.first_joined(loops.nesting.loops(total.axes)[-1])
        length = fn.WHERE(fn.LESS(start, end), size(line), constant(0))
        return fn.WHERE(fn.LESS(index(line), length), total, self._nothing)
