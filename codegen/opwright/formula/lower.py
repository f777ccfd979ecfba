"""Lowers a formula for one dtype class."""

from collections.abc import Mapping
from dataclasses import dataclass

from opwright.diagnostics import MistakeError
from opwright.formula.expr import Expr, Kind, postorder
from opwright.formula.functions import COMPARISONS
from opwright.formula.integers import guarded
from opwright.formula.parse import Formula
from opwright.formula.typer import AttributeKinds, RefusedError, Typer

_LOGIC = frozenset({"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"})


@dataclass(frozen=True, slots=True)
class Program:
    """A formula, lowered for one dtype class."""

    outputs: tuple[Expr, ...]
    typer: Typer
    names: Mapping[Expr, str]

    @property
    def output_kinds(self) -> tuple[Kind, ...]:
        return tuple(map(self.typer.kind_of, self.outputs))

    @property
    def varying(self) -> list[Expr]:
        """The nodes that are computed for each element."""
        return [node for node in postorder(self.outputs) if not node.uniform]


def leaf_names(roots: tuple[Expr, ...], *ops: str) -> set[str]:
    return {node.name for node in postorder(roots) if node.op in ops}


def _find_masks(formula: Formula, kind: Kind) -> frozenset[str]:
    """The tensors that are used as conditions, and so must be bools."""
    nodes = postorder(formula.outputs)
    conditions = {node.args[0] for node in nodes if node.op == "where"}
    if kind >= Kind.FLOATING:
        # Floats have no bits, so whatever meets a comparison in `&` is a bool too.
        tests: set[Expr] = set()
        for node in nodes:
            if node.op in _LOGIC and not tests.isdisjoint(node.args):
                conditions.add(node)
            if (
                node.op in COMPARISONS
                or node.op.startswith(("is", "logical"))
                or (node.op == "where" and node.uniform)
                or node in conditions
            ):
                tests.add(node)
    for node in reversed(nodes):
        if node in conditions and node.op in _LOGIC:
            conditions.update(node.args)
    return frozenset(node.name for node in conditions if node.op == "tensor")


def lower(formula: Formula, kind: Kind, attributes: AttributeKinds) -> Program:
    typer = Typer(kind, attributes, _find_masks(formula, kind))
    names = {}
    for node in postorder(formula.outputs):
        try:
            lowered = typer.lower(node)
        except RefusedError as refusal:
            raise MistakeError(
                "formula-type",
                f"with {kind.label} operands, {refusal}",
                formula.spans.get(node, formula.span),
                f"change the formula, give `expr` a `{kind.label}` case, or set `kernel.dtypes`",
            ) from None
        if node in formula.names and lowered.args:
            names[lowered] = formula.names[node]
    outputs = [typer.stored(typer.lower(each)) for each in formula.outputs]
    safe = guarded(outputs, filter(typer.is_number, postorder(outputs)))
    names = {typer.lower(safe[node]): name for node, name in names.items() if node in safe}
    return Program(tuple(typer.lower(safe[each]) for each in outputs), typer, names)
