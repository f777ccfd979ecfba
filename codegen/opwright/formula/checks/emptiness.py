"""Finds the axes that may not be empty, because an empty axis has no extreme."""

from opwright.formula.checks.probing import value_at
from opwright.formula.expr import Expr, postorder, size
from opwright.formula.kernel import FormulaKernel
from opwright.formula.typer import Typer


def _used_when_empty(node: Expr, axis: str, typer: Typer) -> tuple[Expr, ...]:
    """Return the arguments of `node`, without a branch that the size of `axis` alone rules out."""
    if node.op != "where":
        return node.args
    leaves = {each for each in postorder(node.args[:1]) if not each.args and each.op != "constant"}
    if leaves != {size(axis)}:
        return node.args
    return (node.args[1 if value_at(typer.lower(node.args[0]), {axis: 0}) else 2],)


def needs_an_element(kernel: FormulaKernel, axis: str) -> bool:
    """A maximum needs none behind a test of the size, as in `0 if size(n) == 0 else ...`."""
    if any(axis in node.over for node in kernel.nodes("argmax", "argmin")):
        return True
    for kind, program in kernel.programs.items():
        used = set(outputs := kernel.formulas[kind].outputs)
        for node in filter(used.__contains__, reversed(postorder(outputs))):
            if node.op in ("amax", "amin") and axis in node.over:
                return True
            used.update(_used_when_empty(node, axis, program.typer))
    return False
