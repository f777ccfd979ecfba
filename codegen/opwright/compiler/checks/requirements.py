"""What a call must satisfy before a formula runs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from opwright.axes.model import ELLIPSIS
from opwright.compiler.forms.gather import TAKE
from opwright.compiler.forms.leaves import INDEX, INPUT
from opwright.compiler.ir.expr import Expr, postorder
from opwright.diagnostics import Span


@dataclass(frozen=True, slots=True)
class Requirement:
    """A line `require(condition, message)`. Attributes and sizes alone decide the condition."""

    condition: Expr
    message: str
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class Covering:
    """The tensors `others` may not enlarge the dims that `tensors` broadcast to.

    Those are the dims of `...`.
    """

    tensors: tuple[str, ...]
    others: tuple[str, ...]
    message: str


def broadcast_leaves(root: Expr) -> list[Expr]:
    """Return the leaves that give `root` its broadcast dims."""
    nodes = postorder([root], lambda node: ELLIPSIS not in node.axes)
    return [node for node in nodes if node.op in (INPUT, INDEX)]


def _names(leaves: Iterable[Expr]) -> tuple[str, ...]:
    return tuple(sorted(leaf.name for leaf in leaves if leaf.op is INPUT))


def index_coverings(outputs: Sequence[Expr]) -> Iterator[Covering]:
    """As in `torch.gather`, an index may not add rows to the value that it indexes."""
    for node in postorder(outputs):
        if node.op is not TAKE or ELLIPSIS in node.over:
            continue
        value, position = (broadcast_leaves(arg) for arg in node.args)
        others = _names(set(position) - set(value))
        if value and others and all(leaf.op is INPUT for leaf in value):
            message = "an index would add rows to the value that it indexes"
            yield Covering(_names(value), others, message)
