"""Finds when each node of a formula is used, from the rule `uses` of its primitive."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import CONSTANT, TRUE
from opwright.compiler.ir.expr import Expr, dependents, postorder
from opwright.compiler.ir.primitive import Primitive

#: Conditions that attributes alone decide, each with the value that it must have.
Demand = tuple[tuple[Expr, bool], ...]

_Use = TypeVar("_Use")


def _propagated(
    start: Mapping[Expr, _Use],
    nodes: Sequence[Expr],
    through: Callable[[Expr, _Use], Iterable[_Use | None]],
    either: Callable[[_Use, _Use], _Use],
) -> dict[Expr, _Use]:
    """Walk back through `nodes`. `through` gives the use of each argument, or None for no use."""
    found = dict(start)
    for node in filter(found.__contains__, reversed(nodes)):
        for arg, use in zip(node.args, through(node, found[node]), strict=True):
            if use is not None:
                found[arg] = either(found[arg], use) if arg in found else use
    return found


def implies(condition: Expr, test: Expr) -> bool:
    """Whether its `&` and `|` alone show that `test` holds wherever `condition` does."""
    enough = {test}
    for node in postorder([condition], lambda node: node.op not in (fn.AND, fn.OR)):
        if (any if node.op is fn.AND else all)(arg in enough for arg in node.args):
            enough.add(node)
    return condition in enough


def conditions_of_use(
    roots: Sequence[Expr], ops: Container[Primitive], typed: Callable[[Expr], Expr]
) -> Iterator[tuple[Expr, Expr]]:
    """Yield each node of `ops`, from the last, with the exact condition under which it is used."""
    nodes = postorder(roots)
    wanted = dependents(nodes, lambda node: node.op in ops)

    def through(node: Expr, used: Expr) -> Iterator[Expr | None]:
        pairs = zip(node.args, node.op.uses(node, used), strict=True)
        return (typed(use) if arg in wanted else None for arg, use in pairs)

    def either(a: Expr, b: Expr) -> Expr:
        return b if implies(a, b) else a if implies(b, a) else typed(fn.OR(a, b))

    found = _propagated(dict.fromkeys(roots, TRUE), nodes, through, either)
    return ((node, found[node]) for node in reversed(nodes) if node.op in ops)


def _implied(condition: Expr, holds: bool) -> Iterator[tuple[Expr, bool]]:
    if condition.op is (fn.AND if holds else fn.OR):
        for each in condition.args:
            yield from _implied(each, holds)
    elif condition.op is fn.NOT:
        yield from _implied(condition.args[0], not holds)
    elif condition.uniform and condition.op is not CONSTANT:
        yield condition, holds


def shared_demand(first: Demand, second: Demand) -> Demand:
    return tuple(each for each in first if each in second)


def demands_of(
    roots: Sequence[Expr],
    needs_all: Callable[[Expr], bool] | None = None,
    is_mask: Callable[[Expr], bool] | None = None,
) -> dict[Expr, Demand]:
    """Map each node to the conditions on attributes without which no output needs it.

    A kernel that skips work passes `needs_all`, which says whether a node uses its arguments even
    where it is not needed itself. The attributes in a mask then count too. With `is_mask`, one
    side of an `&` is needed only under the attributes of the other.
    """

    def through(node: Expr, own: Demand) -> Iterable[Demand]:
        if node.op is fn.AND and not node.uniform and is_mask and is_mask(node):
            others = reversed(node.args)
            return (tuple(dict.fromkeys([*own, *_implied(other, True)])) for other in others)
        if node.op is not fn.WHERE or not (needs_all or node.args[0].uniform):
            return [() if needs_all and needs_all(node) else own] * len(node.args)
        uses = node.op.uses(node, TRUE)
        return (tuple(dict.fromkeys([*own, *_implied(use, True)])) for use in uses)

    return _propagated(dict.fromkeys(roots, ()), postorder(roots), through, shared_demand)


def reached(
    roots: Sequence[Expr], truth_of: Callable[[Expr], bool | None], ends: Container[Expr] = ()
) -> set[Expr]:
    """Return the nodes that may be used, down to `ends`. `truth_of` gives None if in doubt."""
    found = set(roots)
    for node in reversed(postorder(roots)):
        if node in found and node not in ends:
            truth = truth_of(node.args[0]) if node.op is fn.WHERE else None
            taken = node.args[1:] if truth is None else [node.args[1 if truth else 2]]
            found.update(node.args[:1], taken)
    return found
