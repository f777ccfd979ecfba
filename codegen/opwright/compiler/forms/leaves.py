"""The nodes that have no arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from opwright.compiler.ir.expr import Expr, Kind, Number, interned
from opwright.compiler.ir.primitive import Elementwise, Groups, Role, traced

if TYPE_CHECKING:
    from opwright.compiler.loops.elements import Elements
    from opwright.compiler.passes.derive import Adjoints
    from opwright.compiler.passes.shards import Shards
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall


_CONSTANT_KINDS = dict(zip((bool, int, float, complex), Kind, strict=True))


class Leaf(Elementwise):
    """`kind_of` gives its dtype class. A leaf that `varies` is computed in the loops."""

    def __init__(
        self, name: str, kind_of: Callable[[Expr, Typer], Kind], *, varies: bool = False
    ) -> None:
        self.name, self._kind_of, self._varies = name, kind_of, varies

    def is_uniform(self, args: Sequence[Expr]) -> bool:
        return not self._varies

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        return typer.record(node, self._kind_of(node, typer))

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        adjoints.reach(node, condition, gradient)

    def linear_in(self, node: Expr) -> Groups:
        return ()

    def parse(self, call: FormCall) -> Expr:
        return self.never()

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return self.never()  # the function that is printed has a name for it


class _Tensor(Leaf):
    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        return loops.load(node)


class _Size(Leaf):
    usage = "size({n})"

    def parse(self, call: FormCall) -> Expr:
        return size(call.only_axis())

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return traced("size", (node.name,))


class _Index(Leaf):
    usage = "index({n})"

    def parse(self, call: FormCall) -> Expr:
        return index(call.only_axis())

    def axis_role(self, node: Expr, axis: str) -> Role:
        return Role.INDEXED if axis in node.over else Role.CARRIED

    def on_shards(self, node: Expr, args: list[Expr], rank: Shards) -> Expr:
        return rank.whole_position(node, *node.over)

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return traced("index", node.over)


CONSTANT = Leaf("constant", lambda node, _: _CONSTANT_KINDS[type(node.value)])
ATTRIBUTE = Leaf("attribute", lambda node, typer: typer.attribute_kind(node.name))
PRESENT = Leaf("present", lambda *_: Kind.BOOL)
MATCHES = Leaf("matches", lambda *_: Kind.BOOL)
SIZE = _Size("size", lambda *_: Kind.INTEGER)
INDEX = _Index("index", lambda *_: Kind.INTEGER, varies=True)
INPUT = _Tensor("tensor", lambda node, typer: typer.tensor_kind(node.name), varies=True)


def constant(value: Number) -> Expr:
    return interned(CONSTANT, value=value)


def attribute(name: str) -> Expr:
    return interned(ATTRIBUTE, name=name)


def present(name: str) -> Expr:
    """Whether an optional argument was given."""
    return interned(PRESENT, name=name)


def matches(name: str, text: str) -> Expr:
    """Whether a `str` attribute is `text`."""
    return interned(MATCHES, name=name, text=text)


def size(axis: str) -> Expr:
    return interned(SIZE, name=axis)


def index(axis: str) -> Expr:
    return interned(INDEX, over=(axis,))


def tensor(name: str, axes: tuple[str, ...] = ()) -> Expr:
    return interned(INPUT, name=name, over=axes)


TRUE, FALSE, ZERO = constant(True), constant(False), constant(0.0)
#: Adding minus zero changes nothing, so such a term folds away.
NOTHING = constant(-0.0)
