"""The sum in a softmax or a log-sum, which a GPU finds in the same pass as the largest term."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import ZERO, constant
from opwright.compiler.forms.reductions import PEAK, Accumulating, Reduction
from opwright.compiler.ir.expr import Expr, Kind
from opwright.compiler.ir.primitive import Primitive

if TYPE_CHECKING:
    from opwright.compiler.loops.elements import Elements
    from opwright.compiler.passes.types import Typer


def shift_for(peak: Expr) -> Expr:
    """Return what is taken off before `exp`."""
    return fn.WHERE(fn.EQUAL(fn.ABS(peak), constant(math.inf)), ZERO, peak)


class _Powers(Reduction, Accumulating):
    """The sum of `exp(v - shift_for(peak(v)))`. Only loops have it."""

    name = word = "powers"

    def __init__(self) -> None:
        self.accumulators = {Kind.FLOATING: "Powers<Real>"}

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        return typer.record(node.with_args(args), Kind.FLOATING)

    def start(self, kind: Kind) -> Any:
        return ()

    def step(self, state: Any, term: Any, position: int) -> Any:
        return (*state, term)

    def merged(self, first: Any, later: Any) -> Any:
        return (*first, *later)

    def finish(self, state: Any) -> Any:
        peak = max((term for term in state if term == term), default=0.0)
        return sum(
            (fn.EXP.evaluate(term - (0 if math.isinf(peak) else peak)) for term in state), 0.0
        )

    vjp = on_shards = lower = Primitive.never


POWERS = _Powers()


def exponent_in(term: Expr, over: set[str], loops: Elements) -> Expr | None:
    """If `POWERS` of some value sums this term, return that value."""
    if term.op is not fn.EXP or term.args[0].op is not fn.SUBTRACT:
        return None
    value, shift = term.args[0].args
    own = shift_for(loops.load(PEAK(value, over=over)))
    return value if shift in (loops.typed(own), loops.typed(fn.DETACH(own))) else None
