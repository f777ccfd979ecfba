"""Lays out a lowered formula as statements. A subclass spells them in its own language."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from opwright.compiler.forms import functions as fn
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.ir.primitive import Primitive
from opwright.compiler.passes.types import Typer

#: C++ and Python write these alike.
INFIX: dict[Primitive, str] = {
    fn.ADD: "+",
    fn.SUBTRACT: "-",
    fn.MULTIPLY: "*",
    fn.DIVIDE: "/",
    fn.AND: "&",
    fn.OR: "|",
    fn.XOR: "^",
    fn.EQUAL: "==",
    fn.NOT_EQUAL: "!=",
    fn.LESS: "<",
    fn.LESS_EQUAL: "<=",
    fn.GREATER: ">",
    fn.GREATER_EQUAL: ">=",
}
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2}
_LONGEST_INLINE = 56


@dataclass(frozen=True, slots=True)
class Layout:
    """What decides whether a node gets a variable, and its name."""

    roots: Sequence[Expr]
    names: Mapping[Expr, str]
    uses: Counter[Expr]


class Statements(ABC):
    """`given` spells the nodes that need no computing, and `fresh` names a temporary."""

    def __init__(
        self, typer: Typer, given: Callable[[Expr], str | None], fresh: Callable[[str], str]
    ) -> None:
        self._typer = typer
        self._given = given
        self._fresh = fresh
        self._text: dict[Expr, str] = {}
        self._outer_symbol: dict[Expr, str] = {}
        self.lines: list[str] = []

    @abstractmethod
    def _spell(self, node: Expr) -> str: ...

    @abstractmethod
    def _declare(self, node: Expr, name: str, text: str) -> str: ...

    def _is_known(self, node: Expr) -> bool:
        if node not in self._text and (text := self._given(node)):
            self._text[node] = text
        return node in self._text

    def compute(self, roots: Sequence[Expr], names: Mapping[Expr, str]) -> list[str]:
        """Return an expression for each root, which may need `lines` to come first."""
        nodes = postorder(roots, self._is_known)
        uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        self._write(nodes, Layout(roots, names, uses))
        return [self._text[root] for root in roots]

    def _write(self, nodes: Sequence[Expr], layout: Layout) -> None:
        for node in nodes:
            self._write_node(node, layout, self._declare)

    def _write_node(
        self, node: Expr, layout: Layout, declare: Callable[[Expr, str, str], str]
    ) -> None:
        text = self._text[node] = self._spell(node)
        stands_alone = node in layout.names or len(text) > _LONGEST_INLINE
        if layout.uses[node] > 1 or (stands_alone and node not in layout.roots):
            self.lines.append(declare(node, self._name(node, layout), text))

    def _name(self, node: Expr, layout: Layout) -> str:
        """Give `node` a variable, which stands for it from now on."""
        self._text[node] = self._fresh(layout.names.get(node, "t"))
        self._outer_symbol.pop(node, None)
        return self._text[node]

    def _bracketed(self, node: Expr, text: str, above: int = 2) -> str:
        """Return `text`, in brackets unless its operator binds more tightly than `above`."""
        symbol = self._outer_symbol.get(node)
        return f"({text})" if symbol and _PRECEDENCE.get(symbol, -1) <= above else text

    def _infix(self, symbol: str, nodes: Sequence[Expr], texts: Sequence[str]) -> str:
        # Floating-point arithmetic is not associative, so the right side keeps its brackets.
        own = _PRECEDENCE.get(symbol, 0)
        left = self._bracketed(nodes[0], texts[0], own - 1)
        return f"{left} {symbol} {self._bracketed(nodes[1], texts[1], own)}"
