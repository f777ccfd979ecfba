"""Rewrites a pool over several axes, so that it reduces whole rows before it slides along them.

A window of k x k then takes 2k passes in place of k², and only k of them load with a stride.
"""

from dataclasses import replace
from typing import NamedTuple

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import TAKE
from opwright.compiler.forms.leaves import CONSTANT
from opwright.compiler.forms.reductions import AMAX, AMIN, MEAN, SUM, count, is_computed
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.passes.affine import stepped_in
from opwright.compiler.passes.lower import Program


class _Window(NamedTuple):
    take: Expr
    #: The `where` that gives the padding, or None.
    padding: Expr | None

    @property
    def position(self) -> Expr:
        return self.take.args[1]

    @property
    def fill(self) -> Expr | None:
        return self.padding and self.padding.args[2]

    def of(self, value: Expr) -> Expr:
        taken = self.take.with_args([value, self.position])
        if self.padding is None:
            return taken
        test, _, fill = self.padding.args
        return fn.WHERE(test, taken, fill)


def _window_at(node: Expr) -> _Window | None:
    window = _Window(node.args[1], node) if node.op is fn.WHERE else _Window(node, None)
    if window.take.op is not TAKE or not is_computed(window.position):
        return None
    if window.padding and not (node.args[0].axes <= window.position.axes and node.args[2].uniform):
        return None
    return window


def _windows_in(term: Expr) -> tuple[Expr, list[_Window]]:
    """Return a value and the windows around it, the innermost first. Any order gives the same."""
    windows, used = list[_Window](), set[str]()
    while window := _window_at(term):
        own = {*window.take.over, *window.position.axes}
        if used & own or (windows and window.fill is not windows[0].fill):
            break
        term, windows, used = window.take.args[0], [window, *windows], used | own
    return term, windows


def _rows_first(node: Expr, lane: str) -> Expr:
    if node.op not in (SUM, MEAN, AMAX, AMIN) or len(node.over) < 2 or lane in node.over:
        return node
    rows, windows = _windows_in(node.args[0])
    last = next((each for each in windows if stepped_in(each.position, lane)), None)
    if last is None:
        return node
    for window in (each for each in windows if each is not last):
        rows = window.of(rows)
    others = rows.axes.difference(last.take.over)
    along, across = last.position.axes & {*node.over}, {*node.over} - last.position.axes
    is_zero = last.fill is None or (last.fill.op is CONSTANT and last.fill.value == 0)
    is_separable = along and across and across <= others and others.isdisjoint(last.position.axes)
    if not (is_separable and (is_zero or node.op in (AMAX, AMIN))):
        return node
    op = SUM if node.op is MEAN else node.op
    total = op(last.of(op(rows, over=across)), over=along)
    return fn.DIVIDE(total, count(node.over)) if node.op is MEAN else total


def with_rows_first(program: Program, lane: str) -> Program:
    """Rewrite the pools that slide along `lane`."""
    new = dict[Expr, Expr]()
    for node in postorder(program.outputs):
        own = node.with_args(new[arg] for arg in node.args)
        new[node] = program.typer.lower(_rows_first(own, lane))
    names = {new[node]: name for node, name in program.names.items() if node in new}
    return replace(program, outputs=tuple(new[root] for root in program.outputs), names=names)


def pooling_rows_first(kernel: FormulaKernel, lane: str) -> FormulaKernel:
    programs = {kind: with_rows_first(each, lane) for kind, each in kernel.programs.items()}
    return replace(kernel, programs=programs)
