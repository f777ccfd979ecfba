"""`dot(a, b, over=k)`. Loops compute it as a sum, and compiler/blocks/ hands it to a BLAS."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import INPUT, TRUE
from opwright.compiler.forms.reductions import SUM, Reduction, used_inside
from opwright.compiler.ir.expr import Expr, Kind, dependents, interned, postorder
from opwright.compiler.ir.primitive import Groups, traced

if TYPE_CHECKING:
    from opwright.compiler.loops.elements import Elements
    from opwright.compiler.passes.derive import Adjoints
    from opwright.compiler.passes.shards import Shards
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall


class _Dot(Reduction):
    """Once it is typed, both operands have every axis of `over`."""

    name, usage = "dot", "dot(a, b, over={n})"

    def __call__(self, *operands: Expr, over: Iterable[str]) -> Expr:
        return interned(self, operands, over=tuple(sorted(over)))

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return (args[0].axes | args[1].axes).difference(over)

    def parse(self, call: FormCall) -> Expr:
        axes, operands = call.over(2), (call.value(0), call.value(1))
        call.check_has(fn.MULTIPLY(*operands), axes)
        return self(*operands, over=axes)

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        left, right = args
        if lacking := set(node.over) - right.axes:
            left = SUM(left, over=lacking)
        if only_right := set(node.over) - lacking - left.axes:
            right = SUM(right, over=only_right)
        shared = set(node.over) - lacking - only_right
        if not shared:
            return typer.lower(fn.MULTIPLY(left, right))
        operands = typer.lower(left), typer.lower(right)
        kind = max(Kind.INTEGER, *map(typer.kind_of, operands))
        return typer.record(self(*(typer.widen(x, kind) for x in operands), over=shared), kind)

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        """Both products read one masked gradient, so that it is stored only once."""
        always, masked = fn.split_condition(node.axes, condition, gradient)
        for own, other in (node.args, node.args[::-1]):
            spread = node.axes - own.axes
            # A tensor has no slope of its own that could turn a zero into NaN.
            holds = TRUE if own.op is INPUT else fn.split_condition(spread, condition, gradient)[0]
            part = self(masked, other, over=spread)
            adjoints.add(own, always if holds is TRUE else holds, part, own.axes)

    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        return [used_inside(node, used)] * 2

    def linear_in(self, node: Expr) -> Groups:
        return (0,), (1,)

    def on_shards(self, node: Expr, args: list[Expr], rank: Shards) -> Expr:
        return node.with_args(args)

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        return SUM.lower(node, [loops.typed(fn.MULTIPLY(*args))], loops)

    def to_torch(self, node: Expr, args: list[str]) -> str:
        left, right = (each.axes for each in node.args)
        groups = left & right & node.axes, left - right, right - left, node.over
        return traced("dot", *args, *(f'"{" ".join(sorted(each))}"' for each in groups))


DOT = _Dot()


def is_matrix_product(node: Expr) -> bool:
    """Whether each operand has an axis that the other lacks. Any other `dot` is bound by memory."""
    return node.op is DOT and all(a.axes - b.axes for a, b in (node.args, node.args[::-1]))


def after_products(roots: Iterable[Expr]) -> set[Expr]:
    """Return the matrix products, and all that is computed from them."""
    return dependents(postorder(roots), is_matrix_product)
