"""Finds the sums along sharded axes that no rank needs whole, so that they can stay Partial."""

from collections.abc import Mapping, Sequence, Set

from opwright.formula.expr import REDUCTIONS, Expr, Kind, postorder
from opwright.formula.typer import Typer

_ADDS_TERMS = frozenset({"add", "subtract", "stack", "where"})
_LINEAR_IN_FIRST = frozenset({"negative", "detach", "divide", "unstack", "take", "sum", "mean"})

Pending = dict[Expr, frozenset[str]]


def reduced_axes(node: Expr) -> frozenset[str]:
    """Return the axes along which one element of `node` reads many of its argument."""
    if node.op == "put":
        return frozenset(node.over[1:])
    return frozenset(node.over if node.op in REDUCTIONS or node.op in ("take", "share") else ())


def terms_of(node: Expr) -> tuple[Expr, ...]:
    """Return the arguments that `node` adds, or chooses among."""
    return node.args[node.op == "where" :] if node.op in _ADDS_TERMS else ()


class _Analysis:
    def __init__(self, nodes: Sequence[Expr], typer: Typer, sharded: Set[str]) -> None:
        self._nodes, self._typer, self._sharded = nodes, typer, sharded
        #: The sums that the ranks merge, because something needs them whole.
        self.merged: set[Expr] = set()
        self.pending: Pending = {}
        #: The sums that each pending node is linear in.
        self.sums: dict[Expr, set[Expr]] = {}
        self._follows_merge: set[Expr] = set()

    def _is_linear(self, node: Expr, parts: Sequence[Expr]) -> bool:
        """A value that has more axes than its parts would cost more to merge than they do."""
        if any(
            not node.axes <= each.axes | set(node.over * (node.op == "stack")) for each in parts
        ):
            return False
        if terms := terms_of(node):
            # Beside a merged term, as in a cross entropy, a sum can share that term's all-reduce.
            others = set(terms).difference(parts)
            return self._follows_merge.isdisjoint(others)
        is_scaled = node.op == "multiply" or (
            node.op in _LINEAR_IN_FIRST and parts[0] is node.args[0]
        )
        return is_scaled and len(parts) == 1

    def _visit(self, node: Expr) -> None:
        parts = [arg for arg in node.args if arg in self.pending]
        if parts and not self._is_linear(node, parts):
            self.merged.update(*(self.sums[each] for each in parts))
            self._follows_merge.update(parts)
            parts = []
        own = reduced_axes(node) & self._sharded
        adds = node.op in ("sum", "mean", "take", "put") and self._typer.kind_of(node) != Kind.BOOL
        if (own and not adds) or node in self.merged or self._follows_merge & set(node.args):
            self._follows_merge.add(node)
        if parts or (own and adds):
            self.pending[node] = frozenset(own).union(*(self.pending[each] for each in parts))
            self.sums[node] = {node} if own else set().union(*(self.sums[p] for p in parts))

    def run(self) -> dict[Expr, frozenset[str]]:
        """Return the axes of each node that starts as a term, whether or not it is merged."""
        self.pending, found = {}, {}
        for node in self._nodes:
            self._visit(node)
            if node in self.pending:
                found[node] = self.pending.pop(node) if node in self.merged else self.pending[node]
        return found


def partial_sums(
    roots: Mapping[Expr, Set[str] | None], typer: Typer, sharded: Set[str]
) -> tuple[Pending, set[Expr]]:
    """Return the nodes that a rank computes a term of, by their axes, and which of them to merge.

    `roots` has the axes that each output is stored along, or None if it cannot be Partial.
    """
    analysis, count = _Analysis(postorder(roots), typer, sharded), -1
    while count != len(analysis.merged):
        count, found = len(analysis.merged), analysis.run()
        for root, axes in roots.items():
            if root in analysis.pending and (axes is None or analysis.pending[root] & axes):
                analysis.merged |= analysis.sums[root]
    return found, analysis.merged
