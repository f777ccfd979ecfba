"""Lets a tool follow the evaluation of a formula."""

import ast
from collections.abc import Sequence
from typing import Any

import torch

from opwright.compiler.ir.expr import Kind
from opwright.testing.evaluator.functions import apply
from opwright.testing.evaluator.named_axes import Space, Value


class Observer:
    """Sees the formula and all that it calls. This base class changes nothing."""

    def start(self, kind: Kind, space: Space | None) -> None:
        """`kind` selects the text of the formula."""

    def apply(self, name: str, operands: Sequence[Any]) -> Any:
        return apply(name, operands)

    def loses_nonfinite(self, dtype: torch.dtype) -> None:
        """An infinity or a NaN is about to be cast to an integer. The result has no right value."""
        raise ValueError(f"no {dtype} stands for an infinity or a NaN")

    def total(self, node: ast.Call, terms: Value) -> Value:
        """For `over=list`, which needs the other positions. totals.py has the observer for that."""
        raise NotImplementedError("one position of the lists gives no value for `over=list`")

    def computed(self, node: ast.expr, value: Value) -> Value:
        return value

    def assigned(self, statement: ast.stmt, values: dict[str, Value]) -> None:
        """`values` has the names that the statement assigns."""
