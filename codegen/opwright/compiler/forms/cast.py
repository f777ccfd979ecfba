"""`cast(v, dtype)`. Its `text` is the dtype, or its `name` a tensor or a `DataType` attribute."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opwright.base.names import python_name
from opwright.compiler.forms import functions as fn
from opwright.compiler.ir.dtypes import DTYPES, FLOAT4
from opwright.compiler.ir.expr import Expr, Kind, interned
from opwright.compiler.ir.primitive import Elementwise, Groups, RefusedError, traced

if TYPE_CHECKING:
    from opwright.compiler.passes.derive import Adjoints
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall


def torch_dtype(node: Expr) -> str:
    like = (python_name(node.name),) if node.name else ()
    return f"torch.{node.text}" if node.text else traced("dtype_of", like)


class Rounding(Elementwise):
    """Its result is a value of the dtype that its `text` or its `name` gives."""


class _Cast(Rounding):
    name, cost, usage = "cast", 2, "cast({v}, dtype)"

    def parse(self, call: FormCall) -> Expr:
        if len(call.node.args) != 2:
            raise call.misuse("`cast` takes a value and a dtype")
        value, (dtype, like) = call.value(0), call.dtype(1)
        return call.with_rounding(cast(value, dtype=dtype, like=like))

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        (value,), own = args, DTYPES[node.text].kind if node.text else typer.kind
        kind = typer.tensor_kind(node.name) if node.name else own
        if Kind.COMPLEX in (kind, typer.kind_of(value)):
            raise RefusedError("`cast` does not take complex values")
        if kind == Kind.BOOL:
            return typer.call(fn.BOOL, [value])
        if kind < typer.kind_of(value):
            value = typer.record(fn.TRUNCATED(value), kind)
        is_same = (value.name, value.text) == (node.name, node.text)
        is_done = is_same and isinstance(value.op, Rounding)
        return value if is_done else typer.record(node.with_args([typer.widen(value, kind)]), kind)

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        adjoints.add(node.args[0], condition, gradient, node.axes)

    def linear_in(self, node: Expr) -> Groups:
        return ()

    def to_torch(self, node: Expr, args: list[str]) -> str:
        if node.text == FLOAT4:
            return traced("cast_float4", *args)
        return traced("cast", *args, torch_dtype(node))


CAST = _Cast()


def cast(value: Expr, *, dtype: str = "", like: str = "") -> Expr:
    """Round `value` to `dtype`, or to the one that `like` gives, or else to the kernel's."""
    return interned(CAST, (value,), name=like, text=dtype)
