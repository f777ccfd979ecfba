"""What a call must satisfy before a formula runs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from opwright.axes.model import ELLIPSIS
from opwright.diagnostics import Span
from opwright.formula.expr import Expr, postorder


@dataclass(frozen=True, slots=True)
class Requirement:
    """A line `require(condition, message)`. Attributes and sizes alone decide the condition."""

    condition: Expr
    message: str
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class Covering:
    """The tensors `others` may not enlarge the dims that `tensors` broadcast to.

    In a tensor formula, those are the dims of `...`.
    """

    tensors: tuple[str, ...]
    others: tuple[str, ...]
    message: str


def broadcast_leaves(root: Expr, *, has_axes: bool) -> list[Expr]:
    """Return the leaves that give `root` its broadcast dims."""
    nodes = postorder([root], lambda node: has_axes and ELLIPSIS not in node.axes)
    return [node for node in nodes if node.op in ("tensor", "index")]


def _names(leaves: Iterable[Expr]) -> tuple[str, ...]:
    return tuple(sorted(leaf.name for leaf in leaves if leaf.op == "tensor"))


def index_coverings(outputs: Sequence[Expr]) -> Iterator[Covering]:
    """As in `torch.gather`, an index may not add rows to the value that it indexes."""
    for node in postorder(outputs):
        if node.op != "take" or ELLIPSIS in node.over:
            continue
        value, position = (broadcast_leaves(arg, has_axes=True) for arg in node.args)
        others = _names(set(position) - set(value))
        if value and others and all(leaf.op == "tensor" for leaf in value):
            message = "an index would add rows to the value that it indexes"
            yield Covering(_names(value), others, message)
