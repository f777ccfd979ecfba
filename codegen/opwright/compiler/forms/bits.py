"""`bitcast(v, dtype)`, which is parsed into casts and the two nodes between floats and their bits.

Each of those has the float's dtype as its `text`, or as its `name` the tensor that has that dtype.
Its `value` is the number of bits, which a call checks for such a tensor.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from opwright.compiler.forms.cast import CAST, Rounding, cast, torch_dtype
from opwright.compiler.forms.gather import TAKE
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.forms.stack import UNSTACK
from opwright.compiler.ir.dtypes import DTYPES, FLOAT4
from opwright.compiler.ir.expr import Expr, Kind, interned
from opwright.compiler.ir.frame import Frame
from opwright.compiler.ir.primitive import Elementwise, Groups, Primitive, RefusedError, traced

if TYPE_CHECKING:
    from opwright.compiler.passes.derive import Adjoints
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall

#: A dtype, or else the tensor that has it.
Named = tuple[str, str]


def _kind(node: Expr, typer: Typer) -> Kind:
    kind = DTYPES[node.text].kind if node.text else typer.tensor_kind(node.name)
    if kind == Kind.COMPLEX:
        raise RefusedError("`bitcast` does not take complex values")
    return kind


class _Reading(Elementwise):
    def __call__(self, value: Expr, dtype: Named, bits: int) -> Expr:
        return interned(self, (value,), text=dtype[0], name=dtype[1], value=bits)

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        pass

    def linear_in(self, node: Expr) -> Groups:
        return ()

    def to_torch(self, node: Expr, args: list[str]) -> str:
        if node.text == FLOAT4:
            return traced(f"{self.name}_float4", *args)
        return traced(self.name, *args, torch_dtype(node))


class _BitsOf(_Reading):
    """An integer with the bits of a value in its low bits. Only a `cast` defines the others."""

    name, usage = "bits_of", "bitcast({v}, int32)"

    def parse(self, call: FormCall) -> Expr:
        if len(call.node.args) != 2 or call.node.keywords:
            raise call.misuse("`bitcast` takes a value and a dtype")
        try:
            return bitcast(call.value(0), call.dtype(1), call.scope.frame)
        except RefusedError as refusal:
            raise call.mistake("formula-type", str(refusal), call.node, refusal.hint) from None

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        if _kind(node, typer) < Kind.FLOATING:
            return typer.widen(args[0], Kind.INTEGER)
        return typer.record(node.with_args([typer.convert(args[0], Kind.FLOATING)]), Kind.INTEGER)


class _FromBits(_Reading, Rounding):
    """The value that has the low bits of an integer."""

    name = "from_bits"

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        if _kind(node, typer) < Kind.FLOATING:
            return args[0]
        return typer.record(node.with_args([typer.widen(args[0], Kind.INTEGER)]), Kind.FLOATING)

    parse = Primitive.never


BITS_OF, FROM_BITS = _BitsOf(), _FromBits()


def _known(dtype: Named, frame: Frame) -> Named:
    """Replace a tensor that may have only one dtype by that dtype."""
    if frame.choice_of(dtype[1]) or not any(dtype):
        hint = "name the dtype, as in `bitcast(cast(v, float32), int32)`"
        raise RefusedError("`bitcast` needs a dtype that the spec or a tensor gives", hint)
    only, *others = frame.words(dtype[0] or dtype[1])
    return (only, "") if only in DTYPES and not others else dtype


def dtype_of(value: Expr, frame: Frame) -> Named:
    """Return the dtype in which a value has bits."""
    while value.op in (TAKE, UNSTACK):
        value = value.args[0]
    if value.op not in (INPUT, CAST):
        hint = (
            "cast it first: `bitcast(cast(v, float32), int32)`, `bitcast(cast(i, int32), float32)`"
        )
        raise RefusedError("a computed value has no dtype, so `bitcast` cannot read its bits", hint)
    return _known((value.text, value.name), frame)


def checked_width(source: Named, target: Named, bits: int = 0) -> int:
    """Return the number of bits of both dtypes, which must be `bits` if that is given."""
    named = [DTYPES[text] for text, _ in (source, target) if text]
    if FLOAT4 in (source[0], target[0]):
        hint = "take the packed tensor as uint8, and unpack it with `&` and `>>`"
        raise RefusedError(f"no other dtype is as narrow as {FLOAT4}", hint)
    if not (widths := {8 * each.itemsize for each in named} | ({bits} - {0})):
        hint = "name one of the two dtypes, as in `bitcast(x, int32)`"
        raise RefusedError("nothing says how many bits `bitcast` reads", hint)
    if len(widths) > 1:
        sizes = " and ".join(f"{each} has {8 * each.itemsize} bits" for each in named)
        message = f"`bitcast` keeps the width{f' of {bits} bits' * bool(bits)}, but {sizes}"
        raise RefusedError(message, "choose a dtype of the same width, or convert with `cast`")
    return widths.pop()


def bitcast(value: Expr, dtype: Named, frame: Frame) -> Expr:
    source, target = dtype_of(value, frame), _known(dtype, frame)
    if target[0] == "bool":
        raise RefusedError("most bytes are no bool", "write `bitcast(v, uint8) != 0`")
    bits = checked_width(source, target)
    read = FROM_BITS(BITS_OF(value, source, bits), target, bits)
    return cast(read, dtype=target[0], like=target[1])
