"""Records each value of a formula while the evaluator computes it, and then each gradient."""

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor

from opwright.axes.model import ELLIPSIS, Pattern, Size
from opwright.compiler.ir.expr import Kind
from opwright.diagnostics import Span, Text
from opwright.diagnostics.render import render_place
from opwright.spec.model import Op
from opwright.testing.evaluator import text
from opwright.testing.evaluator.functions import as_tensor
from opwright.testing.evaluator.named_axes import Space, Value
from opwright.testing.evaluator.observer import Observer

#: Whether a tensor has what is looked for, such as a NaN.
Test = Callable[[Tensor], bool]


@dataclass(frozen=True, slots=True)
class Assignment:
    name: str
    statement: ast.stmt
    data: Any


def _is_tracked(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _operands(node: ast.AST) -> list[ast.AST]:
    children = ast.iter_child_nodes(node)
    return [each.value if isinstance(each, ast.keyword) else each for each in children]


class Recording(Observer):
    def __init__(self, op: Op) -> None:
        self._op = op
        self.assignments: list[Assignment] = []
        #: The value of each part of the text, in the order of evaluation.
        self._values: dict[ast.AST, Any] = {}
        self._gradients: dict[ast.AST, Tensor] = {}
        self._drops_unchosen = True
        #: The dtype of a cast that has just lost an infinity or a NaN, and then each such place.
        self._losing: torch.dtype | None = None
        self._losses: list[tuple[torch.dtype, Span]] = []

    def start(self, kind: Kind, space: Space | None) -> None:
        assert self._op.formula
        formulas, self._space = self._op.formula.formulas, space
        self._formula = formulas.get(kind) or next(iter(formulas.values()))
        self._waiting = list(text.statements_of(self._op, kind))
        nodes = (node for statement in self._waiting for node in ast.walk(statement))
        self._parents = {each: node for node in nodes for each in _operands(node)}

    def _without_unchosen(self, result: list[Tensor], gradient: Tensor) -> Tensor:
        if not (self._drops_unchosen and result and gradient is not None):
            return gradient
        return torch.where(result[0] == 0, 0, gradient)

    def apply(self, name: str, operands: Sequence[Any]) -> Any:
        """In a formula, a branch that `where` did not take adds nothing to a gradient.

        torch would multiply its slope by 0, which may give NaN. So a hook drops that product.
        """
        if not any(map(_is_tracked, operands)):
            return super().apply(name, operands)
        shape = torch.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
        whole = [x.expand(shape) if _is_tracked(x) else x for x in operands]
        result, incoming = super().apply(name, whole), list[Tensor]()
        if _is_tracked(result):
            result = result.view_as(result)  # it may be an operand itself
            result.register_hook(partial(incoming.insert, 0))
            for x in filter(_is_tracked, whole):
                x.register_hook(partial(self._without_unchosen, incoming))
        return result

    def loses_nonfinite(self, dtype: torch.dtype) -> None:
        self._losing = dtype

    def _place_loss(self, node: ast.AST) -> None:
        if self._losing and node in self._parents:
            self._losses.append((self._losing, self._span(node)))
            self._losing = None

    def lost_values(self, test: Test) -> list[str]:
        """Say where a value that meets `test` first became an integer, which no row would show."""
        losses = self._losses
        if self._losing and not losses:  # `infer_meta.dtypes` has converted an output
            found = (each for each in reversed(self.assignments) if test(as_tensor(each.data)))
            losses = [(self._losing, self.cause(each, test)) for each in islice(found, 1)]
        return [
            f"A value that is not finite is converted to {dtype}, which gives an arbitrary "
            f"number:\n{render_place(span)}"
            for dtype, span in losses[:1]
        ]

    def computed(self, node: ast.expr, value: Value) -> Value:
        self._place_loss(node)
        if node not in self._parents or node in self._values or isinstance(value.data, str):
            return value
        # With a view, each use of a name has a gradient of its own.
        self._values[node] = x = (
            value.data.view_as(value.data) if _is_tracked(value.data) else value.data
        )
        return replace(value, data=x)

    def assigned(self, statement: ast.stmt, values: dict[str, Value]) -> None:
        if statement in self._waiting:
            self._waiting.remove(statement)
            self._place_loss(_operands(statement)[-1])
            self.assignments += (Assignment(name, statement, x.data) for name, x in values.items())

    def differentiate(
        self,
        seeds: Mapping[Tensor, Tensor],
        inputs: Iterable[Tensor],
        *,
        drops_unchosen: bool,
    ) -> dict[Tensor, Tensor]:
        """Map the inputs, and each value that the results in `seeds` depend on, to its gradient."""
        self._drops_unchosen = drops_unchosen
        every = [*inputs, *(each.data for each in self.assignments), *self._values.values()]
        wanted = list(dict.fromkeys(filter(_is_tracked, every)))
        gradients = torch.autograd.grad(
            [*seeds], wanted, [*seeds.values()], retain_graph=True, allow_unused=True
        )
        found = {x: each for x, each in zip(wanted, gradients, strict=True) if each is not None}
        tracked = {node: x for node, x in self._values.items() if _is_tracked(x)}
        self._gradients = {node: found[x] for node, x in tracked.items() if x in found}
        return found

    def named_axes(self, assignment: Assignment, data: Any) -> tuple[Tensor, str]:
        """Return a value or its gradient with a dim for each axis that it has, and those axes."""
        x = as_tensor(data).detach()
        if not (self._space and self._op.formula and x.dim()):
            return x, ELLIPSIS if x.dim() else ""
        has = {axis for axis, size in zip(self._space.sizes, x.shape, strict=True) if size != 1}
        # A size of 1 does not tell, but the compiler knows the last value of each name.
        if assignment is [each for each in self.assignments if each.name == assignment.name][-1]:
            named = self._formula.names.items()
            has.update(*(node.axes for node, name in named if name == assignment.name))
        order = dict.fromkeys([*self._op.formula.frame.order, *self._space.sizes])
        axes = [axis for axis in order if axis in has and axis in self._space.sizes]
        pattern = Pattern(tuple(axis if axis == ELLIPSIS else Size((axis,)) for axis in axes))
        return self._space.gathered(x, pattern, False), " ".join(axes)

    def _span(self, node: ast.AST) -> Span:
        assert isinstance(node, ast.expr | ast.stmt)
        written = self._formula.text
        starts = [0, *accumulate(map(len, written.splitlines(keepends=True)))]
        start, end = starts[node.lineno - 1], starts[(node.end_lineno or 1) - 1]
        found = start + node.col_offset, end + (node.end_col_offset or 0)
        if any(
            text.name_of(each) != each.id for each in self._values if isinstance(each, ast.Name)
        ):
            found = start, starts[node.lineno]  # a name that is a keyword has moved the columns
        return Text(written, self._formula.span).locate(*found)

    def cause(self, assignment: Assignment, test: Test) -> Span:
        """Return the part of the statement whose value meets `test`, where no operand's does."""
        node: ast.AST = assignment.statement
        while True:
            operands = (each for each in _operands(node) if each in self._values)
            found = next((each for each in operands if test(as_tensor(self._values[each]))), None)
            if found is None:
                return self._span(node)
            node = found

    def cause_in_backward(self, test: Test) -> Span | None:
        """Return the first part whose slope gives an operand a gradient that meets `test`."""
        nodes = (node for node, gradient in reversed(self._gradients.items()) if test(gradient))
        node = next(nodes, None)
        if node is None:
            return None
        # Autograd visits the statements from the last, and each one from the outside.
        while (parent := self._parents[node]) in self._gradients and test(self._gradients[parent]):
            node = parent
        return self._span(parent if isinstance(parent, ast.expr) else node)
