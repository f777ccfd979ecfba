"""Writes what a call must satisfy as the terms that runtime/planning/requirements.py evaluates."""

from collections.abc import Iterator

from opwright.base import op_table
from opwright.base.names import python_name
from opwright.compiler.checks.choices import truths
from opwright.compiler.checks.requirements import Requirement
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import ATTRIBUTE, CONSTANT, MATCHES, PRESENT, SIZE, TRUE
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.passes.types import Typer
from opwright.spec.model import Op


def _term(condition: Expr, typer: Typer) -> object:
    terms: dict[Expr, object] = {}
    for node in postorder([condition]):
        args = [terms[arg] for arg in node.args]
        if node.op is CONSTANT:
            terms[node] = node.value
        elif node.op is MATCHES:
            terms[node] = (node.op.name, python_name(node.name), node.text)
        elif not args:
            terms[node] = (node.op.name, node.name if node.op is SIZE else python_name(node.name))
        elif node.op in fn.PROMOTIONS:  # Python converts numbers by itself
            terms[node] = args[0]
        else:
            is_not = node.op is fn.NOT and typer.kind_of(node) == Kind.BOOL
            terms[node] = ("not" if is_not else node.op.name, *args)
    return terms[condition]


def _follows_from_choices(op: Op, condition: Expr) -> bool:
    for each in (each for each in op.arguments if each.choices):
        values = (*each.choices, None) if each.optional else each.choices
        if all(truths([condition], each.name, value)[condition] for value in values):
            return True
    return False


def _lines(op: Op, kernel: FormulaKernel) -> list[Requirement]:
    """Those of all dtype classes, since a check comes before the class is known."""
    every = (each for formula in kernel.formulas.values() for each in formula.requirements)
    return [each for each in dict.fromkeys(every) if not _follows_from_choices(op, each.condition)]


def _reads_sizes(condition: Expr) -> bool:
    return any(node.op is SIZE for node in postorder([condition]))


def _of_formula(
    op: Op, kernel: FormulaKernel, *, needs_axes: bool
) -> Iterator[op_table.Requirement]:
    typer = Typer(Kind.FLOATING, kernel.attributes, kernel.frame)
    for each in _lines(op, kernel):
        condition = typer.lower(each.condition)
        if condition is not TRUE and _reads_sizes(condition) == needs_axes:
            yield op_table.Requirement(_term(condition, typer), each.message)
    for covering in kernel.coverings if needs_axes == kernel.has_axes else ():
        sides = (tuple(map(python_name, names)) for names in (covering.tensors, covering.others))
        yield op_table.Requirement(("covers", *sides), covering.message)


def call_requirements(op: Op) -> Iterator[op_table.Requirement]:
    """Yield each requirement that needs no axes. A derived op trusts its forward."""
    owner = op.item or op
    for each in owner.arguments if not op.derived_from else ():
        if each.choices:
            name = python_name(each.name)
            message = f"`{name}` must be one of {', '.join(map(repr, each.choices))}"
            yield op_table.Requirement(("among", name, each.choices), message)
    if owner.formula:
        yield from _of_formula(owner, owner.formula, needs_axes=False)


def shape_requirements(op: Op) -> Iterator[op_table.Requirement]:
    """Yield each requirement that is checked once the axes have their sizes."""
    if op.formula:
        yield from _of_formula(op, op.formula, needs_axes=True)


def attributes_tested_with_sizes(op: Op) -> set[str]:
    conditions = [each.condition for each in _lines(op, op.formula)] if op.formula else []
    nodes = postorder(filter(_reads_sizes, conditions))
    return {node.name for node in nodes if node.op in (ATTRIBUTE, PRESENT)}
