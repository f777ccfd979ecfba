"""Finds the lines that all turns of a loop share, as the heads of a token share its angles."""

from opwright.compiler.forms.gather import LOAD
from opwright.compiler.forms.reductions import is_source
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.loops.schedule import Loop, Schedule, cost_of, parts_along

# In additions. Below this, reading a value from a buffer saves nothing.
_WORTH_SHARING = 4


def _is_dear(schedule: Schedule, node: Expr, lane: str) -> bool:
    """A tensor that may have several dtypes is dear too, since most of them are converted."""
    parts = parts_along(node, lane)
    tensors = (each.args[0].name for each in parts if each.op is LOAD)
    converts = any(len(schedule.frame.words(each)) > 1 for each in tensors)
    return converts or cost_of(parts) >= _WORTH_SHARING


def shared_lines(schedule: Schedule, around: Loop, inner: Loop) -> list[Expr]:
    """The values along `inner` that are worth computing once, before the loop `around` it."""
    found: list[Expr] = []

    def stops(node: Expr) -> bool:
        if is_source(node) or inner.axis not in node.axes or node in schedule.kept[inner]:
            return True
        if around.axis in node.axes or schedule.program.typer.kind_of(node) != Kind.FLOATING:
            return False
        found.extend([node] * _is_dear(schedule, node, inner.axis))
        return True

    postorder((value for step in inner.steps for value in step.values), stops)
    return list(dict.fromkeys(found))
