"""Reverse-mode differentiation of lowered formulas."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from functools import reduce

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import INPUT, NOTHING, TRUE, ZERO, constant
from opwright.compiler.forms.pointwise import Only
from opwright.compiler.forms.reductions import ANY, is_source
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.passes.lower import Program
from opwright.compiler.passes.sums import total_of
from opwright.compiler.syntax.parse import expand

# Their slopes are infinite for some finite arguments.
_STEEP = frozenset(
    {fn.EXP, fn.EXP2, fn.EXPM1, fn.SINH, fn.COSH, fn.POW, fn.SQRT, fn.LOG, fn.LOG2, fn.LOG10}
    | {fn.LOG1P, fn.DIVIDE, fn.RSQRT, fn.HYPOT, fn.ASIN, fn.ACOS, fn.ACOSH, fn.ATANH}
)


def _may_have_pole(node: Expr) -> bool:
    """Whether its slope may be infinite, as far as the reductions and tensors that it reads."""
    own = postorder([node], lambda each: each.uniform or is_source(each))
    return any(each.op in _STEEP for each in own)


class Adjoints:
    """The gradient that has reached each node, with the condition under which it counts.

    A branch that `where` did not take, or an output that nobody used, adds nothing. Sending it a
    zero would not do: its derivative may be infinite, and the product NaN.
    """

    def __init__(self, program: Program) -> None:
        self.typer = program.typer
        #: That of each tensor, by its name.
        self.gradients: dict[str, Expr] = {}
        self._parts: dict[Expr, dict[Expr, Expr]] = defaultdict(dict)
        self._unsummed: dict[Expr, dict[tuple[Expr, frozenset[str]], list[Expr]]] = defaultdict(
            dict
        )

    def accepts(self, node: Expr) -> bool:
        return not node.uniform and self.typer.kind_of(node) >= Kind.FLOATING

    def add(self, node: Expr, condition: Expr, gradient: Expr, axes: Set[str]) -> None:
        """`node` was used along `axes`. Its gradient is summed along those that it lacks."""
        if not self.accepts(node):
            return
        if spread := frozenset(axes - node.axes):
            whole = self.typer.lower(condition)
            condition, gradient = fn.split_condition(spread, whole, gradient)
            if not whole.axes.isdisjoint(spread) and _may_have_pole(node):
                _, varying = fn.split_mask(spread, whole)
                condition = fn.AND(condition, ANY(varying, over=whole.axes & spread))
            terms = self._unsummed[node].setdefault((self.typer.lower(condition), spread), [])
            terms.append(self.typer.lower(gradient))
            return
        parts, condition = self._parts[node], self.typer.lower(condition)
        if condition in parts:
            gradient = fn.ADD(parts[condition], gradient)
        lowered = self.typer.lower(gradient)
        parts[condition] = self.typer.convert(lowered, self.typer.kind_of(node))

    def add_by_formula(
        self, arg: Expr, node: Expr, condition: Expr, gradient: Expr, rule: Only
    ) -> None:
        """Hand `arg` its part of the gradient of `node`, by a rule from the table of functions."""
        if self.accepts(arg):
            holds = fn.AND(condition, expand(rule.condition, node.args, out=node))
            self.add(arg, holds, expand(rule.gradient, node.args, g=gradient, out=node), node.axes)

    def reach(self, leaf: Expr, condition: Expr, gradient: Expr) -> None:
        if leaf.op is INPUT:
            self.gradients[leaf.name] = self.typer.lower(fn.WHERE(condition, gradient, ZERO))

    def _rejoined(self, parts: Mapping[Expr, Expr]) -> tuple[Expr, Expr] | None:
        """Return one adjoint for two that came through the two sides of one `where`."""
        (common, test), other = (c.args if c.op is fn.AND else (TRUE, c) for c in parts)
        if other != (common, self.typer.lower(fn.NOT(test))):
            return None
        return common, self.typer.lower(fn.WHERE(test, *parts.values()))

    def take(self, node: Expr) -> tuple[Expr, Expr] | None:
        for (condition, spread), terms in self._unsummed.pop(node, {}).items():
            self.add(node, condition, total_of(terms, spread), node.axes)
        parts = self._parts.pop(node, {})
        if len(parts) <= 1:
            return next(iter(parts.items()), None)
        if len(parts) == 2 and self.typer.frame.has_axes and (joined := self._rejoined(parts)):
            return joined
        condition = reduce(fn.OR, parts)
        masked = (fn.WHERE(*part, NOTHING) for part in parts.items())
        total = reduce(fn.ADD, masked)
        return self.typer.lower(condition), self.typer.lower(total)


def differentiate(program: Program, seeds: Sequence[tuple[Expr, Expr] | None]) -> dict[str, Expr]:
    """Return the gradient of each tensor that has one, by name.

    `seeds` has, for each output, the condition under which it has a gradient, and that gradient.
    """
    typer, adjoints = program.typer, Adjoints(program)
    for output, seed in zip(program.outputs, seeds, strict=True):
        if seed:
            condition, gradient = seed
            is_real, axes = typer.kind_of(output) < Kind.COMPLEX, gradient.axes | output.axes
            adjoints.add(output, condition, fn.REAL(gradient) if is_real else gradient, axes)

    for node in reversed(postorder(program.outputs)):
        if adjoint := adjoints.take(node):
            node.op.vjp(node, *adjoint, adjoints)
    return adjoints.gradients


def differentiable_inputs(program: Program) -> set[str]:
    """Return the tensors whose gradient is not zero everywhere."""
    return set(differentiate(program, [(TRUE, constant(1.0))] * len(program.outputs)))
