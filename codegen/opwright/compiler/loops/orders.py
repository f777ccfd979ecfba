"""Finds the stages of a GPU whose rows may read the same lines, and a key that brings those
rows together. tensor/cuda/orders.cuh decides at a call whether to sort by it."""

from collections.abc import Iterator
from typing import NamedTuple

from opwright.compiler.forms.gather import GROUPS, LOAD
from opwright.compiler.forms.leaves import INPUT, index
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.loops.grids import Grid
from opwright.compiler.loops.schedule import steps_in


class RowOrder(NamedTuple):
    key: Expr
    #: The axes that count the lines that are read, the lines of the table, and a line's elements.
    reads: tuple[str, ...]
    lines: tuple[str, ...]
    width: tuple[str, ...]


def _orders(grid: Grid, load: Expr) -> Iterator[RowOrder]:
    schedule, (table, *positions) = grid.schedule, load.args
    width = tuple(axis for axis in table.over if axis not in load.over)
    moving = frozenset[str]().union(*(each.axes for each in positions))
    own = {step.node for step in grid.reductions}
    parts = postorder(positions)
    if not width or not moving.isdisjoint(width) or not own.isdisjoint(parts):
        return
    sources = [each.args[0] for each in parts if each.op is LOAD]
    if len(positions) == 1 and moving == {*grid.kept} and sources:
        yield RowOrder(positions[0], grid.kept, load.over, width)
    # The terms of a scatter, of which adjacent ones read the same line.
    for groups in (each for each in sources if each.op is GROUPS and grid.kept == (each.name,)):
        hit, *terms = groups.over
        if moving == {hit} and terms[-1] not in load.over:
            start = LOAD(groups, index(groups.name), over=[hit])
            first_term = schedule.elements.typed(LOAD(groups, start, over=[hit]))
            yield RowOrder(first_term, tuple(terms), load.over, width)


def order_of(grid: Grid) -> RowOrder | None:
    """Rows that share a result, or take turns in a `topk`, keep their own order."""
    schedule = grid.schedule
    if grid.shared or grid.ranking or grid.merges or not grid.rows:
        return None
    loads = (
        load
        for step in steps_in(grid.stage)
        for load in step.loads
        if load.args[0].op is INPUT and load.over
        if schedule.demand(load) <= schedule.demand(grid.stage)
    )
    return next((order for load in loads for order in _orders(grid, load)), None)
