"""`uniform`, `normal` and stochastic rounding.

A number is one word of Philox4x32-10. Its key is a tensor argument that the caller does not see,
and its counter has the position in the whole tensor and the place in the text. So a formula that
draws is a pure function, and every pass can treat it as one.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from opwright.axes.model import ELLIPSIS
from opwright.base.names import KEY
from opwright.base.random import GRIDS, philox
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import torch_dtype
from opwright.compiler.forms.leaves import constant, index, size, tensor
from opwright.compiler.forms.pointwise import Pointwise
from opwright.compiler.ir.dtypes import DTYPES
from opwright.compiler.ir.expr import Expr, Kind, interned, postorder
from opwright.compiler.ir.frame import Frame
from opwright.compiler.ir.primitive import Elementwise, Groups, Primitive, RefusedError, traced

if TYPE_CHECKING:
    from opwright.compiler.passes.derive import Adjoints
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall
    from opwright.compiler.syntax.scope import Scope

STOCHASTIC_CAST = 'cast(v, bfloat16, rounding="stochastic")'
_TO_INTEGER = "to round to an integer at random, write `floor(v + uniform())`"


@dataclass(slots=True)
class Places:
    """Numbers the places that draw, in the order in which Python would evaluate them."""

    count: int = 0

    def take(self, count: int = 1) -> int:
        """Return the first of so many new places."""
        self.count += count
        return self.count - count


def _word(key: int, stream: int, position: int) -> float:
    block, word = divmod(position, 4)
    counter = (block & 0xFFFFFFFF, block >> 32, stream, 0)
    return int(philox(counter, key)[word] >> 8) / 2**24


class _Philox(Pointwise):
    """From a key, a stream and a position, a multiple of 2**-24 in [0, 1)."""

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        key, *counter = args
        return typer.record(self(key, *map(typer.position, counter)), Kind.FLOATING)


PHILOX = _Philox("random_uniform", (None,) * 3, _word, cost=30, has_own_trace=True)


class _Skipped(Pointwise):
    """How many positions a shard has passed over, if it leaves a gap after each run."""

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return "(({}) // {} * {})".format(*args)


SKIPPED = _Skipped("skipped", (None,) * 3, lambda at, run, gap: at // run * gap, cost=2)


class Draw(Elementwise):
    """Its argument is the key, and its `value` is its place. The typer replaces it."""

    takes_several = True

    def __init__(self, name: str) -> None:
        self.name, self.usage = name, f"{name}(over={{n}})"

    def __call__(self, place: int, over: Iterable[str]) -> Expr:
        return interned(self, (tensor(KEY),), value=place, over=tuple(sorted(over)))

    def likely_call(self, scope: Scope) -> str:
        """Return the call that draws a number for each element of the widest tensor."""
        patterns = [*scope.frame.outputs.values(), *scope.frame.inputs.values()]
        widest = max(patterns, key=len, default=())
        axes = scope.frame.ordered(widest)
        if set(axes) <= {ELLIPSIS}:
            return f"{self.name}()"
        return f"{self.name}(over={axes[0] if len(axes) == 1 else '(' + ', '.join(axes) + ')'})"

    def _axes(self, call: FormCall) -> Sequence[str]:
        node, axes, usual = call.node, call.scope.axes, self.likely_call(call.scope)
        if node.args or any(each.arg != "over" for each in node.keywords):
            start = "low + (high - low)" if self is UNIFORM else "mean + std"
            message = f"`{self.name}` takes no argument but `over=`"
            hint = f"write `{usual}`, or `{start} * {usual}`"
            raise call.mistake("formula-syntax", message, node, hint)
        if set(axes) - {ELLIPSIS} and not node.keywords:
            message = f"`{self.name}` needs `over=`, with the axes along which its numbers differ"
            raise call.mistake("formula-axes", message, node, f"write `{usual}`")
        if not node.keywords:
            return axes if call.scope.has_axes else [ELLIPSIS]
        over = ast.unparse(node.keywords[0].value).strip("()[],")
        if over == ELLIPSIS and not call.scope.has_axes:
            return [ELLIPSIS]
        return call.over(0) if over else []

    def parse(self, call: FormCall) -> Expr:
        return self(call.scope.places.take(), self._axes(call))

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        first, *others = typer.frame.ordered(node.over) or [""]
        position = index(first) if first else constant(0)
        for axis in others:
            position = fn.ADD(fn.MULTIPLY(position, size(axis)), index(axis))
        streams = (constant(2 * int(node.value.real) + each) for each in (0, 1))
        number, other = (PHILOX(*args, stream, position) for stream in streams)
        if self is NORMAL:  # by Box and Muller
            square = fn.MULTIPLY(constant(-2.0), fn.LOG(fn.SUBTRACT(constant(1.0), number)))
            number = fn.MULTIPLY(fn.SQRT(square), fn.COS(fn.MULTIPLY(constant(math.tau), other)))
        return typer.lower(number)

    vjp = linear_in = lower = to_torch = Primitive.never


UNIFORM, NORMAL = Draw("uniform"), Draw("normal")


class _RoundedAtRandom(Elementwise):
    """Its arguments are a value and a uniform number. It names its dtype as a `cast` does."""

    name, cost = "rounded_at_random", 10
    parse = Primitive.never

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        return typer.record(node.with_args(args), Kind.FLOATING)

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        adjoints.add(node.args[0], condition, gradient, node.axes)

    def linear_in(self, node: Expr) -> Groups:
        return ()

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return traced(self.name, *args, (node.text,) if node.text else torch_dtype(node))

    def evaluate(self, value: float, number: float, dtype: str) -> float:
        grid = GRIDS.get(dtype)
        if not (grid and abs(value) <= grid.largest):
            return value
        step = 2.0 ** (math.frexp(max(abs(value), grid.least_normal))[1] - 1 - grid.bits)
        below, rest = divmod(abs(value) / step, 1)
        return math.copysign((below + (number < rest)) * step, value)


ROUNDED_AT_RANDOM = _RoundedAtRandom()


class _Stochastic(Elementwise):
    """Its arguments are the usual `cast` and a uniform number. The typer replaces it."""

    name = "stochastic"
    parse = vjp = linear_in = lower = to_torch = Primitive.never

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        nearest = node.args[0]
        if typer.kind_of(args[0]) != Kind.FLOATING:
            raise RefusedError("stochastic rounding needs a dtype of floats", _TO_INTEGER)
        value = typer.convert(typer.lower(nearest.args[0]), Kind.FLOATING)
        rounded = interned(ROUNDED_AT_RANDOM, (value, args[1]), nearest.name, text=nearest.text)
        return typer.record(rounded, Kind.FLOATING)


_STOCHASTIC = _Stochastic()


def with_rounding(nearest: Expr, call: FormCall) -> Expr:
    """Apply the option `rounding=` of `call` to `nearest`, which is the usual `cast`."""
    match call.node.keywords:
        case [] | [ast.keyword(arg="rounding", value=ast.Constant(value="nearest"))]:
            return nearest
        case [ast.keyword(arg="rounding", value=ast.Constant(value="stochastic"))]:
            pass
        case [*_, keyword]:
            message = '`cast` has one option, `rounding=`, which is "nearest" or "stochastic"'
            hint = f"write `{STOCHASTIC_CAST}`; to let an attribute decide, use two casts and `if`"
            raise call.mistake("formula-syntax", message, keyword, hint)
    if nearest.text and DTYPES[nearest.text].kind != Kind.FLOATING:
        message = f"stochastic rounding needs a dtype of floats, and not {nearest.text}"
        raise call.mistake("formula-type", message, call.node.args[1], _TO_INTEGER)
    number = UNIFORM(call.scope.places.take(), nearest.axes if call.scope.has_axes else [ELLIPSIS])
    return nearest.with_args([interned(_STOCHASTIC, (nearest, number))])


def draws(roots: Iterable[Expr]) -> bool:
    """Whether typed values depend on random numbers."""
    return any(node.op is PHILOX for node in postorder(roots))


def frame_with_key(frame: Frame) -> Frame:
    """Only the loops of a tensor formula know their positions, so an elementwise one gets axes."""
    dims = frame.dims or dict.fromkeys([*frame.inputs, *frame.outputs], ((ELLIPSIS,),))
    return replace(
        frame,
        inputs={**frame.inputs, KEY: ()},
        dtypes={**frame.dtypes, KEY: ("int64",)},
        dims={**dims, KEY: ()},
        has_axes=True,
    )
