"""`take`, the scatters that undo it, and the loads that loops are left with.

Each of them indexes the axis `over[0]`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import (
    CONSTANT,
    FALSE,
    INPUT,
    TRUE,
    ZERO,
    constant,
    index,
    size,
)
from opwright.compiler.forms.reductions import (
    AMAX,
    AMIN,
    SUM,
    Accumulating,
    Reducer,
    is_computed,
    used_inside,
)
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
    positions = 1

    def parse(self, call: FormCall) -> Expr:
        value, position = call.value_along(axes := call.over(2, "fill")), call.value(1)
        taken = call.blame(self(value, position, over=axes), 1)  # only the index can be ill-typed
        if fill := call.option("fill"):
            return fn.WHERE(is_within(position, constant(0), size(*axes)), taken, fill)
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
            is_window = position.axes and is_computed(position)
            unclamped = position if is_window else None
            return loops.at(value, axis, loops.clamped(position, axis), unclamped)
        chosen, *others = loops.parts(value, node.over)
        for number, part in enumerate(others, 1):
            chosen = fn.WHERE(fn.EQUAL(position, constant(number)), part, chosen)
        return chosen


class _Checked(_Indexing):
    """The position of a scatter. Where its first argument holds, it must be in range."""

    name = "checked"
    parse = vjp = on_shards = Primitive.never

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return args[1].axes

    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        return [used, fn.AND(used, node.args[0])]

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        return typer.record(node.with_args([args[0], typer.position(args[1])]), Kind.INTEGER)

    def linear_in(self, node: Expr) -> Groups:
        return ()

    def axis_role(self, node: Expr, axis: str) -> Role:
        return Role.CARRIED

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        return args[1]

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return traced("placed", args[1])


class _Refused(_Checked):
    """The position where its first argument holds, and else 0. Only that index is checked, and
    none of those from which the two arguments are computed."""

    name = "refused"

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return args[0].axes | args[1].axes

    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        return [FALSE, FALSE]

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        return fn.WHERE(*args, constant(0))


def read_position(call: FormCall, position: Expr, axis: str, spread: Sequence[str]) -> Expr:
    """Return where a call sends its terms along `axis`. The terms run along `spread`."""
    # A tensor is known to be a mask by its place in a `where`.
    counts = fn.WHERE(given, TRUE, FALSE) if (given := call.option("where")) else TRUE
    for part, what in ((position, "the index"), (counts, "`where=`")):
        if axis in part.axes.difference(spread):
            message = f"{what} has the axis `{axis}`, along which `{call.name}` gives its results"
            hint = "give it the axes of the terms, and test the results afterwards"
            raise call.mistake("formula-axes", message, call.node, hint)
    call.spans.setdefault(counts, span := call.snippet.span(call.node))
    call.spans.setdefault(checked := CHECKED(counts, position, over=[axis]), span)
    return checked


class Scatter(_Indexing, Accumulating):
    """Reduces the terms that share a position along `over[0]`. They run along the other axes."""

    word = "scatter"
    makes_axis = True
    parse = Primitive.never

    def __init__(self, name: str, reducer: Reducer) -> None:
        self.name, self.reducer, self.accumulators = name, reducer, reducer.accumulators
        self.nothing = reducer.nothing

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return (args[0].axes | args[1].axes).difference(over[1:]) | {over[0]}

    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        return [used_inside(node, used)] * 2

    def linear_in(self, node: Expr) -> Groups:
        return self.reducer.linear_in(node)

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        (value, position), (axis, *summed) = node.args, node.over
        condition, gradient = fn.split_condition({axis}, condition, gradient)
        taken = TAKE(gradient, position, over=[axis])
        if self.reducer is not SUM:  # ties share it, as they do without positions
            best = TAKE(node, position, over=[axis])
            is_tie = fn.AND(position.args[0], fn.EQUAL(value, best))
            ties = TAKE(
                SCATTER_ADD(fn.FLOAT(is_tie), position, over=node.over), position, over=[axis]
            )
            condition = fn.AND(condition, fn.OR(is_tie, fn.ISNAN(best)))
            taken = fn.MULTIPLY(fn.DIVIDE(taken, ties), is_tie)
        adjoints.add(value, condition, taken, value.axes | position.axes | {*summed})

    def axis_role(self, node: Expr, axis: str) -> Role:
        role = Role.REDUCED if axis in node.over[1:] else Role.CARRIED
        if axis != node.over[0]:
            return role
        return role | Role.INDEXED | (Role.WHOLE if role else Role.CARRIED)

    def on_shards(self, node: Expr, args: list[Expr], rank: Shards) -> Expr:
        (value, position), kind = args, rank.kind_of(node)
        if node.over[0] in rank.sharded:
            position, is_here = rank.own_position(position, node.over[0])
            value = fn.WHERE(is_here, value, self.nothing(kind))
        local = node.with_args([value, position])
        if self.reducer is SUM or rank.sharded.isdisjoint(node.over[1:]):
            return local
        return rank.merged(local, kind, self.reducer.merge, node.over[1:])

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        (value, position), (axis, *summed), op = args, node.over, self.reducer
        nothing = self.nothing(loops.kind_of(value))
        if axis in loops.counts:
            tests = (fn.EQUAL(position, constant(n)) for n in range(loops.counts[axis]))
            parts = (loops.typed(fn.WHERE(test, value, nothing)) for test in tests)
            return STACK(*(op.lower(op(p, over=summed), [p], loops) for p in parts), over=[axis])
        looped = [each for each in summed if each not in loops.counts]
        pairs = zip(loops.unrolled([value, position], summed), loops.exists(summed), strict=True)
        parts = (
            fn.WHERE(exists, loops.scattered(node, term, at, looped), nothing)
            for (_, (term, at)), exists in pairs
        )
        return reduce(op.combine, parts)

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return traced("scatter", (self.reducer.name,), *args, node.over)

    def start(self, kind: Kind) -> Any:
        return self.reducer.start(kind)

    def step(self, state: Any, term: Any, position: int) -> Any:
        return self.reducer.step(state, term, position)


class _Groups(Accumulating):
    """Sorts the terms of a scatter by their positions along the axis `name`.

    It runs along the rest of `over`, and gives integers along `over[0]`: where the terms of each
    position start, then where the last ones end, and then the numbers of the terms.
    """

    name, word = "groups", "groups"
    makes_axis = True
    accumulators = MappingProxyType({Kind.INTEGER: "Grouping<Real>"})

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return frozenset(over[:1])

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        return typer.record(node.with_args(map(typer.position, args)), Kind.INTEGER)

    def start(self, kind: Kind) -> Any:
        return ()

    def step(self, state: Any, term: Any, position: int) -> Any:
        return (*state, term)

    def laid_out(self, positions: Sequence[int], size: int) -> list[int]:
        starts = (size + 1 + sum(each < at for each in positions) for at in range(size + 1))
        return [*starts, *sorted(range(len(positions)), key=positions.__getitem__)]

    # Only loops have it.
    parse = vjp = uses = linear_in = axis_role = on_shards = lower = to_torch = Primitive.never


def row_major(places: Mapping[str, Expr]) -> Expr:
    """Return the number of the element at these positions, whose slowest axis comes first."""
    first, *others = places
    return reduce(lambda n, a: fn.ADD(fn.MULTIPLY(n, size(a)), places[a]), others, places[first])


def is_within(position: Expr, start: Expr, end: Expr) -> Expr:
    return fn.AND(fn.GREATER_EQUAL(position, start), fn.LESS(position, end))


class _Load(_Indexing):
    """Reads a tensor or a reduction's result: at a position along each of `over`, and along its
    other axes wherever the loops are."""

    name = "load"

    def axis_role(self, node: Expr, axis: str) -> Role:
        return Role.INDEXED if axis in node.over else Role.CARRIED

    parse = vjp = on_shards = lower = to_torch = Primitive.never  # only loops have loads


TAKE, CHECKED, REFUSED, GROUPS, LOAD = _Take(), _Checked(), _Refused(), _Groups(), _Load()
SCATTER_ADD = Scatter("scatter_add", SUM)
SCATTER_MAX, SCATTER_MIN = Scatter("scatter_max", AMAX), Scatter("scatter_min", AMIN)
SCATTERS = SCATTER_ADD, SCATTER_MAX, SCATTER_MIN
