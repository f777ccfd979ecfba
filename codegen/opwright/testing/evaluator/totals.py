"""Evaluates a formula with `over=list`, by joining the terms of all positions in one vector."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opwright.compiler.ir.expr import Kind
from opwright.spec.model import Op
from opwright.testing.evaluator import text
from opwright.testing.evaluator.formulas import evaluate
from opwright.testing.evaluator.functions import as_tensor
from opwright.testing.evaluator.named_axes import REDUCTIONS, Value
from opwright.testing.evaluator.observer import Observer


@dataclass
class _Position(Observer):
    """Collects the terms of each total, and goes on with the totals of the round before."""

    known: Mapping[ast.AST, Tensor]
    terms: dict[ast.AST, Tensor] = field(default_factory=dict)

    def total(self, node: ast.Call, terms: Value) -> Value:
        flat = self.terms.setdefault(node, as_tensor(terms.data).flatten())
        return Value(self.known[node] if node in self.known else _reduced(node, [flat]))


def _reduced(node: ast.AST, terms: list[Tensor]) -> Tensor:
    assert isinstance(node, ast.Call)
    name, joined = text.name_of(node.func).rpartition(".")[2], torch.cat(terms)
    if name in ("max", "min") and not len(joined):
        return torch.tensor(torch.inf if name == "min" else -torch.inf)
    return REDUCTIONS[name](joined, [0]).squeeze()


def evaluate_lists(
    op: Op, arguments: Mapping[str, Any], library: Mapping[str, Op], like: Mapping[str, Any]
) -> list[Any]:
    """`op` is the one that the entry declares. Casts follow the dtypes of `like`."""
    assert op.uncut
    count = max(len(each) for each in arguments.values() if isinstance(each, list))

    def at(given: Mapping[str, Any], position: int) -> dict[str, Any]:
        lists = {n: x[position] if x else None for n, x in given.items() if isinstance(x, list)}
        return {**given, **lists}

    known: dict[ast.AST, Tensor] = {}
    nodes = (
        node for line in text.statements_of(op.uncut, Kind.FLOATING) for node in ast.walk(line)
    )
    # Each round settles one more level of nested totals.
    for _ in range(1 + sum(isinstance(node, ast.Name) and node.id == "list" for node in nodes)):
        seen = [_Position(known) for _ in range(count)]
        rows = [
            evaluate(op.uncut, at(arguments, i), library, like=at(like, i), observer=each).outputs
            for i, each in enumerate(seen)
        ]
        known = {node: _reduced(node, [x.terms[node] for x in seen]) for node in seen[0].terms}
    columns = zip(op.outputs, zip(*rows, strict=True), strict=True)
    return [list(values) if output.type.is_list else values[0] for output, values in columns]
