"""`take`, its transpose, and the loads that loops are left with. Each indexes `over[0]`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import (
    CONSTANT,
    FALSE,
    INPUT,
    NOTHING,
    ZERO,
    constant,
    index,
    size,
)
from opwright.compiler.forms.reductions import SUM, Accumulating, count, used_inside
from opwright.compiler.forms.stack import STACK
from opwright.compiler.ir.expr import Expr, Kind, interned
from opwright.compiler.ir.primitive import Groups, Primitive, Role, traced
from opwright.compiler.passes.affine import affine_in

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
        value, position = call.value_along(axes := call.over(2, "fill")), call.value(1)
        taken = call.blame(self(value, position, over=axes), 1)  # only the index can be ill-typed
        if fill := call.option("fill"):
            return fn.WHERE(_is_within(position, constant(0), size(*axes)), taken, fill)
        if position.op is fn.NEGATIVE and position.args[0].op is CONSTANT:
            hint = f"to count from the end, write `size({axes[0]}) - 1`"
            raise call.mistake(
                "formula-axes", "an index cannot be negative", call.node.args[1], hint
            )
        return taken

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
        looped = [each for each in summed if each not in loops.counts]
        pairs = zip(loops.unrolled([value, position], summed), loops.exists(summed), strict=True)
        parts = (
            fn.WHERE(exists, self._in_loops(term, at, axis, looped, loops), NOTHING)
            for (_, (term, at)), exists in pairs
        )
        return reduce(fn.ADD, parts)

    def _in_loops(
        self, value: Expr, position: Expr, axis: str, summed: Sequence[str], loops: Elements
    ) -> Expr:
        """Where it can, each position fetches its own terms, so that threads share no memory."""
        lines = {each: line for each in summed if (line := affine_in(position, each))}
        if lines and (axis in lines or axis not in summed):
            along = axis if axis in lines else loops.nesting.ordered(lines)[-1]
            sign, offset = lines[along]
            source = loops.typed(fn.SUBTRACT(*(index(axis), offset)[::sign]))
            term = loops.at(value, along, loops.clamped(source, along), source)
            term = fn.WHERE(_is_within(source, constant(0), size(along)), term, ZERO)
            return loops.accumulated(SUM, loops.typed(term), [a for a in summed if a != along])
        position, kept = loops.clamped(position, axis), value.axes.difference(summed)
        has_lines = loops.nesting.loops(kept | {axis})[-1] != axis
        if loops.nesting.is_tuned and has_lines and summed and position.axes.issubset(summed):
            return GROUPS.summed(value, position, axis, loops.nesting.ordered(summed), loops)
        return loops.load(self(value, position, over=(axis, *summed)))

    def start(self, kind: Kind) -> Any:
        return 0.0

    def step(self, state: Any, term: Any, position: int) -> Any:
        return state + term


class _Groups(Accumulating):
    """Sorts the terms of a scatter by their positions along the axis `name`.

    It runs along the rest of `over`, and gives integers along `over[0]`: where the terms of each
    position start, then where the last ones end, and then the numbers of the terms.
    """

    name, word = "groups", "groups"
    accumulators = MappingProxyType({Kind.INTEGER: "Grouping<Real>"})

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return frozenset(over[:1])

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        return typer.record(node.with_args(map(typer.position, args)), Kind.INTEGER)

    def summed(
        self, value: Expr, position: Expr, axis: str, over: Sequence[str], loops: Elements
    ) -> Expr:
        """Return the scatter of `value`, as a sum over the terms that each position gets."""
        hit = " ".join([axis, "hit", *over])
        twice = fn.MULTIPLY(constant(2), count(over))  # the sort needs a second copy of the terms
        loops.extents[hit] = loops.typed(fn.ADD(fn.ADD(size(axis), constant(1)), twice))
        groups = interned(self, (position,), name=axis, over=(hit, *over))
        places = index(axis), fn.ADD(index(axis), constant(1)), index(hit)
        start, end, number = (LOAD(groups, each, over=[hit]) for each in places)
        for each in reversed(over[1:]):
            value = loops.at(value, each, loops.typed(fn.REMAINDER(number, size(each))))
            number = fn.FLOOR_DIVIDE(number, size(each))
        value = loops.at(value, over[0], loops.typed(number))
        is_own = _is_within(index(hit), start, end)
        total = loops.load(SUM(fn.WHERE(is_own, value, ZERO), over=[hit]))
        # Most rows of a table get no term. As a bound, that lets a store write plain zeros.
        line = loops.first_joined(loops.nesting.loops(total.axes)[-1])
        length = fn.WHERE(fn.LESS(start, end), size(line), constant(0))
        return fn.WHERE(fn.LESS(index(line), length), total, ZERO)

    def start(self, kind: Kind) -> Any:
        return ()

    def step(self, state: Any, term: Any, position: int) -> Any:
        return (*state, term)

    def laid_out(self, positions: Sequence[int], size: int) -> list[int]:
        starts = (size + 1 + sum(each < at for each in positions) for at in range(size + 1))
        return [*starts, *sorted(range(len(positions)), key=positions.__getitem__)]

    # Only loops have it.
    parse = vjp = uses = linear_in = axis_role = on_shards = lower = to_torch = Primitive.never


def _is_within(position: Expr, start: Expr, end: Expr) -> Expr:
    return fn.AND(fn.GREATER_EQUAL(position, start), fn.LESS(position, end))


class _Load(_Indexing):
    """Reads a tensor or a reduction's result: at a position along each of `over`, and along its
    other axes wherever the loops are."""

    name = "load"

    def axis_role(self, node: Expr, axis: str) -> Role:
        return Role.INDEXED if axis in node.over else Role.CARRIED

    parse = vjp = on_shards = lower = to_torch = Primitive.never  # only loops have loads


TAKE, SCATTER_ADD, GROUPS, LOAD = _Take(), _ScatterAdd(), _Groups(), _Load()
