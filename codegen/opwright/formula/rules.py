"""Marks the values whose gradient comes from the backward entry of an op that a formula calls.

Only the differentiator sees these nodes. Kernels are made from graphs without them.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from opwright.formula.expr import Expr, named, postorder
from opwright.formula.linearity import is_linear_in
from opwright.formula.syntax.scope import Formula


def seed(site: str, axes: Iterable[str]) -> Expr:
    """Stand for the gradient of the value that the call at `site` gives."""
    return named("seed", name=site, over=tuple(sorted(axes)))


def result(site: str, axes: Iterable[str]) -> Expr:
    """Stand for that value itself, which cannot be an argument of its own node."""
    return named("result", name=site, over=tuple(sorted(axes)))


def unknown(reason: str) -> Expr:
    """Stand for a gradient that no formula gives. A `reason` makes it an error to need it."""
    return named("unknown", text=reason)


def ruled(value: Expr, site: str, op: str, gradients: Iterable[tuple[Expr, Expr]]) -> Expr:
    """Return `value`, from a call of `op`. `gradients` pairs each input with its gradient."""
    return named("ruled", value, *(node for pair in gradients for node in pair), name=site, text=op)


def gradients_of(node: Expr) -> Iterator[tuple[Expr, Expr]]:
    return zip(node.args[1::2], node.args[2::2], strict=True)


def placeholders(rule: Expr, node: Expr) -> tuple[list[Expr], list[Expr]]:
    """Return the leaves of `rule` that stand for the gradient of `node`, and for its value."""
    leaves = [each for each in postorder([rule]) if each.name == node.name]
    return [n for n in leaves if n.op == "seed"], [n for n in leaves if n.op == "result"]


def is_linear(rule: Expr, node: Expr) -> bool:
    """Whether one of the rules of `node` is linear in the gradient. One that clips it is not."""
    return rule.op == "unknown" or is_linear_in(plain(rule), set(placeholders(rule, node)[0]))


def _plain_nodes(roots: Iterable[Expr]) -> Mapping[Expr, Expr]:
    new: dict[Expr, Expr] = {}
    for node in postorder(roots):
        args = [new[arg] for arg in node.args]
        new[node] = args[0] if node.op == "ruled" else node.with_args(args)
    return new


def plain(root: Expr) -> Expr:
    return _plain_nodes([root])[root]


def without_rules(formula: Formula) -> Formula:
    new = _plain_nodes([*formula.outputs, *formula.names])
    names = {new[node]: name for node, name in formula.names.items() if new[node].args}
    return replace(formula, outputs=tuple(new[each] for each in formula.outputs), names=names)
