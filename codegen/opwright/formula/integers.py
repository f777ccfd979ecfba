"""What happens where Python's integers, which have no width, meet those of a tensor.

An integer in a formula is one of three things. A *number* comes from constants and attributes
alone, and is exact. A *narrow* value has the operands' dtype. A *long* value is counted from
conditions and numbers, as `(x > 0) * 1000` is, and is an int64 as it is in torch.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import product

from opwright.formula.expr import Expr, call, constant, postorder
from opwright.formula.frame import Frame
from opwright.formula.functions import COMPARISONS
from opwright.formula.syntax.parse import expand
from opwright.formula.usage import conditions_of_use

Range = tuple[float, float]

#: These give a number a width. `wrapped` keeps its low bits, and the others raise if it is too big.
ADAPTERS = frozenset({"wrapped", "fitted", "to_long"})

# The low bits of their results depend only on the low bits of their arguments.
_MODULAR = frozenset(
    {"add", "subtract", "multiply", "negative", "bitwise_and", "bitwise_or", "bitwise_xor"}
    | {"bitwise_not"}
)
_KEEP_WIDTH = frozenset(
    {"bitwise_and", "bitwise_or", "bitwise_xor", "shift_right", "take", "unstack"}
)
_CAN_RAISE = frozenset(
    {"floor_divide", "remainder", "pow", "shift_left", "shift_right", "fits", *ADAPTERS}
)
ANY: Range = (-math.inf, math.inf)


def fits_every_dtype(bounds: Range) -> bool:
    return bounds[0] >= 0 and bounds[1] <= 127


def range_of(node: Expr, known: Mapping[Expr, Range]) -> Range:
    """Bounds of an integer. `known` has those of its arguments."""
    if node.op == "constant":
        return node.value.real, node.value.real
    ranges = [known.get(arg, ANY) for arg in node.args]
    if node.op == "where":
        ends = [*ranges[1], *ranges[2]]
    elif node.op in ("to_long", "to_integer"):
        ends = [*ranges[0]]
    elif ANY in ranges or node.op not in ("add", "subtract", "multiply", "negative"):
        return ANY
    elif node.op == "negative":
        ends = [-end for end in ranges[0]]
    else:
        sign = -1 if node.op == "subtract" else 1
        ends = [a * b if node.op == "multiply" else a + sign * b for a, b in product(*ranges)]
    return (min(ends), max(ends)) if max(map(abs, ends)) < 2**63 else ANY


def beside_narrow(op: str, args: Sequence[Expr], number: Expr) -> Expr:
    """A call of `op` in which `number`, one of its `args`, has the dtype of the narrow ones."""

    def given(value: Expr) -> Expr:
        return call(op, *(value if arg is number else arg for arg in args))

    fits, wrapped, fitted = (call(each, number) for each in ("fits", "wrapped", "fitted"))
    if op in _MODULAR:
        return given(wrapped)
    if op == "clamp":
        return expand("minimum(maximum(x, y), z)", args)
    if op in ("shift_left", "shift_right") and number is args[1]:
        return given(call("wrapped", call("where", fits, number, constant(127))))
    if op in COMPARISONS:
        # A number outside the dtype's range lies on the same side of all its values as of zero.
        outside = call(op, *(arg if arg is number else constant(0) for arg in args))
    elif op in ("minimum", "maximum"):
        never_wins = call("greater" if op == "minimum" else "less", number, constant(0))
        outside = call("where", never_wins, args[args[0] is number], fitted)
    else:
        return given(fitted)
    return call("where", fits, given(wrapped), outside)


def width_of(root: Expr, frame: Frame | None) -> Expr | None:
    """The tensor or the cast whose bits a long of a tensor formula holds. `~` inverts no others."""
    leaves, waiting = list[Expr](), [root]
    for node in waiting:
        if node.op in _KEEP_WIDTH:
            parts = node.args if node.op.startswith("bitwise") else node.args[:1]
            waiting += [each for each in parts if not each.uniform and each not in waiting]
        else:
            leaves.append(node)
    if not frame or not all(each.op in ("tensor", "cast") for each in leaves):
        return None
    models = {frozenset(frame.words(each.text or each.name)): each for each in leaves}
    return next(iter(models.values())) if len(models) == 1 else None


def read_exactly(outputs: Sequence[Expr]) -> set[str]:
    """The tensors of which more than the low bits matter. A number given for one must fit."""
    exact = {node for node in outputs if node.op == "tensor"}
    for node in reversed(postorder(outputs)):
        if node in exact or node.op not in _MODULAR:
            exact.update(node.args)
    return {node.name for node in exact if node.op == "tensor"}


def guarded(outputs: Sequence[Expr], numbers: Iterable[Expr]) -> dict[Expr, Expr]:
    """Each node, rewritten so that a branch which is not taken cannot raise for its `numbers`.

    All numbers are worked out before the loop, even the `10 // n` of `x * (10 // n) if n else x`.
    """
    holding, integers, new = conditions_of_use(outputs), set(numbers), dict[Expr, Expr]()
    for node in postorder(outputs):
        args = [new[arg] for arg in node.args]
        if node.op in _CAN_RAISE and holding[node] and integers.issuperset(node.args):
            tests = (new.get(t) or call(t.op, new[t.args[0]]) for t in holding[node])
            if args[-1].op != "constant" or node.op == "fitted":
                test = reduce(lambda a, b: call("bitwise_and", a, b), tests)
                args[-1] = call("where", test, args[-1], constant(1))
        new[node] = node.with_args(args)
    return new
