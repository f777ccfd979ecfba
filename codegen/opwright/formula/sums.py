"""Builds the sums of a gradient, in forms that need few passes over a row."""

from collections.abc import Sequence, Set
from functools import partial, reduce

from opwright.formula.expr import Expr, along, call, constant, size

_ONE = constant(1.0)
# Deeper products are left as they are.
_DEEPEST = 24


def _times(a: Expr, b: Expr) -> Expr:
    return b if a is _ONE else a if b is _ONE else call("multiply", a, b)


def _factors(value: Expr, over: Set[str], depth: int) -> tuple[Expr, Expr]:
    """Return a factor that is the same along `over`, and the rest."""
    if value.axes.isdisjoint(over):
        return value, _ONE
    if depth >= _DEEPEST or value.op not in ("multiply", "divide", "negative"):
        return _ONE, value
    # A product of two products doubles the work below it, so it counts for more.
    step = 4 if all(each.op == "multiply" for each in value.args) else 1
    (outside, inside), *others = (_factors(each, over, depth + step) for each in value.args)
    if value.op == "negative":
        return call("negative", outside), inside
    if value.op == "multiply":
        return _times(outside, others[0][0]), _times(inside, others[0][1])
    if others[0][1] is _ONE:
        return call("divide", outside, value.args[1]), inside
    return (_ONE, value) if inside is _ONE else (outside, call("divide", inside, value.args[1]))


def _is_worth_splitting(value: Expr, over: Set[str], depth: int) -> bool:
    """Whether each term has a factor for its row, which a sum of the terms would wait for."""
    if value.op in ("add", "subtract") and depth < _DEEPEST:
        return all(_is_worth_splitting(each, over, depth + 4) for each in value.args)
    return not _factors(value, over, 0)[0].uniform


def _is_centred(value: Expr, over: Set[str]) -> bool:
    return value.op == "subtract" and value.args[1] is along("centre", value.args[0], over=over)


def _summed(value: Expr, over: Set[str], depth: int = 0) -> Expr:
    """The sum of a typed `value`, which is repeated along those of the axes that it lacks."""
    if lacking := sorted(over - value.axes):
        return reduce(
            partial(call, "multiply"), map(size, lacking), _summed(value, over & value.axes)
        )
    if not over:
        return value
    outside, inside = _factors(value, over, 0)
    if _is_centred(inside, over):
        return constant(-0.0)
    if inside.op in ("add", "subtract") and _is_worth_splitting(inside, over, depth):
        total = inside.with_args(_summed(each, over, depth + 4) for each in inside.args)
    else:
        total = along("sum", inside, over=over)
    return _times(outside, total)


def total_of(terms: Sequence[Expr], over: Set[str]) -> Expr:
    """The terms that have no factor for their row share one sum."""
    plain = [each for each in terms if over <= each.axes and _factors(each, over, 0)[0].uniform]
    joined = [reduce(partial(call, "add"), plain)] if plain else []
    parts = [_summed(each, over) for each in (*joined, *(t for t in terms if t not in plain))]
    total = reduce(partial(call, "add"), parts)
    # A factor that was moved out of an empty sum may be infinite.
    has_terms = reduce(partial(call, "bitwise_and"), (call("bool", size(a)) for a in sorted(over)))
    return total if total.op == "sum" else call("where", has_terms, total, constant(0.0))
