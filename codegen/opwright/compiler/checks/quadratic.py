"""Finds the reductions that compare all pairs, where a scan or a form with positions would not."""

from collections.abc import Iterator, Sequence, Set

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.contract import DOT
from opwright.compiler.forms.leaves import INDEX, INPUT, TRUE
from opwright.compiler.forms.reductions import (
    AMAX,
    AMIN,
    ANY,
    LOGSUMEXP,
    MEAN,
    PROD,
    SUM,
    Reduction,
)
from opwright.compiler.ir.expr import Expr, leaf_names, postorder, substitute
from opwright.compiler.ir.primitive import Primitive

_WORDS: dict[Primitive, str] = {
    **dict.fromkeys((SUM, MEAN, ANY), "sum"),
    AMAX: "max",
    AMIN: "min",
    LOGSUMEXP: "logsumexp",
}
_RUNNING: dict[Primitive, str] = {
    **dict.fromkeys((SUM, DOT), "cumsum"),
    **dict.fromkeys((AMAX, ANY), "cummax"),
    AMIN: "cummin",
    PROD: "cumprod",
    LOGSUMEXP: "logcumsumexp",
}
_OFFSETS = {INDEX, fn.ADD, fn.SUBTRACT, fn.NEGATIVE}
_DECAYS = {*_OFFSETS, fn.MULTIPLY, fn.DIVIDE, fn.ABS, fn.MAXIMUM, fn.RELU, fn.FLOAT}
_ORDERINGS = fn.COMPARISONS - {fn.EQUAL, fn.NOT_EQUAL}


def _scatter(node: Expr, fixed: Expr, moving: Expr) -> str | None:
    """For terms that count where `fixed == moving`."""
    is_position = fixed.op is INDEX and fixed.axes <= node.axes - moving.axes
    if not (is_position and leaf_names([moving], INPUT) and moving.axes & {*node.over}):
        return None
    (into,), index = fixed.over, moving.name if moving.op is INPUT else "i"
    over = node.over[0] if len(node.over) == 1 else f"({', '.join(node.over)})"
    return (
        f"write `{_WORDS[node.op]}(v, over={over}, by={index}, into={into})`, or to overwrite, "
        f"`put(target, v, {index}, over={into})`; `where=` leaves out an index that is out of range"
    )


def _ranking(node: Expr, fixed: Expr, moving: Expr) -> str | None:
    """For terms that count where one element of a tensor beats another."""
    tensors, own = leaf_names([fixed], INPUT), fixed.axes - moving.axes
    is_pair = moving.axes - fixed.axes == {*node.over} and len(own) == len(node.over) == 1
    if not (node.op is SUM and is_pair and tensors and tensors == leaf_names([moving], INPUT)):
        return None
    return f"write `best, position = topk(v, over={min(own)}, into=k)`, which can also sort"


def _of_both_positions(node: Expr, pair: Set[str], allowed: Set[Primitive]) -> bool:
    """Whether its arguments depend on both axes, and only through the `allowed` ops."""
    parts = postorder(node.args, lambda each: each.axes.isdisjoint(pair))
    return pair <= node.axes and all(each.op in allowed for each in parts)


def _running(node: Expr) -> str | None:
    """For terms that count up to a position, and otherwise depend on it at most by a decay."""
    parts = postorder(node.args)
    for axis in sorted(node.axes) if len(node.over) == 1 else ():
        pair = {axis, *node.over}
        masks = [n for n in parts if n.op in _ORDERINGS and _of_both_positions(n, pair, _OFFSETS)]
        powers = (each for each in parts if each.op in (fn.POW, fn.EXP))
        decays = [
            each
            for each in powers
            if _of_both_positions(each, pair, _DECAYS) and node.op in (SUM, DOT)
            if each.op is fn.EXP or each.args[0].axes.isdisjoint(pair)
        ]
        rest = substitute(node, dict.fromkeys([*masks, *decays], TRUE))
        if len(masks) == 1 and axis not in rest.axes:  # two masks make a window
            call = "scan(decay, v" if decays else f"{_RUNNING[node.op]}(v"
            return (
                f"give `v` the axis `{axis}` in place of `{node.over[0]}`, and write "
                f"`{call}, over={axis})`; `reverse=true` runs from the end"
            )
    return None


def all_pairs(roots: Sequence[Expr]) -> Iterator[tuple[Expr, str]]:
    """Yield each such reduction, with what to write in its place."""
    for node in (each for each in postorder(roots) if each.op in _RUNNING):
        if hint := _running(node):
            yield node, hint
    for node in (each for each in postorder(roots) if each.op in _WORDS):
        tests = postorder(node.args, lambda each: isinstance(each.op, Reduction))
        hints = (
            (_scatter if test.op is fn.EQUAL else _ranking)(node, *sides)
            for test in tests
            if test.op is fn.EQUAL or test.op in _ORDERINGS
            for sides in (test.args, test.args[::-1])
        )
        if hint := next(filter(None, hints), None):
            yield node, hint
