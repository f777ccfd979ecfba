"""Builds the sums of a gradient, in forms that need few passes over a row."""

from collections.abc import Sequence, Set
from functools import partial, reduce

from opwright.formula.expr import REDUCTIONS, Expr, along, call, constant, postorder, size

_ONE = constant(1.0)
# Deeper products are left as they are.
_DEEPEST = 24


def _times(a: Expr, b: Expr) -> Expr:
    return b if a is _ONE else a if b is _ONE else call("multiply", a, b)


def _factors(value: Expr, over: Set[str], depth: int) -> tuple[Expr, Expr]:
    """Return the last factors, as far as they are the same along `over`, and the rest.

    The rest is a value that the gradient passes through anyway. Any other grouping of the factors
    might overflow or vanish where the gradient does not.
    """
    if value.axes.isdisjoint(over):
        return value, _ONE
    if depth < _DEEPEST and value.op == "negative":
        outside, inside = _factors(value.args[0], over, depth + 1)
        return call("negative", outside), inside
    if depth < _DEEPEST and value.op in ("multiply", "divide"):
        rest, factor = value.args
        if value.op == "multiply" and rest.axes.isdisjoint(over):
            rest, factor = factor, rest
        if factor.axes.isdisjoint(over):
            outside, inside = _factors(rest, over, depth + 1)
            return call(value.op, outside, factor), inside
    return _ONE, value


def _needs_a_pass(factor: Expr) -> bool:
    return any(node.op in REDUCTIONS or node.op == "share" for node in postorder([factor]))


def _vanishes(value: Expr, over: Set[str]) -> bool:
    """Whether it is a multiple of a centred value, whose sum is zero."""
    inside = _factors(value, over, 0)[1]
    return inside.op == "subtract" and inside.args[1] is along("centre", inside.args[0], over=over)


def _inner_axes(value: Expr, over: Set[str]) -> Set[str]:
    """Return the axes along which its last factor is constant, if a sum would wait for that."""
    factors = value.args[1:] if value.op == "divide" else value.args * (value.op == "multiply")
    return max(
        (over - each.axes for each in factors if _needs_a_pass(each)), key=len, default=set()
    )


def _is_worth_splitting(value: Expr, over: Set[str], depth: int = 0) -> bool:
    """Whether a sum of all its terms would wait for a pass that the sum of each need not."""
    if depth < _DEEPEST and value.op in ("add", "subtract", "negative"):
        return all(_is_worth_splitting(each, over, depth + 4) for each in value.args)
    outside = _factors(value, over, 0)[0]
    return _needs_a_pass(outside) or _vanishes(value, over) or bool(_inner_axes(value, over))


def _summed(value: Expr, over: Set[str], depth: int = 0) -> Expr:
    """The sum of a typed `value`, which is repeated along those of the axes that it lacks."""
    if lacking := sorted(over - value.axes):
        return reduce(
            partial(call, "multiply"), map(size, lacking), _summed(value, over & value.axes)
        )
    if not over:
        return value
    if _vanishes(value, over):
        return constant(-0.0)
    if value.op == "negative":  # so that a sum and its negation share their terms
        return call("negative", _summed(value.args[0], over, depth))
    outside, inside = _factors(value, over, 0)
    if inside.op in ("add", "subtract") and _is_worth_splitting(inside, over, depth):
        return _times(outside, inside.with_args(_summed(t, over, depth + 4) for t in inside.args))
    if inner := _inner_axes(inside, over):
        return _times(outside, along("sum", _summed(inside, inner), over=over - inner))
    if _needs_a_pass(outside):
        return _times(outside, along("sum", inside, over=over))
    return along("sum", value, over=over)


def total_of(terms: Sequence[Expr], over: Set[str]) -> Expr:
    """The terms that gain nothing by sums of their own share one."""
    plain = [each for each in terms if over <= each.axes and not _is_worth_splitting(each, over)]
    joined = [reduce(partial(call, "add"), plain)] if plain else []
    parts = [_summed(each, over) for each in (*joined, *(t for t in terms if t not in plain))]
    total = reduce(partial(call, "add"), parts)
    # A factor that was moved out of an empty sum may be infinite.
    has_terms = reduce(partial(call, "bitwise_and"), (call("bool", size(a)) for a in sorted(over)))
    return total if total.op == "sum" else call("where", has_terms, total, constant(0.0))
