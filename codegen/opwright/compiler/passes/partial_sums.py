"""Finds the sums along sharded axes that no rank needs whole, so that they can stay Partial."""

from collections.abc import Mapping, Sequence, Set

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.linearity import linear_group
from opwright.compiler.forms.stack import STACK
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.ir.primitive import Role, axes_with
from opwright.compiler.passes.types import Typer

Pending = dict[Expr, frozenset[str]]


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
        grown = set(node.over) if node.op is STACK else set()
        if not all(node.axes <= each.axes | grown for each in parts):
            return False
        if any(self.pending[each] & axes_with(Role.REDUCED, node) for each in parts):
            return False  # each rank would weigh its own term by the size of its shard
        if not (group := linear_group(node, parts)) or node.op in fn.PROMOTIONS:
            return False
        # Beside a merged term, as in a cross entropy, a sum can share that term's all-reduce.
        return self._follows_merge.isdisjoint({node.args[at] for at in group}.difference(parts))

    def _visit(self, node: Expr) -> None:
        parts = [arg for arg in node.args if arg in self.pending]
        if parts and not self._is_linear(node, parts):
            self.merged.update(*(self.sums[each] for each in parts))
            self._follows_merge.update(parts)
            parts = []
        own = axes_with(Role.REDUCED, node) & self._sharded
        adds = bool(node.op.linear_in(node)) and self._typer.kind_of(node) != Kind.BOOL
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
