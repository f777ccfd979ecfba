"""Finds `floor(log2(v))` where it gives a scale's exponent. It is one too high at 255.99998."""

from collections.abc import Iterator, Sequence

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.reductions import AMAX
from opwright.compiler.ir.expr import Expr, dependents, postorder

_BITS = "bitcast(cast(v, float32), int32)"
#: The exact spelling for a positive, normal `v`.
EXACT_EXPONENTS = {
    fn.FLOOR.name: f"({_BITS} >> 23) - 127",
    fn.CEIL.name: f"(({_BITS} + 0x7FFFFF) >> 23) - 127",
}


def inexact_exponents(outputs: Sequence[Expr]) -> Iterator[Expr]:
    """Yield each rounded logarithm that is taken of a maximum, or is used as an exponent."""
    nodes = postorder(outputs)
    maxima = dependents(nodes, lambda node: node.op is AMAX)
    exponents = set(postorder(node.args[-1] for node in nodes if node.op in (fn.EXP2, fn.POW)))
    for node in nodes:
        is_rounded = node.op in (fn.FLOOR, fn.CEIL) and node.args[0].op is fn.LOG2
        if is_rounded and not node.uniform and (node in maxima or node in exponents):
            yield node
