"""Refuses a kernel that would take too long to compile. Its unit is the code of one addition."""

from collections.abc import Iterable, Mapping

from opwright.diagnostics import MistakeError, Span
from opwright.formula.branches import Body, Branch, branched
from opwright.formula.dtypes import DType
from opwright.formula.expr import Kind, postorder
from opwright.formula.functions import COMPARISONS, lookup
from opwright.formula.lower import Program

# Fitted to g++ 12 with AVX-512, whose time for a loop grows with the square of its size.
_SECONDS_A_UNIT, _SECONDS_A_SQUARED_UNIT = 2.5e-3, 1.05e-6
# It leaves room for a slower machine within a minute.
_MOST_SECONDS = 28

#: The functions whose code for vectors of floats is longer than a call of a library's.
_INLINED = {
    "floor_divide": 55,
    "erf": 40,
    "remainder": 35,
    "tanh": 30,
    "exp": 28,
    "sigmoid": 28,
    "fmod": 25,
    "clamp": 12,
    "maximum": 6,
    "minimum": 6,
    "sign": 6,
    "relu": 3,
    **dict.fromkeys(("sinh", "cosh", "asinh", "acosh"), 8),
    **dict.fromkeys(("where", *COMPARISONS), 2),
}
_LIBRARY_CALL = 3


def _size(body: Body, kind: Kind) -> int:
    if isinstance(body, Branch):
        return _size(body.then, kind) + _size(body.otherwise, kind)
    inlined = _INLINED if kind == Kind.FLOATING else {}
    return sum(
        _LIBRARY_CALL
        if node.uniform
        else inlined.get(node.op, _LIBRARY_CALL if lookup(node.op).cost > 3 else 1)
        for node in postorder(body)
        if node.args
    )


def check_compile_time(
    programs: Mapping[Kind, Program], dtypes: Iterable[Iterable[DType]], what: str, span: Span
) -> None:
    """`dtypes` has the list of each device."""
    sizes = {kind: _size(branched(p.outputs, p.typer), kind) for kind, p in programs.items()}
    seconds = {k: n * _SECONDS_A_UNIT + n * n * _SECONDS_A_SQUARED_UNIT for k, n in sizes.items()}
    longest = max((sum(seconds[dtype.kind] for dtype in each) for each in dtypes), default=0)
    if longest > _MOST_SECONDS:
        message = f"{what} is too large to compile within a minute"
        hint = "split the formula over several ops, or list fewer dtypes in `kernel.dtypes`"
        raise MistakeError("limit", message, span, hint)
