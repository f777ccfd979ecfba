"""Refuses the spellings from which a reader who knows torch would expect another meaning."""

import re
from collections.abc import Sequence

from opwright.axes.model import ELLIPSIS
from opwright.compiler.checks.choices import truths
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.leaves import ATTRIBUTE, CONSTANT, INPUT
from opwright.compiler.ir.expr import Expr, Kind, leaf_names, postorder
from opwright.compiler.passes.usage import reached
from opwright.compiler.syntax.scope import Scope

_DIM_NAME = re.compile(r"(\w+_)?(dim|axis)|dims|axes")
# A tensor with `...` may have any rank, but nobody counts dims further than this.
_USUAL_RANK = 4
_KEEP_ZERO = frozenset({fn.NEGATIVE, CAST, fn.DETACH, fn.FLOAT})


def _integer(node: Expr) -> int | None:
    is_negated = node.op is fn.NEGATIVE
    number = node.args[0] if is_negated else node
    if number.op is not CONSTANT or type(number.value) is not int:
        return None
    return -number.value if is_negated else number.value


def looks_like_dim(value: Expr, second: Expr, scope: Scope) -> bool:
    """Whether torch would take `max(value, second)` for a reduction along the dim `second`."""
    if not any(node.op is INPUT for node in postorder([value])):
        return False
    if second.op is ATTRIBUTE and scope.attributes[second.name] in (Kind.INTEGER, None):
        default = scope.defaults.get(second.name)
        is_last = type(default) is int and default == -1
        is_axis = second.name in {*scope.axes}.difference(scope.frame.unplaced).union(value.axes)
        return is_last or is_axis or bool(_DIM_NAME.fullmatch(second.name))
    if (dim := _integer(second)) is None:
        return second.uniform and any(map(_DIM_NAME.fullmatch, leaf_names([second], ATTRIBUTE)))
    rank = max(len(value.axes), _USUAL_RANK)
    return -rank <= dim < (rank if value.axes - {ELLIPSIS} else 0)


def reader_of_optional(roots: Sequence[Expr], name: str) -> Expr | None:
    """Return a node that reads the absent argument `name` as anything but a term of `+` or `-`.

    An absent value reads as zero, which one expects only of such a term. A formula that computes
    with the result of `is None`, and does not only branch on it, is trusted.
    """
    truth, zeros, readers = truths(roots, name, None), set[Expr](), list[Expr]()
    decided = {node for node in truth if truth[node] is not None and node.op is not CONSTANT}
    for node in filter((reached(roots, truth.get, decided) - decided).__contains__, truth):
        args = node.args
        if node.op is fn.WHERE and (known := truth[args[0]]) is not None:
            args = (args[1 if known else 2],)
        if not decided.isdisjoint(args):
            return None
        is_leaf = node.op in (INPUT, ATTRIBUTE) and node.name == name
        passes_on = node.op in _KEEP_ZERO or len(args) < len(node.args)
        if is_leaf or (passes_on and args[0] in zeros):
            zeros.add(node)
        elif node.op not in (fn.ADD, fn.SUBTRACT) and not zeros.isdisjoint(args):
            readers.append(node)
    return next(iter([*readers, *filter(zeros.__contains__, roots)]), None)
