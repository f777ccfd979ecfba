"""The values whose gradient comes from the backward entry of an op that a formula calls.

Only the differentiator sees these nodes. Kernels are made from graphs without them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.leaves import TRUE, ZERO, Leaf
from opwright.compiler.forms.linearity import is_linear_in
from opwright.compiler.forms.reductions import CENTRE
from opwright.compiler.ir.expr import Expr, Kind, interned, postorder, substitute
from opwright.compiler.ir.primitive import Elementwise, Primitive

if TYPE_CHECKING:
    from opwright.compiler.passes.derive import Adjoints
    from opwright.compiler.passes.types import Typer


class _Ruled(Elementwise):
    """Its arguments are the value, and then each input of the call with the input's gradient.

    `name` tells the call from all others, and `text` is the op that is called.
    """

    name = "ruled"

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return args[0].axes

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        kind = typer.kind_of(args[0])
        return typer.record(node.with_args(args), kind) if kind >= Kind.FLOATING else args[0]

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        """As in a call from Python, a rule gets zeros where the result was not used."""
        for value, rule in gradients_of(node):
            seeds, results = _placeholders(rule, node)
            if is_linear(rule, node):  # so it gives zeros there, even if its slope is infinite
                mixed = {axis for each in postorder([rule]) if each.args for axis in each.over}
                holds, seed = fn.split_condition(mixed, condition, gradient)
            else:
                holds, seed = fn.split_condition(node.axes, condition, gradient)
                if not holds.uniform:
                    holds, seed = TRUE, fn.WHERE(holds, seed, ZERO)
            part = substitute(rule, dict.fromkeys(seeds, seed) | dict.fromkeys(results, node))
            adjoints.add(value, holds, part, value.axes | rule.axes)

    parse = linear_in = on_shards = lower = to_torch = Primitive.never


def _placeholder(name: str) -> Leaf:
    return Leaf(name, lambda _, typer: max(typer.kind, Kind.FLOATING), varies=True)


RULED = _Ruled()
#: In a rule, these stand for the gradient of the call that they name, and for its value.
SEED, RESULT = _placeholder("seed"), _placeholder("result")
#: A gradient that no formula gives. If its `text` has a reason, it is an error to need it.
UNKNOWN = _placeholder("unknown")


def placeholder(op: Primitive, site: str, value: Expr) -> Expr:
    return interned(op, name=site, over=tuple(sorted(value.axes)))


def ruled(value: Expr, site: str, op: str, gradients: Iterable[tuple[Expr, Expr]]) -> Expr:
    return interned(RULED, (value, *chain(*gradients)), name=site, text=op)


def gradients_of(node: Expr) -> Iterator[tuple[Expr, Expr]]:
    return zip(node.args[1::2], node.args[2::2], strict=True)


def _placeholders(rule: Expr, node: Expr) -> tuple[list[Expr], list[Expr]]:
    own = [each for each in postorder([rule]) if each.name == node.name]
    return [each for each in own if each.op is SEED], [each for each in own if each.op is RESULT]


def is_linear(rule: Expr, node: Expr) -> bool:
    """Whether one of the rules of `node` is linear in the gradient. One that clips it is not."""
    seeds = set(_placeholders(rule, node)[0])
    return rule.op is UNKNOWN or is_linear_in(plain(rule), seeds, also={CAST, CENTRE})


def plain_nodes(roots: Iterable[Expr]) -> Mapping[Expr, Expr]:
    """Map each node to the same without any rules."""
    new: dict[Expr, Expr] = {}
    for node in postorder(roots):
        args = [new[arg] for arg in node.args]
        new[node] = args[0] if node.op is RULED else node.with_args(args)
    return new


def plain(root: Expr) -> Expr:
    return plain_nodes([root])[root]
