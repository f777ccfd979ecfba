"""Rewrites a tensor formula as what one rank computes from its shards.

Where a sharded axis is reduced, the rank computes its part, and the rest of the formula reads the
merged parts as if they were one more input.
"""

from collections.abc import Container, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import reduce

from opwright.axes.model import ELLIPSIS
from opwright.axes.shards import RUNS, Fact, Merge, Side
from opwright.base.names import unused_name
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import (
    ATTRIBUTE,
    CONSTANT,
    FALSE,
    SIZE,
    ZERO,
    attribute,
    constant,
    size,
    tensor,
)
from opwright.compiler.forms.linearity import linear_group
from opwright.compiler.forms.random import SKIPPED
from opwright.compiler.forms.reductions import Reduction
from opwright.compiler.forms.scan import Running
from opwright.compiler.ir.expr import Expr, Kind, dependents, postorder
from opwright.compiler.ir.primitive import Role, axes_with
from opwright.compiler.passes.lower import Program
from opwright.compiler.passes.partial_sums import Pending, partial_sums
from opwright.compiler.passes.ties import EXTREMES, tied_values
from opwright.compiler.passes.types import Typer

_ZEROS = {Kind.BOOL: FALSE, Kind.INTEGER: constant(0), Kind.FLOATING: ZERO}


@dataclass(frozen=True, slots=True)
class Part:
    """A rank's part of a value. The ranks along the axes `over` merge theirs."""

    local: Expr
    kind: Kind
    merge: Merge
    over: frozenset[str]
    side: Side = ""
    #: For the factor of a scan, the state that it is computed and sent with.
    partner: Expr | None = None
    #: For the merge "best": the part that ranks the elements, and the axis along which it does.
    ranked: tuple[str, ...] = ()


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

    def name_of(self, part: Part, wanted: str) -> str:
        known = (name for name, each in self.parts.items() if each == part)
        self.parts[name := next(known, "") or self._fresh(wanted, self.parts)] = part
        return name

    def fact(self, fact: Fact, axis: str) -> Expr:
        known = (name for name, each in self.facts.items() if each == (fact, axis))
        wanted = f"{axis if axis.isidentifier() else 'rest'}_{fact}"
        self.facts[name := next(known, "") or self._fresh(wanted, self.facts)] = fact, axis
        return attribute(name)


def axes_in_role(role: Role, roots: Iterable[Expr]) -> set[str]:
    return {axis for node in postorder(roots) for axis in axes_with(role, node)}


