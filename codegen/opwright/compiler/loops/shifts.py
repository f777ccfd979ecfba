"""Finds the loads and scatters that move along a tensor with a loop, as those of a window do."""

from collections.abc import Iterable
from typing import NamedTuple

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import LOAD
from opwright.compiler.forms.leaves import CONSTANT, size
from opwright.compiler.forms.reductions import parts_along
from opwright.compiler.ir.expr import Expr
from opwright.compiler.passes.affine import stepped_in


class Shift(NamedTuple):
    """A load reads along `axis` at `position`, which is the loop's times `step` plus `offset`."""

    axis: str
    position: Expr
    step: Expr
    offset: Expr


def _one_line(load: Expr, lane: str) -> tuple[str, Expr] | None:
    """If all lanes read from one line, return its axis and their position along it."""
    moving = [pair for pair in zip(load.over, load.args[1:], strict=True) if lane in pair[1].axes]
    is_one = len(moving) == 1 and lane not in load.args[0].axes.difference(load.over)
    return moving[0] if is_one else None


def shift_of(load: Expr, lane: str) -> Shift | None:
    return (line := _one_line(load, lane)) and _shift(*line, lane)


def follows_lane(position: Expr, lane: str) -> bool:
    """Whether no data moves it along the lane, so that neighbours usually stay neighbours."""
    return lane in position.axes and not any(e.op is LOAD for e in parts_along([position], lane))


def computed_along(load: Expr, lane: str) -> str:
    """Return the axis of the one line in which it reads at positions that follow the lane."""
    line = _one_line(load, lane)
    return line[0] if line and follows_lane(line[1], lane) else ""


def shift_of_sums(scatter: Expr, lane: str) -> Shift | None:
    """The same for where a scatter adds its terms."""
    axis, *summed = scatter.over
    return _shift(axis, scatter.args[1], lane) if lane in summed and lane != axis else None


def _shift(axis: str, clamped: Expr, lane: str) -> Shift | None:
    if clamped.op is not fn.MAXIMUM or clamped.args[0].op is not fn.MINIMUM:
        return None  # or else `Elements.clamped` has made it
    line = stepped_in(position := clamped.args[0].args[0], lane)
    return line and Shift(axis, position, *line)


def _bare(node: Expr) -> Expr:
    return node.args[0] if node.op is fn.TO_LONG else node


def range_test(test: Expr, position: Expr, axis: str) -> bool | None:
    """If a test compares the position with an end of the axis, return its value within the axis."""
    if test.op not in (fn.GREATER_EQUAL, fn.LESS) or _bare(test.args[0]) is not _bare(position):
        return None
    end = _bare(test.args[1])
    is_start = end.op is CONSTANT and end.value == 0
    return is_start == (test.op is fn.GREATER_EQUAL) if is_start or end is size(axis) else None


def range_tests(nodes: Iterable[Expr], shifts: Iterable[Shift]) -> dict[Expr, bool]:
    """Return the tests whose values are known wherever all these loads are in range."""
    places, known = {(each.position, each.axis) for each in shifts}, dict[Expr, bool]()
    for test in nodes:
        values = {range_test(test, *each) for each in places}
        if test.op is fn.AND and all(map(known.get, test.args)):  # g++ would still compute it
            values.add(True)
        known.update((test, value) for value in (True, False) if value in values)
    return known
