"""Rewrites a tensor formula as what one rank computes from its shards.

Where a sharded axis is reduced, the rank computes its part, and the rest of the formula reads the
merged parts as if they were one more input.
"""

from collections.abc import Container, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial, reduce

from opwright.axes.shards import Fact, Merge
from opwright.base.names import unused_name
from opwright.formula.expr import (
    FALSE,
    Expr,
    Kind,
    along,
    attribute,
    call,
    constant,
    index,
    postorder,
    size,
    tensor,
)
from opwright.formula.lower import Program
from opwright.formula.sharding.partial_sums import partial_sums, reduced_axes, terms_of

_ZEROS = {Kind.BOOL: FALSE, Kind.INTEGER: constant(0), Kind.FLOATING: constant(0.0)}
_MERGES: dict[str, Merge] = {
    "centre": "mean",
    **dict.fromkeys(("amax", "peak", "any", "argmax"), "max"),
    **dict.fromkeys(("amin", "all", "argmin"), "min"),
}


@dataclass(frozen=True, slots=True)
class Part:
    """A rank's part of a value. The ranks along the axes `over` merge theirs."""

    local: Expr
    kind: Kind
    merge: Merge
    over: frozenset[str]


class Leaves:
    """Names what a rewritten formula reads. A derived backward shares its forward's names."""

    def __init__(self, taken: Container[str]) -> None:
        self._taken = taken
        self.parts: dict[str, Part] = {}
        #: For each attribute, what it tells of which axis.
        self.facts: dict[str, tuple[Fact, str]] = {}

    def _fresh(self, wanted: str, own: Container[str]) -> str:
        while (name := unused_name(wanted, own)) in self._taken:
            wanted = f"{name}_"
        return name

    def name_of(self, part: Part) -> str:
        known = (name for name, each in self.parts.items() if each == part)
        self.parts[name := next(known, "") or self._fresh(part.merge, self.parts)] = part
        return name

    def fact(self, fact: Fact, axis: str) -> Expr:
        known = (name for name, each in self.facts.items() if each == (fact, axis))
        wanted = f"{axis if axis.isidentifier() else 'rest'}_{fact}"
        self.facts[name := next(known, "") or self._fresh(wanted, self.facts)] = fact, axis
        return attribute(name)


def unsplittable_axes(roots: Sequence[Expr]) -> set[str]:
    """Return the axes along which one position reads another, which any rank may hold."""
    indexed = (node for node in postorder(roots) if node.op in ("take", "put"))
    return {node.over[0] for node in indexed if node.over[0] in node.args[1].axes}


class Shards:
    """The rewritten formula is right if any of the axes `sharded` are sharded, and no others.

    `roots` is as `partial_sums` takes it.
    """

    def __init__(
        self,
        program: Program,
        roots: Mapping[Expr, Set[str] | None],
        sharded: Set[str],
        leaves: Leaves,
    ) -> None:
        assert program.typer.frame
        self._frame, self._kind_of = program.typer.frame, program.typer.kind_of
        self._sharded, self._leaves = sharded, leaves
        self._terms, self._merged = partial_sums(roots, program.typer, sharded)
        self.local: dict[Expr, Expr] = {}
        for node in postorder(roots):
            new = self._node(node, [self.local[arg] for arg in node.args])
            self.local[node] = self._merge_sum(node, new) if node in self._merged else new

    def partial(self, node: Expr) -> frozenset[str]:
        """Return the axes whose shards each hold a term of `node`."""
        return frozenset() if node in self._merged else self._terms.get(node, frozenset())

    def _merge(self, local: Expr, kind: Kind, merge: Merge, over: Set[str]) -> Expr:
        name = self._leaves.name_of(Part(local, kind, merge, frozenset(over)))
        return tensor(name, self._frame.ordered(local.axes))

    def _merge_sum(self, node: Expr, local: Expr) -> Expr:
        kind = self._kind_of(node)
        return self._merge(
            local, kind, "sum" if kind > Kind.INTEGER else "count", self._terms[node]
        )

    def _size(self, axis: str) -> Expr:
        return self._leaves.fact("size", axis) if axis in self._sharded else size(axis)

    def _term(self, node: Expr, arg: Expr) -> Expr:
        """Each rank along an axis that `arg` is no sum over has all of it, so only one adds it."""
        lacking = sorted(self._terms[node] - self.partial(arg))
        if not lacking or (arg.op == "constant" and arg.value == 0):
            return self.local[arg]
        is_first = (self._leaves.fact("is_first", axis) for axis in lacking)
        zero = _ZEROS[self._kind_of(arg)]
        return call("where", reduce(partial(call, "bitwise_and"), is_first), self.local[arg], zero)

    def _indexed(self, node: Expr, value: Expr, position: Expr) -> Expr:
        axis, zero = node.over[0], _ZEROS[self._kind_of(node)]
        here = call("subtract", position, self._leaves.fact("start", axis))
        is_here = call(
            "bitwise_and", call("greater_equal", here, constant(0)), call("less", here, size(axis))
        )
        if node.op == "put":
            return node.with_args([call("where", is_here, value, zero), here])
        taken = call("where", is_here, node.with_args([value, here]), zero)
        return self._merge(taken, Kind.BOOL, "max", {axis}) if zero is FALSE else taken

    def _position_of_best(self, node: Expr, value: Expr) -> Expr:
        """A later stage might round `value` otherwise, so it compares only what this one stored."""
        (axis,), kind, merge = node.over, self._kind_of(node.args[0]), _MERGES[node.op]
        best = along(f"a{merge}", value, over=node.over)
        own, overall = (self._merge(best, kind, merge, over) for over in (set(), {axis}))
        position = self._merge(node.with_args([value]), Kind.INTEGER, merge, set())
        wins = call("bitwise_or", call("equal", own, overall), call("isnan", own))
        offer = call(
            "where",
            call("bitwise_and", wins, call("bool", size(axis))),
            call("add", position, self._leaves.fact("start", axis)),
            self._size(axis),
        )
        return self._merge(offer, Kind.INTEGER, "min", {axis})

    def _reduction(self, node: Expr, args: list[Expr], over: Set[str]) -> Expr:
        if node.op in ("sum", "put"):
            return node.with_args(args)
        if node.op == "mean":
            count = reduce(partial(call, "multiply"), map(self._size, node.over))
            return call("divide", along("sum", *args, over=node.over), count)
        if node.op == "share":
            power = call("exp", *args)
            total = self._merge(along("sum", power, over=node.over), Kind.FLOATING, "sum", over)
            return call("multiply", power, call("reciprocal", total))
        if node.op in ("argmax", "argmin"):
            return self._position_of_best(node, *args)
        return self._merge(node.with_args(args), self._kind_of(node), _MERGES[node.op], over)

    def _node(self, node: Expr, args: list[Expr]) -> Expr:
        # An integer attribute that has the name of an axis is its size.
        if node.op in ("size", "attribute") and node.name in self._sharded:
            return self._size(node.name) if self._kind_of(node) == Kind.INTEGER else node
        if node.op == "index" and node.over[0] in self._sharded:
            return call("add", index(node.over[0]), self._leaves.fact("start", node.over[0]))
        if node.op in ("take", "put") and node.over[0] in self._sharded:
            return self._indexed(node, *args)
        if over := reduced_axes(node) & self._sharded:
            return self._reduction(node, args, over)
        if node in self._terms and (terms := terms_of(node)):
            args[-len(terms) :] = (self._term(node, each) for each in terms)
        return node.with_args(args)