class Shards:
    """The rewritten formula is right if any of the axes `sharded` are sharded, and no others.

    `roots` is as `partial_sums` takes it. If it `has_gaps`, any dim of `...` may be sharded.
    """

    def __init__(
        self,
        program: Program,
        roots: Mapping[Expr, Set[str] | None],
        sharded: Set[str],
        leaves: Leaves,
        *,
        has_gaps: bool = False,
    ) -> None:
        self._has_gaps = has_gaps
        self._frame, self.kind_of = program.typer.frame, program.typer.kind_of
        self.sharded, self._leaves = sharded, leaves
        self._terms, self._merged = self._sums(roots, program.typer)
        self.local: dict[Expr, Expr] = {}
        compared = self._compared([*roots])
        for node in postorder(roots):
            new = self._node(node, [self.local[arg] for arg in node.args])
            if node in self._merged:
                new = self.merged(new, self.kind_of(node), "sum", self._terms[node])
            if node in compared and new.args:
                new = self._stored(new, self.kind_of(node))
            self.local[node] = new

    def _tied(self, roots: Sequence[Expr]) -> set[Expr]:
        """Return the values that one kernel finds the extreme of, and another tests against it."""
        extremes = (node for node in postorder(roots) if node.op in EXTREMES)
        return tied_values(roots, [n for n in extremes if not self.sharded.isdisjoint(n.over)])

    def _compared(self, roots: Sequence[Expr]) -> set[Expr]:
        """Return those of them that both must read, since each might add up in its own order."""
        sums = dependents(postorder(roots), lambda node: isinstance(node.op, Reduction | Running))
        return self._tied(roots) & sums

    def _stored(self, local: Expr, kind: Kind) -> Expr:
        return self.merged(local, kind, "max", ())

    def _sums(
        self, roots: Mapping[Expr, Set[str] | None], typer: Typer
    ) -> tuple[Pending, set[Expr]]:
        return partial_sums(roots, typer, self.sharded)

    def partial(self, node: Expr) -> frozenset[str]:
        """Return the axes whose shards each hold a term of `node`."""
        return frozenset() if node in self._merged else self._terms.get(node, frozenset())

    def merged(self, local: Expr, kind: Kind, merge: Merge, over: Iterable[str]) -> Expr:
        """Return a leaf for `local` as the ranks along the sharded axes of `over` merge it."""
        name = self._leaves.name_of(Part(local, kind, merge, frozenset(over) & self.sharded), merge)
        return tensor(name, self._frame.ordered(local.axes))

    def carried(self, node: Expr, total: Expr, merge: Merge, factor: Expr | None) -> Expr:
        """Return the state with which the scan `node` enters this rank's shard."""
        assert isinstance(node.op, Running)
        side: Side = "higher" if node.value else "lower"
        part = Part(total, self.kind_of(node), merge, frozenset(node.over), side)
        if factor:
            self._leaves.name_of(
                replace(part, local=factor, merge="factor", partner=total), "factor"
            )
        carry = tensor(self._leaves.name_of(part, "carry"), self._frame.ordered(total.axes))
        # If a call leaves the axis whole, nothing is exchanged, and the leaf is the rank's total.
        is_whole = fn.EQUAL(size(*node.over), self.size(*node.over))
        return fn.WHERE(is_whole, constant(node.op.start(part.kind)), carry)

    def best_of(self, offer: Expr, score: Expr, kind: Kind, along: str, axis: str) -> Expr:
        """Return a leaf for the offers with the highest scores, of all the ranks along `axis`."""
        ranked = self._stored(score, kind).name, along
        part = Part(offer, Kind.INTEGER, "best", frozenset([axis]), ranked=ranked)
        return tensor(self._leaves.name_of(part, "best"), self._frame.ordered(offer.axes))

    def size(self, axis: str) -> Expr:
        """Return that of the whole axis. `size` itself gives that of this rank's shard."""
        return self._leaves.fact("size", axis) if axis in self.sharded else size(axis)

    def whole_position(self, own: Expr, axis: str) -> Expr:
        whole = fn.ADD(own, self._leaves.fact("start", axis))
        for facts in RUNS if self._has_gaps and axis == ELLIPSIS else ():
            whole = fn.ADD(whole, SKIPPED(own, *(self._leaves.fact(each, axis) for each in facts)))
        return whole

    def own_position(self, whole: Expr, axis: str) -> tuple[Expr, Expr]:
        """Return a position within this rank's shard, and whether the shard has that position."""
        own = fn.SUBTRACT(whole, self._leaves.fact("start", axis))
        return own, fn.AND(fn.GREATER_EQUAL(own, constant(0)), fn.LESS(own, size(axis)))

    def zero_like(self, node: Expr) -> Expr:
        return _ZEROS[self.kind_of(node)]

    def _term(self, node: Expr, arg: Expr) -> Expr:
        """Each rank along an axis that `arg` is no sum over has all of it, so only one adds it."""
        lacking = sorted(self._terms[node] - self.partial(arg))
        if not lacking or (arg.op is CONSTANT and arg.value == 0):
            return self.local[arg]
        is_first = reduce(fn.AND, (self._leaves.fact("is_first", axis) for axis in lacking))
        return fn.WHERE(is_first, self.local[arg], self.zero_like(arg))

    def _node(self, node: Expr, args: list[Expr]) -> Expr:
        # An integer attribute that has the name of an axis is its size.
        if node.op in (SIZE, ATTRIBUTE) and node.name in self.sharded:
            return self.size(node.name) if self.kind_of(node) == Kind.INTEGER else node
        if any(node.op.axis_role(node, axis) for axis in node.over if axis in self.sharded):
            return node.op.on_shards(node, args, self)
        if node in self._terms:
            for at in linear_group(node, [arg for arg in node.args if self.partial(arg)]):
                args[at] = self._term(node, node.args[at])
        return node.with_args(args)
