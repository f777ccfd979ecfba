"""Refuses a kernel that would take too long to compile. Its unit is the code of one addition."""

from collections.abc import Iterable

from opwright.diagnostics import MistakeError, Span
from opwright.formula.branches import Body, Branch, branched
from opwright.formula.expr import Expr, Kind, postorder
from opwright.formula.functions import COMPARISONS, lookup
from opwright.formula.kernel import FormulaKernel
from opwright.formula.lower import Program
from opwright.schedule.loops import Loop, Schedule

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


# A pass has code for whole vectors and for a part of one, and both again for threads.
_COPIES, _MEMORY_ACCESS, _LOOP = 4, 3, 12


def _size(nodes: Iterable[Expr], kind: Kind) -> int:
    inlined = {**(_INLINED if kind == Kind.FLOATING else {}), "load": _MEMORY_ACCESS}
    return sum(
        _LIBRARY_CALL
        if node.uniform
        else inlined.get(node.op, _LIBRARY_CALL if lookup(node.op).cost > 3 else 1)
        for node in nodes
        if node.args
    )


def _branched_size(body: Body, kind: Kind) -> int:
    if isinstance(body, Branch):
        return _branched_size(body.then, kind) + _branched_size(body.otherwise, kind)
    return _size(postorder(body), kind)


def _seconds(program: Program) -> float:
    """For one dtype."""
    kind = program.typer.kind
    # Scheduling takes time too, and is spared where the formula is too large already.
    size = _branched_size(branched(program.outputs, program.typer), kind)
    if program.typer.frame and size * _SECONDS_A_UNIT < _MOST_SECONDS:
        size = 0
        for part in Schedule(program, checks_indices=True).paths:
            if not isinstance(part, Loop):
                size += _size([node for node in part.nodes if not node.axes], Kind.FLOATING)
            else:
                copies = _COPIES if part.is_innermost else 1
                size += copies * (_LOOP + _size(part.varying, Kind.FLOATING))
    return size * _SECONDS_A_UNIT + size * size * _SECONDS_A_SQUARED_UNIT


def check_compile_time(kernel: FormulaKernel, what: str, span: Span) -> None:
    seconds = {kind: _seconds(program) for kind, program in kernel.programs.items()}
    totals = (sum(seconds[dtype.kind] for dtype in each) for each in kernel.dtypes.values())
    if max(totals, default=0) > _MOST_SECONDS:
        message = f"{what} is too large to compile within a minute"
        hint = "split the formula over several ops, or list fewer dtypes in `kernel.dtypes`"
        raise MistakeError("limit", message, span, hint)
