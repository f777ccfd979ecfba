"""Expression graphs. Equal expressions are one object, so shared work is found for free."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from weakref import WeakValueDictionary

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
    """A call of the function `op`, or a leaf: "constant", "tensor", "attribute" or "present"."""

    op: str
    args: tuple["Expr", ...]
    name: str
    value: Number
    #: Whether it has the same value for every element.
    uniform: bool


_interned: WeakValueDictionary[object, Expr] = WeakValueDictionary()


def _intern(op: str, args: tuple[Expr, ...] = (), name: str = "", value: Number = 0) -> Expr:
    uniform = op != "tensor" and all(arg.uniform for arg in args)
    key = (op, args, name, repr(value))  # repr tells 1 from 1.0, and 0.0 from -0.0
    return _interned.setdefault(key, Expr(op, args, name, value, uniform))


def call(op: str, *args: Expr) -> Expr:
    return _intern(op, args)


def constant(value: Number) -> Expr:
    return _intern("constant", value=value)


def tensor(name: str) -> Expr:
    return _intern("tensor", name=name)


def attribute(name: str) -> Expr:
    return _intern("attribute", name=name)


def present(name: str) -> Expr:
    """Whether an optional tensor was given."""
    return _intern("present", name=name)


TRUE = constant(True)
FALSE = constant(False)


def postorder(roots: Iterable[Expr], known: Mapping[Expr, object] | None = None) -> list[Expr]:
    """Each node once, after its arguments. It does not enter nodes that are `known`."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen and not (known and node in known):
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return order


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    new = dict(replacements)
    for node in postorder([root], replacements):
        new[node] = call(node.op, *(new[arg] for arg in node.args)) if node.args else node
    return new[root]
