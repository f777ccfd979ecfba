"""Builds the sums of a gradient, in forms that need few passes over a row."""

from collections.abc import Sequence, Set
from functools import reduce

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import NOTHING, ZERO, constant, size
from opwright.compiler.forms.reductions import CENTRE, SUM, Reduction
from opwright.compiler.ir.expr import Expr, postorder

_ONE = constant(1.0)
# Deeper products are left as they are.
_DEEPEST = 24


def _times(a: Expr, b: Expr) -> Expr:
    return b if a is _ONE else a if b is _ONE else fn.MULTIPLY(a, b)


def _factors(value: Expr, over: Set[str], depth: int) -> tuple[Expr, Expr]:
    """Return the last factors, as far as they are the same along `over`, and the rest.

    The rest is a value that the gradient passes through anyway. Any other grouping of the factors
    might overflow or vanish where the gradient does not.
    """
    if value.axes.isdisjoint(over):
        return value, _ONE
    if depth < _DEEPEST and value.op is fn.NEGATIVE:
        outside, inside = _factors(value.args[0], over, depth + 1)
        return fn.NEGATIVE(outside), inside
    if depth < _DEEPEST and value.op in (fn.MULTIPLY, fn.DIVIDE):
        rest, factor = value.args
        if value.op is fn.MULTIPLY and rest.axes.isdisjoint(over):
            rest, factor = factor, rest
        if factor.axes.isdisjoint(over):
            outside, inside = _factors(rest, over, depth + 1)
            return value.with_args([outside, factor]), inside
    return _ONE, value


def _needs_a_pass(factor: Expr) -> bool:
    return any(isinstance(node.op, Reduction) for node in postorder([factor]))


def _vanishes(value: Expr, over: Set[str]) -> bool:
    """Whether it is a multiple of a centred value, whose sum is zero."""
    inside = _factors(value, over, 0)[1]
    return inside.op is fn.SUBTRACT and inside.args[1] is CENTRE(inside.args[0], over=over)


def _inner_axes(value: Expr, over: Set[str]) -> Set[str]:
    """Return the axes along which its last factor is constant, if a sum would wait for that."""
    factors = value.args[1:] if value.op is fn.DIVIDE else value.args * (value.op is fn.MULTIPLY)
    return max(
        (over - each.axes for each in factors if _needs_a_pass(each)), key=len, default=set()
    )


def _is_worth_splitting(value: Expr, over: Set[str], depth: int = 0) -> bool:
    """Whether a sum of all its terms would wait for a pass that the sum of each need not."""
    if depth < _DEEPEST and value.op in (fn.ADD, fn.SUBTRACT, fn.NEGATIVE):
        return all(_is_worth_splitting(each, over, depth + 4) for each in value.args)
    outside = _factors(value, over, 0)[0]
    return _needs_a_pass(outside) or _vanishes(value, over) or bool(_inner_axes(value, over))


def _summed(value: Expr, over: Set[str], depth: int = 0) -> Expr:
    """The sum of a typed `value`, which is repeated along those of the axes that it lacks."""
    if lacking := sorted(over - value.axes):
        return reduce(fn.MULTIPLY, map(size, lacking), _summed(value, over & value.axes))
    if not over:
        return value
    if _vanishes(value, over):
        return NOTHING
    if value.op is fn.NEGATIVE:  # so that a sum and its negation share their terms
        return fn.NEGATIVE(_summed(value.args[0], over, depth))
    outside, inside = _factors(value, over, 0)
    if inside.op in (fn.ADD, fn.SUBTRACT) and _is_worth_splitting(inside, over, depth):
        return _times(outside, inside.with_args(_summed(t, over, depth + 4) for t in inside.args))
    if inner := _inner_axes(inside, over):
        return _times(outside, SUM(_summed(inside, inner), over=over - inner))
    if _needs_a_pass(outside):
        return _times(outside, SUM(inside, over=over))
    return SUM(value, over=over)


def total_of(terms: Sequence[Expr], over: Set[str]) -> Expr:
    """The terms that gain nothing by sums of their own share one."""
    plain = [each for each in terms if over <= each.axes and not _is_worth_splitting(each, over)]
    joined = [reduce(fn.ADD, plain)] if plain else []
    parts = [_summed(each, over) for each in (*joined, *(t for t in terms if t not in plain))]
    total = reduce(fn.ADD, parts)
    # A factor that was moved out of an empty sum may be infinite.
    has_terms = reduce(fn.AND, (fn.BOOL(size(a)) for a in sorted(over)))
    return total if total.op is SUM else fn.WHERE(has_terms, total, ZERO)
