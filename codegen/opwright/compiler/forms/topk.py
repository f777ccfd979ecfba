"""`best, position = topk(v, over=n, into=k)`. The node is the positions, and `best` a `take`."""

from __future__ import annotations

from collections.abc import Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import LOAD, TAKE
from opwright.compiler.forms.leaves import index, size
from opwright.compiler.forms.reductions import AMAX, Accumulating, used_inside
from opwright.compiler.ir.expr import Expr, Kind, interned
from opwright.compiler.ir.primitive import Groups, Primitive, Role, traced

if TYPE_CHECKING:
    from opwright.compiler.loops.elements import Elements
    from opwright.compiler.passes.shards import Shards
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall


class _Top(Accumulating):
    """`over` is `k` and then `n`. If `n` is the shorter, as a shard may be, the positions that are
    left over are their own numbers."""

    name, word = "top", "ranking"
    usage = "best, position = topk({v}, over={n}, into=k)"
    has_ordered_axes = makes_axis = widens = True
    accumulators = MappingProxyType(
        {Kind.INTEGER: "Ranking<Real, int64_t>", Kind.FLOATING: "Ranking<Real, Real>"}
    )

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return args[0].axes - {over[1]} | {over[0]}

    def parse(self, call: FormCall) -> Expr:
        raise call.misuse("`topk` gives two values")

    def parse_parts(self, call: FormCall, count: int) -> list[Expr]:
        value, into = call.value_along(over := call.over(1, "into")), call.axis_after("into")
        if into in value.axes.difference(over):
            message = f"this has the axis `{into}` already"
            raise call.mistake("formula-axes", message, call.node.args[0], "select into another")
        if [into] != over:
            message = f"`topk` cannot select more along `{into}` than there is along `{over[0]}`"
            call.require(fn.LESS_EQUAL(size(into), size(*over)), message)
        position = interned(self, (value,), over=(into, *over))
        return [TAKE(value, position, over=over), position]

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        value = typer.widen(args[0], max(typer.kind_of(args[0]), Kind.INTEGER))
        return typer.record(node.with_args([value]), Kind.INTEGER)

    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        return [used_inside(node, used)]

    def linear_in(self, node: Expr) -> Groups:
        return ()

    def axis_role(self, node: Expr, axis: str) -> Role:
        if axis == node.over[0]:
            return Role.INDEXED | Role.WHOLE
        return Role.REDUCED | Role.INDEXED if axis == node.over[1] else Role.CARRIED

    def on_shards(self, node: Expr, args: list[Expr], rank: Shards) -> Expr:
        """Each rank offers its best. If it has too few, the rest lose to any other offer."""
        axis, kind = node.over[1], rank.kind_of(node.args[0])
        own = node.with_args(args)
        exists = fn.LESS(own, size(axis))
        best = fn.WHERE(exists, TAKE(args[0], own, over=[axis]), AMAX.nothing(kind))
        offer = fn.WHERE(exists, rank.whole_position(own, axis), rank.size(axis))
        return rank.best_of(offer, best, kind, *node.over)

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        """It has axes of its own, since `k` may be `n`, and either may have no loop."""
        (value,), (into, axis) = args, node.over
        loops.extents[ranks := f"{into} rank"] = loops.typed(size(into))
        if axis in loops.counts:
            loops.extents[terms := f"{axis} term"] = loops.typed(size(axis))
            value = TAKE.lower(TAKE(value, over=[axis]), [value, index(terms)], loops)
            axis = terms
        top = interned(self, (value,), over=(ranks, axis))
        return LOAD(top, loops.clamped(index(into), into), over=[ranks])

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return traced("top", *args, node.over)

    def start(self, kind: Kind) -> Any:
        return ()

    def step(self, state: Any, term: Any, position: int) -> Any:
        return (*state, (0, 0) if term != term else (1, -term))

    def laid_out(self, terms: Sequence[Any], size: int) -> list[int]:
        return [*sorted(range(len(terms)), key=terms.__getitem__), *range(len(terms), size)][:size]

    vjp = Primitive.never  # an integer has no gradient


TOP = _Top()
