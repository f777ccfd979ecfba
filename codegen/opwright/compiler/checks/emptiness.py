"""Finds the axes that may not be empty, because an empty axis has no extreme."""

from functools import partial

from opwright.compiler.forms.leaves import CONSTANT, size
from opwright.compiler.forms.reductions import ARGMAX, ARGMIN, REDUCTIONS, Accumulating
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.passes.evaluate import value_at
from opwright.compiler.passes.types import Typer
from opwright.compiler.passes.usage import reached

_NEED_A_TERM = [op for op in REDUCTIONS if isinstance(op, Accumulating) and op.needs_a_term]


def _truth_when_empty(axis: str, typer: Typer, test: Expr) -> bool | None:
    leaves = {each for each in postorder([test]) if not each.args and each.op is not CONSTANT}
    return bool(value_at(typer.lower(test), {axis: 0})) if leaves == {size(axis)} else None


def _needs_an_element(kernel: FormulaKernel, axis: str) -> bool:
    """A maximum needs none behind a test of the size, as in `0 if size(n) == 0 else ...`."""
    return any(axis in node.over for node in kernel.nodes(ARGMAX, ARGMIN)) or any(
        node.op in _NEED_A_TERM and axis in node.over
        for kind, program in kernel.programs.items()
        for node in reached(
            kernel.formulas[kind].outputs, partial(_truth_when_empty, axis, program.typer)
        )
    )


def filled_axes(kernel: FormulaKernel) -> tuple[str, ...]:
    axes = {axis for node in kernel.nodes(*_NEED_A_TERM) for axis in node.over}
    return tuple(axis for axis in sorted(axes) if _needs_an_element(kernel, axis))
