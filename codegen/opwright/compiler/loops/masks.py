"""Turns a mask on `index` into the bounds of a loop.

A loop is cut where such a test changes, and each piece gets the formula for its own side. Nothing
is assumed about the values that the mask hides: `0 * v` is still computed, since `v` may be NaN.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import TYPE_CHECKING

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import LOAD
from opwright.compiler.forms.leaves import CONSTANT, INPUT, TRUE, constant
from opwright.compiler.forms.reductions import MEAN, SUM, Reducer, count, is_source, parts_along
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.passes.affine import NO_OFFSET, SIDES, affine_in
from opwright.compiler.syntax.parse import expand

if TYPE_CHECKING:
    from opwright.compiler.loops.elements import Elements

_MOST_CUTS = 2
# Each try walks the whole value, and an unrolled window has a test for each of its terms.
_MOST_TRIES = 6
# In additions. A result that nobody reads need not be computed either.
_TENSOR_COST, _RESULT_COST = 3, 20
# `x - y` where that lies between -1 and `z`, even if it would overflow.
_DIFFERENCE = "where(x < y, -1, where(x - y < 0, z, minimum(x - y, z)))"

#: Tests, each with the value that it has.
Tests = tuple[tuple[Expr, bool], ...]


@dataclass(frozen=True, slots=True)
class Bound:
    """The loop along `axis` ends before `limit`, or else starts there."""

    axis: str
    limit: Expr
    is_upper: bool


def _assuming(roots: Sequence[Expr], test: Expr, holds: bool, loops: Elements) -> list[Expr]:
    new = {test: loops.typed(constant(holds))}
    for node in postorder(roots, lambda n: n is test or is_source(n) or not test.axes <= n.axes):
        new[node] = loops.renamed(node, node.with_args(new.get(arg, arg) for arg in node.args))
    return [new.get(root, root) for root in roots]


def _cost(roots: Sequence[Expr], axis: str) -> int:
    def own(node: Expr) -> int:
        if node.op is not LOAD:
            return node.op.cost
        return _TENSOR_COST if node.args[0].op is INPUT else _RESULT_COST

    return sum(map(own, parts_along(roots, axis)))


class Masks:
    def __init__(self, loops: Elements) -> None:
        self._loops = loops

    def bound(self, test: Expr, holds: bool) -> Bound | None:
        """As `edge`, if a loop may end there. A GPU cuts only those that the compiler has made."""
        loops = self._loops
        may_cut = loops.nesting.is_tuned or not test.axes.isdisjoint(loops.extents)
        edge = self.edge(test, holds) if may_cut else None
        return edge if edge and (loops.nesting.is_tuned or edge.axis in loops.extents) else None

    def edge(self, test: Expr, holds: bool) -> Bound | None:
        """Return the bound that the test puts on the innermost of its axes."""
        loops = self._loops
        axes = loops.nesting.loops(test.axes) if test.op in SIDES else ()
        if not axes or loops.kind_of(test.args[0]) != Kind.INTEGER:
            return None
        axis, (is_upper, is_inclusive) = axes[-1], SIDES[test.op]
        moving, fixed = test.args
        if is_turned := axis not in moving.axes:
            moving, fixed = fixed, moving
        if axis in fixed.axes or not (line := affine_in(moving, axis)):
            return None
        if is_turned != (line.sign < 0):
            is_upper, is_inclusive = not is_upper, not is_inclusive
        first, second = (fixed, line.offset) if line.sign > 0 else (line.offset, fixed)
        size, text = loops.size(axis), "minimum(x, z)" if second is NO_OFFSET else _DIFFERENCE
        text = f"minimum({text} + 1, z)" if is_inclusive else text
        limit = expand(f"maximum({text}, 0)", (first, second, size))
        return Bound(axis, loops.typed(fn.TO_LONG(limit)), is_upper == holds)

    def _cuts(
        self, values: Sequence[Expr], tests: Tests
    ) -> Iterator[tuple[Expr, str, int, list[list[Expr]]]]:
        """Yield each test that saves half the work on one side: its axis, saving and two sides."""
        nodes = postorder(values, is_source) if len(tests) < _MOST_CUTS else ()
        bounded = ((test, bound) for test in nodes if (bound := self.bound(test, True)))
        for test, bound in islice(bounded, _MOST_TRIES):
            sides = [_assuming(values, test, holds, self._loops) for holds in (True, False)]
            whole, least = _cost(values, bound.axis), min(_cost(s, bound.axis) for s in sides)
            if 2 * least <= whole:
                yield test, bound.axis, whole - least, sides

    def pieces(
        self, values: Sequence[Expr], tests: Tests = ()
    ) -> Iterator[tuple[Tests, Sequence[Expr]]]:
        """Yield the parts of a store, which cover each position once."""
        for test, _, _, sides in self._cuts(values, tests):
            for holds, side in zip((True, False), sides, strict=True):
                yield from self.pieces(side, (*tests, (test, holds)))
            return
        yield tests, values

    def bounds(self, tests: Tests) -> tuple[Bound, ...]:
        return tuple(filter(None, (self.bound(*each) for each in tests)))

    def _piece(self, op: Reducer, term: Expr, over: set[str], tests: Tests) -> Expr:
        loops, identity, bounds = self._loops, constant(op.identity), self.bounds(tests)
        if tests and _is_identity(term, op):
            return identity
        if tests and term.axes.isdisjoint(over) and over == {bounds[0].axis} == {bounds[-1].axis}:
            lower = [each.limit for each in bounds if not each.is_upper]
            upper = [each.limit for each in bounds if each.is_upper] or [loops.size(*over)]
            number = fn.SUBTRACT(
                reduce(fn.MINIMUM, upper), reduce(fn.MAXIMUM, lower or [NO_OFFSET])
            )
            total = fn.MULTIPLY(term, number) if op is SUM else term
            return fn.WHERE(fn.GREATER(number, constant(0)), total, identity)
        holds = reduce(fn.AND, (test if truth else fn.NOT(test) for test, truth in tests), TRUE)
        piece = fn.WHERE(holds, term, identity)
        for axes in loops.in_turn(piece, over):  # a piece may lack the lane of the whole term
            piece = loops.load(op(piece, over=axes))
        return piece

    def _reduced(self, op: Reducer, term: Expr, over: set[str], tests: Tests) -> Expr:
        lane = self._loops.nesting.loops(term.axes | over)[-1]
        for test, axis, saving, sides in self._cuts([term], tests):
            (then,), (otherwise,) = sides
            if test.axes.isdisjoint(over):
                if _is_identity(otherwise, op) and not tests:
                    return fn.WHERE(test, self._reduced(op, then, over, ()), constant(op.identity))
                continue
            # Two arrays of sums cost more than a mask does.
            is_simple = any(each.axes.isdisjoint(over) for each in (then, otherwise))
            if lane in over or (axis != lane and (is_simple or saving >= _RESULT_COST)):
                parts = [
                    self._reduced(op, side, over, (*tests, (test, holds)))
                    for holds, side in ((True, then), (False, otherwise))
                ]
                return reduce(op.combine, [p for p in parts if not _is_identity(p, op)] or parts)
        return self._piece(op, term, over, tests)

    def reduced(self, op: Reducer, term: Expr, over: set[str]) -> Expr | None:
        """Return the reduction as pieces that `peeled` can bound, or None if that gains nothing."""
        is_plain = op in (SUM, MEAN) or op.merge in ("max", "min")
        if not (is_plain and self._loops.nesting.is_tuned):
            return None
        if self._loops.kind_of(term := self._loops.typed(term)) != Kind.FLOATING:
            return None
        own = SUM if op is MEAN else op
        found = self._loops.typed(self._reduced(own, term, over, ()))
        if found is self._loops.load(own(term, over=over)):
            return None
        return fn.DIVIDE(found, count(sorted(over))) if op is MEAN else found

    def _changes_nothing(self, term: Expr, op: Reducer) -> bool:
        """An integer counts only on a GPU, since only there are its scatters sorted."""
        if self._loops.nesting.on_gpu and self._loops.kind_of(term) == Kind.INTEGER:
            return (term.args[0] if term.op is fn.TO_LONG else term) is op.nothing(Kind.INTEGER)
        return _is_identity(term, op)

    def peeled(self, node: Expr, domain: Sequence[str]) -> tuple[Expr, tuple[Bound, ...]]:
        """Return the terms of a reduction without the mask that its bounds stand for."""
        term, op = node.args[0], node.op
        if not isinstance(op, Reducer) or term.op is not fn.WHERE:
            return term, ()
        if not self._changes_nothing(term.args[2], op):
            return term, ()
        bounds, waiting = list[Bound](), [term.args[0]]
        for test in waiting:
            if test.op is fn.AND:
                waiting += test.args
                continue
            bound = self.bound(*((test.args[0], False) if test.op is fn.NOT else (test, True)))
            if not (bound and is_bounded_in(bound, domain, node.over)):
                return term, ()
            if set(domain[: domain.index(bound.axis) + 1]).isdisjoint(node.over):
                return term, ()  # the result there is still read
            bounds.append(bound)
        return (term, ()) if op.averages else (term.args[1], tuple(bounds))


def _is_identity(term: Expr, op: Reducer) -> bool:
    return term.op is CONSTANT and term.value == op.identity


def is_bounded_in(bound: Bound, domain: Sequence[str], over: Sequence[str]) -> bool:
    """Whether a reduction's loops can keep to it. An array of results takes whole vectors."""
    if bound.axis not in domain or (bound.axis == domain[-1] and bound.axis not in over):
        return False
    return bound.limit.axes.issubset(domain[: domain.index(bound.axis)])
