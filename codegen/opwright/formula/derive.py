"""Reverse-mode differentiation of lowered formulas."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import partial, reduce

from opwright.formula.expr import (
    REDUCTIONS,
    TRUE,
    Expr,
    Kind,
    along,
    call,
    constant,
    index,
    postorder,
    size,
    substitute,
    unstacked,
)
from opwright.formula.functions import Only, lookup
from opwright.formula.lower import Program
from opwright.formula.rules import gradients_of, is_linear, placeholders
from opwright.formula.sums import total_of
from opwright.formula.syntax.parse import expand

# Adding minus zero changes nothing, so such terms fold away once a flag is decided.
_NOTHING = constant(-0.0)
# Their slopes are infinite for some finite arguments.
_STEEP = frozenset(
    {"exp", "exp2", "expm1", "sinh", "cosh", "pow", "sqrt", "log", "log2", "log10", "log1p"}
    | {"divide", "rsqrt", "hypot", "asin", "acos", "acosh", "atanh"}
)


def _conjuncts(condition: Expr) -> Iterator[Expr]:
    waiting, seen = [condition], set[Expr]()
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if node.op == "bitwise_and":
            waiting += reversed(node.args)
        else:
            yield node


def _without(axes: Set[str], condition: Expr, gradient: Expr) -> tuple[Expr, Expr]:
    """The same adjoint, with the part of its condition that varies along `axes` in its value."""
    if condition.axes.isdisjoint(axes):
        return condition, gradient
    parts = [TRUE, TRUE]
    for each in _conjuncts(condition):
        varies = not each.axes.isdisjoint(axes)
        parts[varies] = call("bitwise_and", parts[varies], each)
    return parts[0], call("where", parts[1], gradient, constant(0.0))


def _may_have_pole(node: Expr) -> bool:
    """Whether its slope may be infinite, as far as the reductions and tensors that it reads."""
    own = postorder([node], lambda each: each.uniform or each.op in REDUCTIONS)
    return any(each.op in _STEEP for each in own)


class _Adjoints:
    """The gradient that has reached each node, with the condition under which it counts.

    A branch that `where` did not take, or an output that nobody used, adds nothing. Sending it a
    zero would not do: its derivative may be infinite, and the product NaN.
    """

    def __init__(self, program: Program) -> None:
        self._typer = program.typer
        self._parts: dict[Expr, dict[Expr, Expr]] = defaultdict(dict)
        self._unsummed: dict[Expr, dict[tuple[Expr, frozenset[str]], list[Expr]]] = defaultdict(
            dict
        )

    def accepts(self, node: Expr) -> bool:
        return not node.uniform and self._typer.kind_of(node) >= Kind.FLOATING

    def add(self, node: Expr, condition: Expr, gradient: Expr, axes: Set[str]) -> None:
        """`node` was used along `axes`. Its gradient is summed along those that it lacks."""
        if not self.accepts(node):
            return
        if spread := frozenset(axes - node.axes):
            whole = self._typer.lower(condition)
            condition, gradient = _without(spread, whole, gradient)
            if not whole.axes.isdisjoint(spread) and _may_have_pole(node):
                condition = along("any", whole, over=whole.axes & spread)
            terms = self._unsummed[node].setdefault((self._typer.lower(condition), spread), [])
            terms.append(self._typer.lower(gradient))
            return
        parts, condition = self._parts[node], self._typer.lower(condition)
        if condition in parts:
            gradient = call("add", parts[condition], gradient)
        lowered = self._typer.lower(gradient)
        parts[condition] = self._typer.convert(lowered, self._typer.kind_of(node))

    def _rejoined(self, parts: Mapping[Expr, Expr]) -> tuple[Expr, Expr] | None:
        """One adjoint for two that came through the two sides of one `where`."""
        (common, test), other = (c.args if c.op == "bitwise_and" else (TRUE, c) for c in parts)
        if other != (common, self._typer.lower(call("bitwise_not", test))):
            return None
        return common, self._typer.lower(call("where", test, *parts.values()))

    def take(self, node: Expr) -> tuple[Expr, Expr] | None:
        for (condition, spread), terms in self._unsummed.pop(node, {}).items():
            self.add(node, condition, total_of(terms, spread), node.axes)
        parts = self._parts.pop(node, {})
        if len(parts) <= 1:
            return next(iter(parts.items()), None)
        if len(parts) == 2 and self._typer.frame and (joined := self._rejoined(parts)):
            return joined
        condition = reduce(lambda a, b: call("bitwise_or", a, b), parts)
        masked = (call("where", *part, _NOTHING) for part in parts.items())
        total = reduce(lambda a, b: call("add", a, b), masked)
        return self._typer.lower(condition), self._typer.lower(total)


def _through_take(adjoints: _Adjoints, node: Expr, condition: Expr, gradient: Expr) -> None:
    (value, position), (axis,) = node.args, node.over
    if scattered := position.axes - (value.axes - {axis}):
        condition, gradient = _without(scattered, condition, gradient)
        gradient = along("put", gradient, position, over=(axis, *sorted(scattered)))
    elif value.op == "tensor":
        gradient = call("where", call("equal", index(axis), position), gradient, constant(0.0))
    else:
        condition = call("bitwise_and", condition, call("equal", index(axis), position))
    adjoints.add(value, condition, gradient, value.axes | {axis})


def _through_axes(
    adjoints: _Adjoints, node: Expr, condition: Expr, gradient: Expr, program: Program
) -> None:
    """Each form's transpose is a form too, so a gradient can be differentiated in turn."""
    op, value, over = node.op, node.args[0], frozenset(node.over)
    if op == "take":
        return _through_take(adjoints, node, condition, gradient)
    if op == "stack":
        for position, part in enumerate(node.args):
            own = (unstacked(each, node.over[0], position) for each in (condition, gradient))
            adjoints.add(part, next(own), next(own), node.axes - over)
        return None
    if op == "unstack":
        assert program.typer.frame
        parts = [_NOTHING] * program.typer.frame.counts[node.over[0]]
        parts[int(node.value.real)] = gradient
        gradient = along("stack", *parts, over=over)
        if value.op != "tensor":  # the other positions may have no finite derivative
            is_here = call("equal", index(node.over[0]), constant(node.value))
            condition = call("bitwise_and", condition, is_here)
    elif op == "put":
        condition, gradient = _without({node.over[0]}, condition, gradient)
        gradient = along("take", gradient, node.args[1], over=node.over[:1])
        return adjoints.add(
            value, condition, gradient, value.axes | node.args[1].axes | set(node.over[1:])
        )
    elif op == "share":
        condition, gradient = _without(over, condition, gradient)
        expected = along("sum", call("multiply", gradient, node), over=over)
        gradient = call("multiply", node, call("subtract", gradient, expected))
    elif op in ("mean", "centre"):
        gradient = call("divide", gradient, reduce(partial(call, "multiply"), map(size, node.over)))
    elif op in ("amax", "amin"):
        is_tie = call("equal", value, node)
        ties = along("sum", call("float", is_tie), over=over)
        gradient = call("multiply", call("divide", gradient, ties), is_tie)
        # A NaN equals nothing, and as in torch it makes the gradient of its whole row NaN.
        condition = call("bitwise_and", condition, call("bitwise_or", is_tie, call("isnan", node)))
    return adjoints.add(value, condition, gradient, value.axes | over)


