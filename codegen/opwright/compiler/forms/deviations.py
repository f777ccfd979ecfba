"""A variance that waits for no mean, so that one pass over a long row finds both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.reductions import CENTRE, MEAN, SUM, Accumulating, Reduction
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.ir.primitive import Primitive

if TYPE_CHECKING:
    from opwright.compiler.passes.types import Typer


class _Deviations(Reduction, Accumulating):
    """The sum or the mean of `(v - mean(v)) ** 2`. Only loops have it."""

    def __init__(self, name: str, *, averages: bool) -> None:
        self.name, self.word, self.averages = name, name, averages
        self.accumulators = {Kind.FLOATING: "Deviations<Real>"}

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        return typer.record(node.with_args(args), Kind.FLOATING)

    def start(self, kind: Kind) -> Any:
        return 0, 0.0, 0.0  # the count, the mean, and the result

    def step(self, state: Any, term: Any, position: int) -> Any:
        return self.merged(state, (1, term, term - term))

    def merged(self, first: Any, later: Any) -> Any:
        if not (first[0] and later[0]):
            return first if first[0] else later
        count, shift = first[0] + later[0], later[1] - first[1]
        step = shift * later[0] / count
        return count, first[1] + step, first[2] + later[2] + shift * step * first[0]

    def finish(self, state: Any) -> Any:
        return state[2]

    vjp = on_shards = lower = Primitive.never


_FOR = {
    SUM: _Deviations("deviations", averages=False),
    MEAN: _Deviations("variance", averages=True),
}


def in_one_pass(node: Expr) -> tuple[Reduction, Expr] | None:
    """If a node reduces `(v - mean(v)) ** 2`, return an equal reduction of `v`, and `v`."""
    if node.op not in _FOR or (square := node.args[0]).op is not fn.MULTIPLY:
        return None
    centred, other = square.args
    if centred is not other or centred.op is not fn.SUBTRACT:
        return None
    value, mean = centred.args
    return (_FOR[node.op], value) if mean is CENTRE(value, over=node.over) else None


def spared_pass(outputs: Sequence[Expr]) -> tuple[str, ...]:
    """Return the axes of a variance that is the only reason for a second pass, if there is one."""
    reductions = [node for node in postorder(outputs) if isinstance(node.op, Reduction)]
    for node in filter(in_one_pass, reductions):
        mean = node.args[0].args[0].args[1]
        parts = (postorder([each]) for each in reductions if each is not mean)
        if all(node in each for each in parts if mean in each):
            return node.over
    return ()
