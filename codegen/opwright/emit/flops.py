"""What the op table says about the floating-point operations of a formula."""

from collections.abc import Iterator

from opwright.base.block_table import Product
from opwright.compiler.forms.contract import DOT
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.passes.lower import Program
from opwright.spec.model import Op


def _spared(forward: Op | None) -> set[Expr]:
    """Return what an eager backward has from its forward, though not while a counter watches."""
    if not (forward and forward.formula and forward.backward):
        return set()
    if reader := forward.backward.reader:
        return set(reader.reductions.values())
    return set(postorder(forward.formula.programs[Kind.FLOATING].outputs))


def counted_products(op: Op, program: Program, forward: Op | None) -> Iterator[Product]:
    is_spared, optional = _spared(forward).__contains__, {t.name for t in op.tensors if t.optional}
    cones = [set(postorder([root], is_spared)) for root in program.outputs]
    for node in (each for each in postorder(program.outputs, is_spared) if each.op is DOT):
        yield Product(
            program.typer.frame.ordered(node.axes.union(node.over)),
            tuple(at for at, cone in enumerate(cones) if node in cone),
            tuple(each.name for each in node.args if each.name in optional),
        )
