"""Refuses a kernel that would take too long to compile. Its unit is the code of one addition."""

from collections.abc import Iterable
from math import inf

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.gather import LOAD
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.ir.primitive import Primitive
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.loops.elements import TooLargeError
from opwright.compiler.loops.nesting import plain_nesting
from opwright.compiler.loops.schedule import Loop, Schedule
from opwright.compiler.passes.branches import Body, Branch, branched
from opwright.compiler.passes.lower import Program
from opwright.diagnostics import MistakeError, Span

# Fitted to g++ 12 with AVX-512, whose time for a loop grows with the square of its size.
_SECONDS_A_UNIT, _SECONDS_A_SQUARED_UNIT = 2.5e-3, 1.05e-6
# It leaves room for a slower machine within a minute.
_MOST_SECONDS = 28
# Several times what the largest kernel that is accepted needs.
_MOST_COPIES = 60_000
# Two loops of this size, in each of four dtypes, take two thirds of `_MOST_SECONDS`.
_SHORT = 700

#: The functions whose code for vectors of floats is longer than a call of a library's.
_INLINED: dict[Primitive, int] = {
    fn.FLOOR_DIVIDE: 55,
    fn.ERF: 40,
    fn.REMAINDER: 35,
    fn.TANH: 30,
    fn.EXP: 28,
    fn.SIGMOID: 28,
    fn.FMOD: 25,
    fn.CLAMP: 12,
    fn.MAXIMUM: 6,
    fn.MINIMUM: 6,
    fn.SIGN: 6,
    fn.RELU: 3,
    **dict.fromkeys((fn.ASINH, fn.ACOSH), 8),
    fn.ONE_PLUS_ERF: 8,
    **dict.fromkeys((fn.WHERE, *fn.COMPARISONS), 2),
}
# The functions of include/opwright/x86/ count as calls too, which they are in a large loop.
_LIBRARY_CALL = 3
#: What is long for every class of dtypes. A load at an index reads each lane by itself.
_LONG = {CAST: 25, LOAD: 3}
_INDEXED_LOAD, _INTEGER_POWER, _UNIFORM_POWER = 60, 7, 12
_SECONDS_A_LOOP = 0.1


def _node_size(node: Expr, kind: Kind) -> int:
    if node.uniform:
        return _LIBRARY_CALL
    if node.op is LOAD and any(position.axes for position in node.args[1:]):
        return _INDEXED_LOAD
    if node.op is fn.POW and kind == Kind.INTEGER:
        return _INTEGER_POWER
    if node.op is fn.POW and kind == Kind.FLOATING and node.args[1].uniform:
        return _UNIFORM_POWER
    inlined = _INLINED.get(node.op) if kind == Kind.FLOATING else None
    return inlined or _LONG.get(node.op) or (_LIBRARY_CALL if node.op.cost > 3 else 1)


def _size(nodes: Iterable[Expr], kind: Kind) -> int:
    return sum(_node_size(node, kind) for node in nodes if node.args)


def _branched_size(body: Body, kind: Kind) -> int:
    if isinstance(body, Branch):
        return _branched_size(body.then, kind) + _branched_size(body.otherwise, kind)
    return _size(postorder(body), kind)


def _seconds_for(size: int) -> float:
    return size * _SECONDS_A_UNIT + size * size * _SECONDS_A_SQUARED_UNIT


def is_short(program: Program) -> bool:
    """Whether an elementwise kernel can afford two loops: with tests of the lanes, and without."""
    return _branched_size(branched(program.outputs, program.typer), program.typer.kind) <= _SHORT


def _seconds(program: Program) -> float:
    """For one dtype."""
    size = _branched_size(branched(program.outputs, program.typer), program.typer.kind)
    # Scheduling takes time too, and is spared where the formula is too large already.
    if not program.typer.frame.has_axes or size * _SECONDS_A_UNIT > _MOST_SECONDS:
        return _seconds_for(size)
    try:
        schedule = Schedule(
            program, plain_nesting(program), checks_indices=True, most_copies=_MOST_COPIES
        )
    except TooLargeError:
        return inf
    loops = [each for each in schedule.paths if isinstance(each, Loop)]
    once = [node for step in schedule.steps for node in step.nodes if not node.axes]
    sizes = [_size(nodes, Kind.FLOATING) for nodes in (set(once), *(e.varying for e in loops))]
    return len(loops) * _SECONDS_A_LOOP + sum(map(_seconds_for, sizes))


def check_compile_time(kernel: FormulaKernel, what: str, span: Span) -> None:
    seconds = {kind: _seconds(program) for kind, program in kernel.programs.items()}
    totals = (sum(seconds[dtype.kind] for dtype in each) for each in kernel.dtypes.values())
    if max(totals, default=0) > _MOST_SECONDS:
        message = f"{what} is too large to compile within a minute"
        hint = "split the formula over several ops, or list fewer dtypes in `kernel.dtypes`"
        raise MistakeError("limit", message, span, hint)
