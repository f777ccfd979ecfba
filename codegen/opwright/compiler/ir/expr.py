"""Expression graphs. Equal expressions are one object, so shared work is found for free."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from opwright.compiler.ir.primitive import Primitive

Number = bool | int | float | complex


class Kind(IntEnum):
    """A dtype class. They are in promotion order."""

    BOOL = 0
    INTEGER = 1
    FLOATING = 2
    COMPLEX = 3

    @property
    def label(self) -> str:
        return self.name.lower()


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """A use of the primitive `op`, whose file in forms/ says what the other fields hold."""

    op: "Primitive"
    args: tuple["Expr", ...]
    name: str
    value: Number
    text: str
    over: tuple[str, ...]
    #: Whether attributes and sizes alone decide it.
    uniform: bool
    #: The axes that it varies along.
    axes: frozenset[str]

    def with_args(self, args: Iterable["Expr"]) -> "Expr":
        return interned(self.op, tuple(args), self.name, self.value, self.text, self.over)


_known: WeakValueDictionary[object, Expr] = WeakValueDictionary()


def interned(
    op: "Primitive",
    args: tuple[Expr, ...] = (),
    name: str = "",
    value: Number = 0,
    text: str = "",
    over: tuple[str, ...] = (),
) -> Expr:
    key = (op, args, name, repr(value), text, over)  # repr tells 1 from 1.0, and 0.0 from -0.0
    if (known := _known.get(key)) is not None:
        return known
    node = Expr(op, args, name, value, text, over, op.is_uniform(args), op.axes(args, over))
    return _known.setdefault(key, node)


def postorder(roots: Iterable[Expr], skips: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Return each node once, after its arguments. A node that it `skips` is not entered."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    entered: list[tuple[Expr, Iterator[Expr]]] = []
    waiting = iter(roots)
    while True:
        for node in waiting:
            if node not in seen:
                seen.add(node)
                if not (skips and skips(node)):
                    entered.append((node, waiting))
                    waiting = iter(node.args)
                    break
        else:
            if not entered:
                return order
            node, waiting = entered.pop()
            order.append(node)


def dependents(nodes: Iterable[Expr], is_source: Callable[[Expr], bool]) -> set[Expr]:
    """Return the sources among `nodes`, which are in postorder, and all that reads them."""
    found: set[Expr] = set()
    for node in nodes:
        if is_source(node) or not found.isdisjoint(node.args):
            found.add(node)
    return found


def leaf_names(roots: Iterable[Expr], *ops: "Primitive") -> set[str]:
    return {node.name for node in postorder(roots) if node.op in ops}


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    new = dict(replacements)
    for node in postorder([root], replacements.__contains__):
        new[node] = node.with_args(new[arg] for arg in node.args)
    return new[root]
