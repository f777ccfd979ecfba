"""`stack` and `unstack`, along a short axis that gets no loop."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import INPUT, NOTHING, constant, index
from opwright.compiler.forms.reductions import used_inside
from opwright.compiler.ir.expr import Expr, interned
from opwright.compiler.ir.primitive import Groups, Primitive, Role, traced

if TYPE_CHECKING:
    from opwright.compiler.loops.elements import Elements
    from opwright.compiler.passes.derive import Adjoints
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall


class _Parts(Primitive):
    def axis_role(self, node: Expr, axis: str) -> Role:
        return Role.WHOLE if axis in node.over else Role.CARRIED

    on_shards = Primitive.never  # their axis is never sharded


class _Stack(_Parts):
    name, usage = "stack", "stack(a, b, over=half)"

    def __call__(self, *parts: Expr, over: Iterable[str]) -> Expr:
        return interned(self, parts, over=tuple(over))

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return frozenset(over).union(*(each.axes for each in args))

    def parse(self, call: FormCall) -> Expr:
        (axis,), given = call.over(None), call.node.args
        if isinstance(given[0], ast.List | ast.Tuple):
            raise call.misuse("`stack` takes its values one by one", given[0])
        values = list(map(call.value, range(len(given))))
        for value, written in zip(values, given, strict=True):
            if axis in value.axes:
                message = f"this has the axis `{axis}` already"
                raise call.mistake("formula-axes", message, written, "stack along another axis")
        call.fix_count(axis, len(values))
        return self(*values, over=[axis])

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        kind = max(map(typer.kind_of, args))
        return typer.record(node.with_args(typer.widen(arg, kind) for arg in args), kind)

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        parts = zip(node.args, self.uses(node, condition), self.uses(node, gradient), strict=True)
        for part, own_condition, own_gradient in parts:
            adjoints.add(part, own_condition, own_gradient, node.axes.difference(node.over))

    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        return [unstacked(used, node.over[0], position) for position in range(len(node.args))]

    def linear_in(self, node: Expr) -> Groups:
        return (tuple(range(len(node.args))),)

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        return node.with_args(args)  # a step that reads it is unrolled, which picks one part

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return traced("stack", node.over, *args)


class _Unstack(_Parts):
    """The part at the position `value`."""

    name, usage = "unstack", "a, b = unstack({v}, over=half)"

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return args[0].axes.difference(over)

    def parse(self, call: FormCall) -> Expr:
        raise call.misuse("`unstack` gives several values")

    def parse_parts(self, call: FormCall, count: int) -> list[Expr]:
        value = call.value_along(axes := call.over(1))
        call.fix_count(axes[0], count)
        return [unstacked(value, axes[0], position) for position in range(count)]

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        kind = typer.kind_of(args[0])
        return typer.finish(node.with_args([typer.widen(args[0], kind)]), kind, kind)

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        (value,), parts = node.args, [NOTHING] * adjoints.typer.frame.counts[node.over[0]]
        parts[int(node.value.real)] = gradient
        if value.op is not INPUT:  # the other positions may have no finite derivative
            condition = fn.AND(condition, self._is_here(node))
        adjoints.add(value, condition, STACK(*parts, over=node.over), value.axes | {*node.over})

    def _is_here(self, node: Expr) -> Expr:
        return fn.EQUAL(index(node.over[0]), constant(node.value))

    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        return [fn.AND(used_inside(node, used), self._is_here(node))]

    def linear_in(self, node: Expr) -> Groups:
        return ((0,),)

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        return loops.at(args[0], node.over[0], constant(node.value))

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return traced("unstack", *args, node.over, node.value)


STACK, UNSTACK = _Stack(), _Unstack()


def unstacked(value: Expr, axis: str, position: int) -> Expr:
    return interned(UNSTACK, (value,), value=position, over=(axis,))
