"""`put(target, v, i, over=s)`.

As an output, it is a store of only what it writes: see loops/overwrites.py. Anywhere else, each
position finds the last value that goes there, and takes that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import SCATTER_MAX, TAKE, read_position, row_major
from opwright.compiler.forms.leaves import INPUT, constant, index, size
from opwright.compiler.forms.reductions import used_inside
from opwright.compiler.ir.expr import Expr, interned, postorder
from opwright.compiler.ir.primitive import Groups, Primitive, Role, traced

if TYPE_CHECKING:
    from opwright.compiler.loops.elements import Elements
    from opwright.compiler.passes.derive import Adjoints
    from opwright.compiler.passes.shards import Shards
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall


def _number(axes: Sequence[str]) -> Expr:
    """Return the number of each value, in row-major order."""
    return row_major({axis: index(axis) for axis in axes}) if axes else constant(0)


def _last(node: Expr) -> Expr:
    """Return the number of the last value for each position, which is negative if it has none."""
    _, _, position, counts = node.args
    numbers = fn.WHERE(counts, _number(node.over[1:]), constant(-1))
    return SCATTER_MAX(numbers, position, over=node.over)


def _by_taking(node: Expr) -> Expr:
    (target, value, _, _), (axis, *consumed) = node.args, node.over
    number, places = (last := _last(node)), {}
    for each in reversed(consumed):
        divisor = fn.MAXIMUM(size(each), constant(1))
        places[each], number = fn.REMAINDER(number, divisor), fn.FLOOR_DIVIDE(number, divisor)
    # The places have the target's axis, so a value that has it too must lose its own first.
    for each in sorted(places, key=lambda own: own != axis):
        value = TAKE(value, places[each], over=[each])
    return fn.WHERE(fn.GREATER_EQUAL(last, constant(0)), value, target)


class _Put(Primitive):
    """Its arguments are the target, the values, their positions, and whether each counts.

    `over` has the axis of the positions, and then the axes that it consumes, the slowest first.
    """

    name, usage = "put", "put({v}, values, i, over={n})"
    has_ordered_axes = True
    positions = 2

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        own = frozenset[str]().union(*(each.axes for each in args[1:])).difference(over[1:])
        return args[0].axes | own | {over[0]}

    def parse(self, call: FormCall) -> Expr:
        target = call.value_along(over := call.over(3, "where"))
        value, given, (axis,) = call.value(1), call.value(2), over
        # The values are in the order of the tensor of positions.
        patterns = (each.over for each in postorder([given]) if each.op is INPUT)
        order = next((p for p in patterns if given.axes.issubset(p)), call.scope.frame.order)
        consumed = [each for each in order if each in given.axes - (target.axes - {axis})]
        position = read_position(call, given, axis, consumed)
        for part, what in ((value, "the values have"), (position.args[0], "`where=` has")):
            for stray in sorted(part.axes - target.axes - given.axes):
                message = f"{what} the axis `{stray}`, which the target and the index lack"
                hint = f"reduce it, as in `sum(v, over={stray})`, or give it to one of the two"
                raise call.mistake("formula-axes", message, call.node, hint)
        if axis in value.axes.difference(consumed):
            value = TAKE(value, position, over=over)
        return interned(self, (target, value, position, position.args[0]), over=(axis, *consumed))

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        kind = max(map(typer.kind_of, args[:2]))
        values = (typer.widen(each, kind) for each in args[:2])
        return typer.record(node.with_args([*values, typer.position(args[2]), args[3]]), kind)

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        (target, value, position, counts), (axis, *consumed) = node.args, node.over
        last = _last(node)
        adjoints.add(target, fn.AND(condition, fn.LESS(last, constant(0))), gradient, node.axes)
        condition, gradient = fn.split_condition({axis}, condition, gradient)
        wins = fn.AND(counts, fn.EQUAL(TAKE(last, position, over=[axis]), _number(consumed)))
        taken, axes = TAKE(gradient, position, over=[axis]), node.axes - {axis} | {*consumed}
        adjoints.add(value, fn.AND(condition, wins), taken, axes)

    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        inside = used_inside(node, used)
        return [used, fn.AND(inside, node.args[3]), inside, inside]

    def linear_in(self, node: Expr) -> Groups:
        return ()

    def axis_role(self, node: Expr, axis: str) -> Role:
        if axis in node.over[1:]:
            return Role.INDEXED | Role.WHOLE
        return Role.INDEXED if axis in node.over else Role.CARRIED

    def on_shards(self, node: Expr, args: list[Expr], rank: Shards) -> Expr:
        here, is_here = rank.own_position(args[2], node.over[0])
        return node.with_args([*args[:2], here, fn.AND(args[3], is_here)])

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        return loops.of(loops.typed(_by_taking(node)))

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return traced("put", *args, node.over)


PUT = _Put()
