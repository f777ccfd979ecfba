"""`take`, its transpose, and the loads that loops are left with. Each indexes `over[0]`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import CONSTANT, FALSE, INPUT, ZERO, constant, index
from opwright.compiler.forms.reductions import SUM, Accumulating, used_inside
from opwright.compiler.forms.stack import STACK
from opwright.compiler.ir.expr import Expr, Kind, interned
from opwright.compiler.ir.primitive import Groups, Primitive, Role, traced

if TYPE_CHECKING:
    from opwright.compiler.loops.elements import Elements
    from opwright.compiler.passes.derive import Adjoints
    from opwright.compiler.passes.shards import Shards
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall


class _Indexing(Primitive):
    """Its arguments are a value, and then positions."""

    def __call__(self, value: Expr, *positions: Expr, over: Iterable[str]) -> Expr:
        return interned(self, (value, *positions), over=tuple(over))

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return args[0].axes.difference(over).union(*(each.axes for each in args[1:]))

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        kind = typer.kind_of(args[0])
        return typer.record(
            node.with_args([typer.widen(args[0], kind), *map(typer.position, args[1:])]), kind
        )

    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        return [used_inside(node, used), *[used] * (len(node.args) - 1)]

    def linear_in(self, node: Expr) -> Groups:
        return ((0,),)

    def _role_of_indexed(self, node: Expr) -> Role:
        """If the position varies along the axis itself, one element may read any other."""
        return Role.INDEXED | (Role.WHOLE if node.over[0] in node.args[1].axes else Role.CARRIED)

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return traced(self.name, *args, node.over)


class _Take(_Indexing):
    name, usage = "take", "take({v}, i, over={n})"

    def parse(self, call: FormCall) -> Expr:
        value, position = call.value_along(axes := call.over(2)), call.value(1)
        if position.op is fn.NEGATIVE and position.args[0].op is CONSTANT:
            hint = f"to count from the end, write `size({axes[0]}) - 1`"
            raise call.mistake(
                "formula-axes", "an index cannot be negative", call.node.args[1], hint
            )
        return call.blame(self(value, position, over=axes), 1)  # only the index can be ill-typed

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        (value, position), (axis,) = node.args, node.over
        if scattered := position.axes - (value.axes - {axis}):
            condition, gradient = fn.split_condition(scattered, condition, gradient)
            gradient = SCATTER_ADD(gradient, position, over=(axis, *sorted(scattered)))
        elif value.op is INPUT:
            gradient = fn.WHERE(fn.EQUAL(index(axis), position), gradient, ZERO)
        else:
            condition = fn.AND(condition, fn.EQUAL(index(axis), position))
        adjoints.add(value, condition, gradient, value.axes | {axis})

    def axis_role(self, node: Expr, axis: str) -> Role:
        return Role.REDUCED | self._role_of_indexed(node) if axis in node.over else Role.CARRIED

    def on_shards(self, node: Expr, args: list[Expr], rank: Shards) -> Expr:
        here, is_here = rank.own_position(args[1], node.over[0])
        taken = fn.WHERE(is_here, node.with_args([args[0], here]), zero := rank.zero_like(node))
        return rank.merged(taken, Kind.BOOL, "max", node.over) if zero is FALSE else taken

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        (value, position), (axis,) = args, node.over
        if axis not in loops.counts:
            return loops.at(value, axis, loops.clamped(position, axis))
        chosen, *others = loops.parts(value, node.over)
        for number, part in enumerate(others, 1):
            chosen = fn.WHERE(fn.EQUAL(position, constant(number)), part, chosen)
        return chosen


class _ScatterAdd(_Indexing, Accumulating):
    """Adds each element at its position along `over[0]`, and so sums along the rest of `over`."""

    name, word = "put", "scatter"
    accumulators = SUM.accumulators
    parse = Primitive.never

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return (args[0].axes | args[1].axes).difference(over[1:]) | {over[0]}

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        (value, position), (axis, *summed) = node.args, node.over
        condition, gradient = fn.split_condition({axis}, condition, gradient)
        taken = TAKE(gradient, position, over=[axis])
        adjoints.add(value, condition, taken, value.axes | position.axes | {*summed})

    def axis_role(self, node: Expr, axis: str) -> Role:
        role = self._role_of_indexed(node) if axis == node.over[0] else Role.CARRIED
        return role | Role.REDUCED if axis in node.over[1:] else role

    def on_shards(self, node: Expr, args: list[Expr], rank: Shards) -> Expr:
        if node.over[0] not in rank.sharded:
            return node.with_args(args)
        here, is_here = rank.own_position(args[1], node.over[0])
        return node.with_args([fn.WHERE(is_here, args[0], rank.zero_like(node)), here])

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        (value, position), (axis, *summed) = args, node.over
        if axis in loops.counts:
            tests = (fn.EQUAL(position, constant(n)) for n in range(loops.counts[axis]))
            parts = (loops.typed(fn.WHERE(test, value, ZERO)) for test in tests)
            return STACK(*(SUM.lower(SUM(p, over=summed), [p], loops) for p in parts), over=[axis])
        over = (axis, *(each for each in summed if each not in loops.counts))
        pairs = loops.unrolled([value, loops.clamped(position, axis)], summed)
        return reduce(fn.ADD, (loops.load(self(*pair, over=over)) for _, pair in pairs))

    def start(self, kind: Kind) -> Any:
        return 0.0

    def step(self, state: Any, term: Any, position: int) -> Any:
        return state + term


class _Load(_Indexing):
    """Reads a tensor or a reduction's result: at a position along each of `over`, and along its
    other axes wherever the loops are."""

    name = "load"

    def axis_role(self, node: Expr, axis: str) -> Role:
        return Role.INDEXED if axis in node.over else Role.CARRIED

    parse = vjp = on_shards = lower = to_torch = Primitive.never  # only loops have loads


TAKE, SCATTER_ADD, LOAD = _Take(), _ScatterAdd(), _Load()
