"""Turns an output that is a `put` into stores of only the values that it writes.

The last value for a position wins, so the loops along the values run in order. Threads and teams
share the work by position: each walks all the values, and takes those that it owns.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import TRUE, constant, index
from opwright.compiler.forms.put import PUT
from opwright.compiler.forms.reductions import count
from opwright.compiler.ir.expr import Expr
from opwright.compiler.loops.elements import Elements
from opwright.compiler.loops.masks import Bound

# The owners for fewer elements than `_LEAST_SHARED`, and for more.
_CPU_OWNERS, _GPU_OWNERS = (1, 16), (128, 1024)
_LEAST_SHARED = 2**17
_NO_LIMIT = 2**62


class Write(NamedTuple):
    """The fields of an `Overwrite` in steps.py, for one position along the axes with no loop."""

    domain: tuple[str, ...]
    values: tuple[Expr, ...]
    fixed: dict[str, int]
    bounds: tuple[Bound, ...]
    is_by_lines: bool


def puts_on_top(value: Expr, elements: Elements) -> tuple[Expr, list[Expr]]:
    """Return the target of the `put`s that an output ends with, and those, the first one first."""
    puts: list[Expr] = []
    while value.op is PUT and elements.counts.keys().isdisjoint(value.over):
        puts.insert(0, value)
        value = value.args[0]
    return value, puts


def _domain(node: Expr, axes: Sequence[str], elements: Elements) -> list[str]:
    axis, *consumed = node.over
    in_order = iter(consumed)
    loops = elements.nesting.loops({*axes} - {axis} | {*consumed})
    return [next(in_order) if each in consumed else each for each in loops]


def _is_owned(position: Expr, owner: str, domain: Sequence[str], elements: Elements) -> Expr:
    is_large = fn.GREATER_EQUAL(count(domain), constant(_LEAST_SHARED))
    few, many = map(constant, _GPU_OWNERS if elements.nesting.on_gpu else _CPU_OWNERS)
    owners = elements.typed(fn.WHERE(is_large, many, few))
    elements.extents[owner] = owners
    return fn.EQUAL(fn.AND(position, fn.SUBTRACT(owners, constant(1))), index(owner))


def writes_of(node: Expr, axes: Sequence[str], elements: Elements) -> Iterator[Write]:
    """`axes` are those of the output."""
    (axis, *consumed), parts = node.over, list(map(elements.of, node.args[1:]))
    for fixed, (value, given, wanted) in elements.unrolled(parts, axes):
        domain, position = _domain(node, axes, elements), elements.clamped(given, axis)
        lane, counts = domain[-1] if domain else "", wanted
        is_by_lines = bool(lane) and lane not in {*consumed, *position.axes, *counts.axes}
        if is_by_lines and domain[0] in consumed:
            owner = " ".join([axis, "owner", *domain])
            counts = elements.typed(fn.AND(counts, _is_owned(position, owner, domain, elements)))
            domain.insert(0, owner)
        bounds: tuple[Bound, ...] = ()
        if is_by_lines and counts is not TRUE:
            first = max((domain.index(each) + 1 for each in counts.axes), default=0)
            limit = fn.TO_LONG(fn.WHERE(counts, constant(_NO_LIMIT), constant(0)))
            bounds, counts = (Bound(domain[first], elements.typed(limit), is_upper=True),), TRUE
        values = value, position, elements.typed(fn.TO_LONG(counts))
        yield Write(tuple(domain), values, fixed, bounds, is_by_lines)
