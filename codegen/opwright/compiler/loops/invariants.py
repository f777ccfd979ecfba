"""Finds the values that are cheaper to compute for a whole line, before the loop that uses them."""

from collections.abc import Container

from opwright.compiler.forms.gather import LOAD
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.forms.reductions import is_source, parts_along
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.loops.schedule import WORTH_KEEPING, Loop, Path, Schedule, cost_of
from opwright.compiler.loops.shifts import computed_along, follows_lane, shift_of, shift_of_sums
from opwright.compiler.loops.steps import Reduce

# In additions. Below this, reading a value from a buffer saves nothing.
_WORTH_SHARING, _WORTH_A_PASS = 4, 20


def _is_dear(schedule: Schedule, node: Expr, lane: str) -> bool:
    """A tensor that may have several dtypes is dear too, and so is one that must be shuffled."""
    parts = parts_along([node], lane)
    tensors = [each.args[0] for each in parts if each.op is LOAD and each.args[0].op is INPUT]
    converts = any(len(schedule.frame.words(each.name)) > 1 for each in tensors)
    is_shuffled = any(schedule.nesting.interlaced(each.over, lane) > 2 for each in tensors)
    return converts or is_shuffled or cost_of(parts) >= _WORTH_SHARING


def _uneven_positions(loop: Loop) -> set[Expr]:
    """Return the positions of a pass that no data moves and that do not slide, as `n // g`."""
    lane = loop.axis
    loads = (n for n in loop.varying if n.op is LOAD and computed_along(n, lane))
    sums = (s.node for s in loop.steps if isinstance(s, Reduce) and s.is_scatter)
    nodes = [
        *(each for each in loads if not shift_of(each, lane)),
        *(each for each in sums if not shift_of_sums(each, lane)),
    ]
    return {at for node in nodes for at in node.args[1:] if follows_lane(at, lane)}


def row_values(schedule: Schedule, rows: Loop) -> list[Expr]:
    """Return the dear values that have one element for each row, and wait for no reduction.

    Computed in the row itself, each would use one lane, and hold up all that follows.
    """
    found, plain = list[Expr](), set[Expr]()
    inside = {
        axis for step in rows.steps for axis in step.domain[step.domain.index(rows.axis) + 1 :]
    }
    roots = [value for step in rows.steps for value in step.values]
    for node in postorder(roots, lambda each: is_source(each) and each.op is not INPUT):
        if node.op is INPUT or (node.axes.isdisjoint(inside) and plain.issuperset(node.args)):
            plain.add(node)

    def stops(node: Expr) -> bool:
        if node in plain and node.op is not INPUT and not schedule.demand(node):
            is_float = schedule.program.typer.kind_of(node) == Kind.FLOATING
            is_dear = cost_of(parts_along([node], rows.axis)) >= _WORTH_A_PASS
            found.extend([node] * (is_float and is_dear))
            return is_float
        return is_source(node)

    postorder(roots, stops)
    return found if not rows.bounds and all(each.is_innermost for each in rows.loops) else []


def _fits_a_table(schedule: Schedule, node: Expr, loops: Path) -> bool:
    """The table must be one line, or no larger than a tensor."""
    own = node.axes.intersection(each.axis for each in loops)
    return len(own) == 1 or any(own.issubset(axes) for axes in schedule.frame.inputs.values())


def shared_values(
    schedule: Schedule, loops: Path, known: Container[Expr], *, is_inner: bool
) -> list[Expr]:
    """Return the values of the last of `loops` that all turns of the first share.

    So heads share the angles of a rotation, and a batch shares the weights of a pooling. Cheap
    values count only if the first loop `is_inner`, as an outermost one often has a single turn.
    """
    around, inner, found = loops[0], loops[-1], list[Expr]()
    unfinished = {step.node for step in around.steps if isinstance(step, Reduce)}
    positions = {each for each in _uneven_positions(inner) if not schedule.demand(each)}

    def stops(node: Expr) -> bool:
        if is_source(node) or inner.axis not in node.axes:
            return True
        if node in known or node in schedule.kept[inner]:
            return True
        if around.axis in node.axes:
            return False
        if schedule.program.typer.kind_of(node) != Kind.FLOATING:
            is_worthwhile = node in positions and _fits_a_table(schedule, node, loops)
        elif is_inner and len(loops) == 2:
            is_worthwhile = _is_dear(schedule, node, inner.axis)
        else:
            is_slow = any(e.op.cost >= WORTH_KEEPING for e in parts_along([node], inner.axis))
            is_worthwhile = is_slow and _fits_a_table(schedule, node, loops)
        if is_worthwhile and unfinished.isdisjoint(postorder([node])):
            found.append(node)
            return True
        return False

    postorder((value for step in inner.steps for value in step.values), stops)
    return list(dict.fromkeys(found))
