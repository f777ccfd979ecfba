"""What happens where Python's integers, which have no width, meet those of a tensor.

An integer in a formula is one of three things. A *number* comes from constants and attributes
alone, and is exact. A *narrow* value has the operands' dtype. A *long* value is counted from
conditions and numbers, as `(x > 0) * 1000` is, and is an int64 as it is in torch.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import product

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.gather import TAKE
from opwright.compiler.forms.leaves import CONSTANT, INPUT, constant
from opwright.compiler.forms.pointwise import Pointwise
from opwright.compiler.forms.stack import UNSTACK
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.ir.frame import Frame
from opwright.compiler.passes.usage import demands_of
from opwright.compiler.syntax.parse import expand

Range = tuple[float, float]

#: These give a number a width. `wrapped` keeps its low bits, and the others raise if it is too big.
ADAPTERS = frozenset({fn.WRAPPED, fn.FITTED, fn.TO_LONG})

#: These give whole numbers, whatever their arguments are.
ROUNDINGS = frozenset({fn.FLOOR, fn.CEIL, fn.ROUND, fn.TRUNC, fn.FLOOR_DIVIDE, fn.SIGN})
#: These give whole numbers if their arguments are whole.
WHOLE_ARITHMETIC = frozenset(
    {fn.ADD, fn.SUBTRACT, fn.MULTIPLY, fn.NEGATIVE, fn.ABS, fn.MAXIMUM, fn.MINIMUM, fn.CLAMP}
    | {fn.RELU, fn.WHERE, fn.REMAINDER, fn.FMOD, fn.DETACH}
)

# The low bits of their results depend only on the low bits of their arguments.
MODULAR = fn.BITWISE | {fn.ADD, fn.SUBTRACT, fn.MULTIPLY, fn.NEGATIVE}
_KEEP_WIDTH = frozenset({fn.AND, fn.OR, fn.XOR, fn.SHIFT_RIGHT, TAKE, UNSTACK})
_CAN_RAISE = frozenset(
    {fn.FLOOR_DIVIDE, fn.REMAINDER, fn.POW, fn.SHIFT_LEFT, fn.SHIFT_RIGHT, fn.FITS, *ADAPTERS}
)
UNBOUNDED: Range = (-math.inf, math.inf)


def value_args(node: Expr) -> tuple[Expr, ...]:
    """Return its arguments, without the condition of a `where` and without positions."""
    return node.args[node.op is fn.WHERE : len(node.args) - node.op.positions]


def fits_every_dtype(bounds: Range) -> bool:
    return bounds[0] >= 0 and bounds[1] <= 127


def range_of(node: Expr, known: Mapping[Expr, Range]) -> Range:
    """Return bounds of an integer. `known` has those of its arguments."""
    if node.op is CONSTANT:
        return node.value.real, node.value.real
    ranges = [known.get(arg, UNBOUNDED) for arg in node.args]
    if node.op is fn.WHERE:
        ends = [*ranges[1], *ranges[2]]
    elif node.op in (fn.TO_LONG, fn.TO_INTEGER):
        ends = [*ranges[0]]
    elif UNBOUNDED in ranges or node.op not in (fn.ADD, fn.SUBTRACT, fn.MULTIPLY, fn.NEGATIVE):
        return UNBOUNDED
    elif node.op is fn.NEGATIVE:
        ends = [-end for end in ranges[0]]
    else:
        sign = -1 if node.op is fn.SUBTRACT else 1
        ends = [a * b if node.op is fn.MULTIPLY else a + sign * b for a, b in product(*ranges)]
    return (min(ends), max(ends)) if max(map(abs, ends)) < 2**63 else UNBOUNDED


def beside_narrow(op: Pointwise, args: Sequence[Expr], number: Expr) -> Expr:
    """Call `op` with `number`, one of its `args`, in the dtype of the narrow ones."""

    def given(value: Expr) -> Expr:
        return op(*(value if arg is number else arg for arg in args))

    fits, wrapped, fitted = fn.FITS(number), fn.WRAPPED(number), fn.FITTED(number)
    if op in MODULAR:
        return given(wrapped)
    if op is fn.CLAMP:
        return expand("minimum(maximum(x, y), z)", args)
    if op in (fn.SHIFT_LEFT, fn.SHIFT_RIGHT) and number is args[1]:
        return given(fn.WRAPPED(fn.WHERE(fits, number, constant(127))))
    if op in fn.COMPARISONS:
        # A number outside the dtype's range lies on the same side of all its values as of zero.
        outside = op(*(arg if arg is number else constant(0) for arg in args))
    elif op in (fn.MINIMUM, fn.MAXIMUM):
        never_wins = (fn.GREATER if op is fn.MINIMUM else fn.LESS)(number, constant(0))
        outside = fn.WHERE(never_wins, args[args[0] is number], fitted)
    else:
        return given(fitted)
    return fn.WHERE(fits, given(wrapped), outside)


def width_of(root: Expr, frame: Frame) -> Expr | None:
    """Return the tensor or the cast whose bits a long holds, since `~` inverts no others."""
    leaves, waiting = list[Expr](), [root]
    for node in waiting:
        if node.op in _KEEP_WIDTH:
            parts = node.args if node.op in fn.BITWISE else node.args[:1]
            waiting += [each for each in parts if not each.uniform and each not in waiting]
        else:
            leaves.append(node)
    if not frame.has_axes or not all(each.op in (INPUT, CAST) for each in leaves):
        return None
    models = {frozenset(frame.words(each.text or each.name)): each for each in leaves}
    return next(iter(models.values())) if len(models) == 1 else None


def read_exactly(outputs: Sequence[Expr]) -> set[str]:
    """Return the tensors of which more than the low bits matter. A number for one must fit."""
    exact = {node for node in outputs if node.op is INPUT}
    for node in reversed(postorder(outputs)):
        if node in exact or node.op not in MODULAR:
            exact.update(node.args)
    return {node.name for node in exact if node.op is INPUT}


def guarded(outputs: Sequence[Expr], numbers: Iterable[Expr]) -> dict[Expr, Expr]:
    """Rewrite each node so that a branch which is not taken cannot raise for its `numbers`.

    All numbers are worked out before the loop, even the `10 // n` of `x * (10 // n) if n else x`.
    """
    holding, integers, new = demands_of(outputs), set(numbers), dict[Expr, Expr]()
    for node in postorder(outputs):
        args = [new[arg] for arg in node.args]
        if node.op in _CAN_RAISE and holding[node] and integers.issuperset(node.args):
            tests = (new[test] if holds else fn.NOT(new[test]) for test, holds in holding[node])
            if args[-1].op is not CONSTANT or node.op is fn.FITTED:
                test = reduce(fn.AND, tests)
                args[-1] = fn.WHERE(test, args[-1], constant(1))
        new[node] = node.with_args(args)
    return new
