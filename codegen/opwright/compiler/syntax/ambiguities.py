"""Refuses the spellings from which a reader who knows torch would expect another meaning."""

import re
from collections.abc import Sequence

from opwright.axes.model import ELLIPSIS
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.leaves import ATTRIBUTE, CONSTANT, INPUT
from opwright.compiler.ir.expr import Expr, Kind, postorder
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
        return is_last or second.name in scope.axes or bool(_DIM_NAME.fullmatch(second.name))
    if (dim := _integer(second)) is None:
        return False
    rank = max(len(value.axes), _USUAL_RANK)
    return -rank <= dim < (rank if value.axes - {ELLIPSIS} else 0)


def reader_of_optional(roots: Sequence[Expr], name: str) -> Expr | None:
    """Return a node that reads the argument `name` as anything but a term of `+` or `-`.

    An absent value reads as zero, which one expects only of such a term.
    """
    zeros: set[Expr] = set()
    for node in postorder(roots):
        is_leaf = node.op in (INPUT, ATTRIBUTE) and node.name == name
        if is_leaf or (node.op in _KEEP_ZERO and node.args[0] in zeros):
            zeros.add(node)
        elif node.op not in (fn.ADD, fn.SUBTRACT) and not zeros.isdisjoint(node.args):
            return node
    return next(filter(zeros.__contains__, roots), None)
