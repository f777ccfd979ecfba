"""Estimates where Inductor's CPU loops for a formula are slower than the formula's kernel.

A weight is the time that Inductor loses on one element. Its unit is the time to write an element
to memory and read it back, since that is what fusing saves. runtime/inductor/losses.py adds the
weights up for the sizes of a call.
"""

from collections import defaultdict
from dataclasses import dataclass

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.gather import SCATTER_ADD, SCATTERS, TAKE
from opwright.compiler.forms.leaves import INDEX
from opwright.compiler.forms.pointwise import Pointwise
from opwright.compiler.forms.reductions import ARGMAX, ARGMIN, CENTRE, SOFTMAX, Reduction
from opwright.compiler.forms.stack import STACK, UNSTACK
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.ir.primitive import Primitive
from opwright.compiler.passes.lower import Program
from opwright.compiler.passes.usage import demands_of

#: A large call of an elementwise formula keeps its kernel if these add up to more than 2.
_WEIGHTS: dict[Primitive, float] = {
    **dict.fromkeys([fn.ERF, fn.SIN, fn.COS], 0.75),
    fn.EXP: 1.25,
    **dict.fromkeys([fn.LOG, fn.SIGMOID], 2),
    **dict.fromkeys([fn.TANH, fn.LOG2, fn.LOG10, fn.ASIN, fn.ACOS], 2.5),
    fn.ONE_PLUS_ERF: 2.5,
    **dict.fromkeys([fn.EXPM1, fn.LOG1P, fn.TAN, fn.ATAN, fn.ATAN2, fn.TRUNCATED], 4),
    **dict.fromkeys([fn.SINH, fn.COSH, fn.ASINH, fn.ACOSH, fn.ATANH, fn.ERFC, fn.POW], 8),
    CENTRE: 2,
    SOFTMAX: 3,
    ARGMAX: 3,
    ARGMIN: 3,
    TAKE: 16,
    SCATTER_ADD: 32,
}
# Inductor holds the integers of a tensor formula in int64, which it converts one by one.
_FROM_INTEGER = 12
# Its rounding to an 8-bit float is slow too.
_TO_FLOAT8 = 4
# It has no tiles, so each term of a product loads both of its factors.
_PRODUCT = 2
# It visits the positions that a mask on `index` rules out.
_MASK = 4
# It has no vectors for values that alternate in memory.
_INTERLEAVING = 4
# It vectorises a reduction well only along a dense row of some length.
_AWKWARD_REDUCTION = 4

_ORDERINGS = fn.COMPARISONS - {fn.EQUAL, fn.NOT_EQUAL}


@dataclass(frozen=True, slots=True)
class Loss:
    """`weight` for each element of `axes`, if the call wants one of `outputs`."""

    weight: float
    axes: tuple[str, ...]
    outputs: tuple[int, ...]
    #: If it has axes, the loss arises only where sizes and strides make reducing them awkward.
    reduced: tuple[str, ...]


def _visited(node: Expr) -> frozenset[str]:
    """Return the axes of the loops that compute a node."""
    if isinstance(node.op, Reduction) or node.op in SCATTERS:
        return frozenset().union(*(arg.axes for arg in node.args))
    return node.axes


def _loop_axes(program: Program) -> dict[Expr, frozenset[str]]:
    """Inductor computes a pointwise value in the loops of its readers, unless it is an output."""
    found = {node: _visited(node) for node in program.varying}
    for node in reversed(program.varying):
        for arg in node.args if isinstance(node.op, Pointwise) else ():
            if arg in found and isinstance(arg.op, Pointwise) and arg not in program.outputs:
                found[arg] = max(found[arg], found[node], key=len)
    return found


def _position_tests(program: Program) -> set[Expr]:
    """Return the conditions that compare an `index` with a bound."""
    positions, tests = set[Expr](), set[Expr]()
    for node in program.varying:
        reads_position = node.op is INDEX or not positions.isdisjoint(node.args)
        if reads_position and program.typer.kind_of(node) == Kind.INTEGER:
            positions.add(node)
        is_combined = node.op in fn.BITWISE and not tests.isdisjoint(node.args)
        if is_combined or (reads_position and node.op in _ORDERINGS):
            tests.add(node)
    return tests


def _is_rounded_to_float8(node: Expr, program: Program) -> bool:
    stored = dict(zip(program.outputs, program.stored, strict=True))
    return (node.text if node.op is CAST else stored.get(node, "")).startswith("float8")


def _weight(node: Expr, program: Program, position_tests: set[Expr]) -> float:
    frame, kind_of = program.typer.frame, program.typer.kind_of
    weight = _WEIGHTS.get(node.op, 0) + (_TO_FLOAT8 if _is_rounded_to_float8(node, program) else 0)
    if not frame.has_axes:
        return weight
    patterns = [*frame.inputs.values(), *frame.outputs.values()]
    if isinstance(node.op, Reduction) and not any(map(_visited(node).issubset, patterns)):
        return weight + _PRODUCT
    if node.op is fn.TO_FLOATING and kind_of(node.args[0]) == Kind.INTEGER:
        return _FROM_INTEGER
    if node.op is fn.WHERE and node.args[0] in position_tests:
        return _MASK
    if node.op in (STACK, UNSTACK) and any(each[-1:] == node.over for each in patterns):
        return _INTERLEAVING
    return weight


def fusing_losses(program: Program) -> list[Loss]:
    demands, tests = demands_of(program.outputs), _position_tests(program)
    needed_by = [set(postorder([output])) for output in program.outputs]
    weights = defaultdict[tuple[tuple[str, ...], tuple[int, ...], tuple[str, ...]], float](float)
    for node, inlined in _loop_axes(program).items():
        axes = tuple(sorted(inlined if node.op in _WEIGHTS else _visited(node)))
        outputs = tuple(at for at, needed in enumerate(needed_by) if node in needed)
        share = 0.5 if demands[node] else 1  # the attributes of a call may rule it out
        weights[axes, outputs, ()] += share * _weight(node, program, tests)
        if isinstance(node.op, Reduction):
            weights[axes, outputs, node.over] += _AWKWARD_REDUCTION
    return [Loss(weight, *key) for key, weight in weights.items() if weight]