def _through_rule(adjoints: _Adjoints, node: Expr, condition: Expr, gradient: Expr) -> None:
    """As in a call from Python, a rule gets zeros where the result was not used."""
    for value, rule in gradients_of(node):
        seeds, results = placeholders(rule, node)
        if is_linear(rule, node):  # so it gives zeros there, even if its slope is infinite
            mixed = {axis for each in postorder([rule]) if each.args for axis in each.over}
            holds, seed = _without(mixed, condition, gradient)
        else:
            holds, seed = _without(node.axes, condition, gradient)
            if not holds.uniform:
                holds, seed = TRUE, call("where", holds, seed, constant(0.0))
        part = substitute(rule, dict.fromkeys(seeds, seed) | dict.fromkeys(results, node))
        adjoints.add(value, holds, part, value.axes | rule.axes)


def differentiate(program: Program, seeds: Sequence[tuple[Expr, Expr] | None]) -> dict[str, Expr]:
    """The gradient of each tensor that has one, by name.

    `seeds` has, for each output, the condition under which it has a gradient, and that gradient.
    """
    typer, adjoints = program.typer, _Adjoints(program)
    for output, seed in zip(program.outputs, seeds, strict=True):
        if seed:
            is_real = typer.kind_of(output) < Kind.COMPLEX
            adjoints.add(
                output,
                seed[0],
                call("real", seed[1]) if is_real else seed[1],
                seed[1].axes | output.axes,
            )

    gradients = {}
    for node in reversed(postorder(program.outputs)):
        if not (adjoint := adjoints.take(node)):
            continue
        condition, gradient = adjoint
        if node.op == "tensor":
            gradients[node.name] = typer.lower(call("where", condition, gradient, constant(0.0)))
        elif node.op == "where":
            test, taken, other = node.args
            for branch, holds in ((taken, test), (other, call("bitwise_not", test))):
                adjoints.add(branch, call("bitwise_and", condition, holds), gradient, node.axes)
        elif node.op == "ruled":
            _through_rule(adjoints, node, condition, gradient)
        elif node.over:
            _through_axes(adjoints, node, condition, gradient, program)
        else:
            function = lookup(node.op)
            is_complex = typer.kind_of(node) == Kind.COMPLEX
            rules = (is_complex and function.complex_gradients) or function.gradients
            for arg, rule in zip(node.args, rules, strict=False):
                if rule and adjoints.accepts(arg):
                    test_text, slope = rule if isinstance(rule, Only) else ("", rule)
                    holds = expand(test_text, node.args, out=node) if test_text else TRUE
                    part = expand(slope, node.args, g=gradient, out=node)
                    adjoints.add(arg, call("bitwise_and", condition, holds), part, node.axes)
    return gradients


def differentiable_inputs(program: Program) -> set[str]:
    """The tensors whose gradient is not zero everywhere."""
    return set(differentiate(program, [(TRUE, constant(1.0))] * len(program.outputs)))
