"""Rewrites the forms that lose digits as people write them: a log-sum, a softmax, a centring."""

import math
from collections.abc import Sequence

from opwright.formula.expr import Expr, along, call, constant, postorder


def _shift(value: Expr, over: Sequence[str]) -> Expr:
    """What is taken off before `exp`. The result does not depend on it, so it has no gradient."""
    top = along("peak", value, over=over)
    is_infinite = call("equal", call("abs", top), constant(math.inf))
    return call("detach", call("where", is_infinite, constant(0.0), top))


def _log_sum(value: Expr, over: Sequence[str]) -> tuple[Expr, Expr]:
    """Return the two terms of a `logsumexp`, of which the first may dwarf the second."""
    shift = _shift(value, over)
    return shift, call("log", along("sum", call("exp", call("subtract", value, shift)), over=over))


def _softmax(node: Expr, new: dict[Expr, Expr]) -> Expr | None:
    """Recognise `exp(v - logsumexp(v))`, and `e / sum(e)` for an `e` that is an `exp`."""
    if node.op == "exp" and node.args[0].op == "subtract":
        value, total = node.args[0].args
        if total.op == "logsumexp" and total.args[0] is value:
            shifted = call("subtract", new[value], _shift(new[value], total.over))
            return along("share", shifted, over=total.over)
    if node.op == "divide" and node.args[0].op == "exp":
        power, total = node.args
        if total.op == "sum" and total.args[0] is power:
            exponent = new[power.args[0]]
            if exponent.op == "subtract" and exponent.args[1].axes.isdisjoint(total.over):
                value, shift = exponent.args
                if shift is along("amax", value, over=total.over):
                    shift = along("peak", value, over=total.over)  # the sum meets any NaN
                exponent = call("subtract", value, call("detach", shift))
            return along("share", exponent, over=total.over)
    return None


def stable_forms(outputs: Sequence[Expr]) -> dict[Expr, Expr]:
    """Return each node in a form that keeps its digits for values far from zero."""
    nodes, new = postorder(outputs), dict[Expr, Expr]()
    centres = {arg for node in nodes if node.op == "subtract" for arg in node.args}
    terms: dict[Expr, tuple[Expr, Expr]] = {}
    for node in nodes:
        args = [new[arg] for arg in node.args]
        if softmax := _softmax(node, new):
            new[node] = softmax
        elif node.op == "logsumexp":
            terms[node] = _log_sum(args[0], node.over)
            new[node] = call("add", *terms[node])
        elif node.op == "subtract" and node.args[1] in terms:
            shift, rest = terms[node.args[1]]
            new[node] = call("subtract", call("subtract", args[0], shift), rest)
        elif node.op == "subtract" and node.args[0] in terms:
            shift, rest = terms[node.args[0]]
            new[node] = call("add", call("subtract", shift, args[1]), rest)
        elif node.op == "mean" and node in centres:
            new[node] = along("centre", *args, over=node.over)
        else:
            new[node] = node.with_args(args)
    return new
