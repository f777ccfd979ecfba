"""Rewrites the forms that lose digits as people write them: a log-sum, a softmax, a centring."""

from collections.abc import Sequence

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import TAKE
from opwright.compiler.forms.powers import shift_for
from opwright.compiler.forms.reductions import AMAX, CENTRE, LOGSUMEXP, MEAN, PEAK, SOFTMAX, SUM
from opwright.compiler.forms.segments import total_in_log_sum
from opwright.compiler.ir.expr import Expr, postorder


def _shift(value: Expr, over: Sequence[str]) -> Expr:
    """What is taken off before `exp`. The result does not depend on it, so it has no gradient."""
    return fn.DETACH(shift_for(PEAK(value, over=over)))


def _log_sum(value: Expr, over: Sequence[str]) -> tuple[Expr, Expr]:
    """Return the two terms of a `logsumexp`, of which the first may dwarf the second."""
    shift = _shift(value, over)
    return shift, fn.LOG(SUM(fn.EXP(fn.SUBTRACT(value, shift)), over=over))


def _taken(take: Expr, value: Expr) -> Expr:
    return take.with_args([value, take.args[1]])


def _softmax(node: Expr, new: dict[Expr, Expr]) -> Expr | None:
    """Recognise `exp(v - logsumexp(v))`, and `e / sum(e)` for an `e` that is an `exp`."""
    if node.op is fn.EXP and node.args[0].op is fn.SUBTRACT:
        value, total = node.args[0].args
        if total.op is LOGSUMEXP and total.args[0] is value:
            shifted = fn.SUBTRACT(new[value], _shift(new[value], total.over))
            return SOFTMAX(shifted, over=total.over)
        if total.op is TAKE and (powers := total_in_log_sum(log_sum := new[total].args[0])):
            shift, powers = (_taken(new[total], each) for each in (log_sum.args[0], powers))
            return fn.DIVIDE(fn.EXP(fn.SUBTRACT(new[value], shift)), powers)
    if node.op is fn.DIVIDE and node.args[0].op is fn.EXP:
        power, total = node.args
        if total.op is SUM and total.args[0] is power:
            exponent = new[power.args[0]]
            if exponent.op is fn.SUBTRACT and exponent.args[1].axes.isdisjoint(total.over):
                value, shift = exponent.args
                if shift is AMAX(value, over=total.over):
                    shift = PEAK(value, over=total.over)  # the sum meets any NaN
                exponent = fn.SUBTRACT(value, fn.DETACH(shift))
            return SOFTMAX(exponent, over=total.over)
    return None


def stable_forms(outputs: Sequence[Expr]) -> dict[Expr, Expr]:
    """Return each node in a form that keeps its digits for values far from zero."""
    nodes, new = postorder(outputs), dict[Expr, Expr]()
    centres = {arg for node in nodes if node.op is fn.SUBTRACT for arg in node.args}
    terms: dict[Expr, tuple[Expr, Expr]] = {}
    for node in nodes:
        args = [new[arg] for arg in node.args]
        if softmax := _softmax(node, new):
            new[node] = softmax
        elif node.op is LOGSUMEXP:
            terms[node] = _log_sum(args[0], node.over)
            new[node] = fn.ADD(*terms[node])
        elif node.op is TAKE and total_in_log_sum(args[0]):
            new[node] = node.with_args(args)
            shift, rest = (_taken(new[node], each) for each in args[0].args)
            terms[node] = shift, rest
        elif node.op is fn.SUBTRACT and node.args[1] in terms:
            shift, rest = terms[node.args[1]]
            new[node] = fn.SUBTRACT(fn.SUBTRACT(args[0], shift), rest)
        elif node.op is fn.SUBTRACT and node.args[0] in terms:
            shift, rest = terms[node.args[0]]
            new[node] = fn.ADD(fn.SUBTRACT(shift, args[1]), rest)
        elif node.op is MEAN and node in centres:
            new[node] = CENTRE(*args, over=node.over)
        else:
            new[node] = node.with_args(args)
    return new
