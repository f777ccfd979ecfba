"""Reverse-mode differentiation of lowered formulas."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from opwright.formula.expr import TRUE, Expr, Kind, call, constant, postorder
from opwright.formula.functions import lookup
from opwright.formula.lower import Program
from opwright.formula.parse import expand


class _Adjoints:
    """The gradient that has reached each node, with the condition under which it counts.

    A branch that `where` did not take, or an output that nobody used, adds nothing. Sending it a
    zero would not do: its derivative may be infinite, and the product NaN.
    """

    def __init__(self, program: Program) -> None:
        self._typer = program.typer
        self._parts: dict[Expr, dict[Expr, Expr]] = defaultdict(dict)

    def accepts(self, node: Expr) -> bool:
        return not node.uniform and self._typer.kind_of(node) >= Kind.FLOATING

    def add(self, node: Expr, condition: Expr, gradient: Expr) -> None:
        if self.accepts(node):
            parts, condition = self._parts[node], self._typer.lower(condition)
            if condition in parts:
                gradient = call("add", parts[condition], gradient)
            lowered = self._typer.lower(gradient)
            parts[condition] = self._typer.convert(lowered, self._typer.kind_of(node))

    def take(self, node: Expr) -> tuple[Expr, Expr] | None:
        parts = self._parts.pop(node, {})
        if len(parts) <= 1:
            return next(iter(parts.items()), None)
        condition = reduce(lambda a, b: call("bitwise_or", a, b), parts)
        # Adding minus zero changes nothing, so such terms fold away once a flag is decided.
        terms = (call("where", *part, constant(-0.0)) for part in parts.items())
        total = reduce(lambda a, b: call("add", a, b), terms)
        return self._typer.lower(condition), self._typer.lower(total)


def differentiate(program: Program, seeds: Sequence[tuple[Expr, Expr] | None]) -> dict[str, Expr]:
    """The gradient of each tensor that has one, by name.

    `seeds` has, for each output, the condition under which it has a gradient, and that gradient.
    """
    typer, adjoints = program.typer, _Adjoints(program)
    for output, seed in zip(program.outputs, seeds, strict=True):
        if seed:
            is_real = typer.kind_of(output) < Kind.COMPLEX
            adjoints.add(output, seed[0], call("real", seed[1]) if is_real else seed[1])

    gradients = {}
    for node in reversed(postorder(program.outputs)):
        if not (adjoint := adjoints.take(node)):
            continue
        condition, gradient = adjoint
        if node.op == "tensor":
            gradients[node.name] = typer.lower(call("where", condition, gradient, constant(0.0)))
        elif node.op == "where":
            test, taken, other = node.args
            adjoints.add(taken, call("bitwise_and", condition, test), gradient)
            adjoints.add(other, call("bitwise_and", condition, call("bitwise_not", test)), gradient)
        else:
            function = lookup(node.op)
            is_complex = typer.kind_of(node) == Kind.COMPLEX
            rules = (is_complex and function.complex_gradients) or function.gradients
            for arg, rule in zip(node.args, rules, strict=False):
                if rule and adjoints.accepts(arg):
                    adjoints.add(arg, condition, expand(rule, node.args, g=gradient, out=node))
    return gradients


def differentiable_inputs(program: Program) -> set[str]:
    """The tensors whose gradient is not zero everywhere."""
    return set(differentiate(program, [(TRUE, constant(1.0))] * len(program.outputs)))
