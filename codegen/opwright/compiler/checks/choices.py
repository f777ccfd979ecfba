"""The texts that a formula tells apart in a `str` attribute."""

from collections.abc import Collection, Iterable, Sequence

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import CONSTANT, MATCHES, PRESENT
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.passes.usage import reached


class _Other:
    """Stands for any text that the formula does not compare with."""


#: A text, or None for an optional attribute that is absent.
Choice = str | None | _Other


def compared_texts(roots: Iterable[Expr], name: str) -> list[str]:
    return [node.text for node in postorder(roots) if node.op is MATCHES and node.name == name]


def _truth(node: Expr, args: Sequence[bool | None], name: str, choice: Choice) -> bool | None:
    if node.op in (MATCHES, PRESENT) and node.name == name:
        return choice == node.text if node.op is MATCHES else choice is not None
    if node.op is CONSTANT and isinstance(node.value, bool):
        return node.value
    if node.op is fn.BOOL:
        return args[0]
    if node.op in (fn.LOGICAL_NOT, fn.NOT):
        return None if args[0] is None else not args[0]
    if node.op is fn.WHERE:
        return None if args[0] is None else args[1] if args[0] else args[2]
    if node.op in (fn.LOGICAL_AND, fn.AND):
        return False if False in args else None if None in args else True
    if node.op in (fn.LOGICAL_OR, fn.OR):
        return True if True in args else None if None in args else False
    return None


def truths(roots: Iterable[Expr], name: str, choice: Choice) -> dict[Expr, bool | None]:
    """Map each node to its truth when `name` is `choice`, or to None if that does not decide it."""
    found: dict[Expr, bool | None] = {}
    for node in postorder(roots):
        found[node] = _truth(node, [found[arg] for arg in node.args], name, choice)
    return found


def _outcomes(roots: Sequence[Expr], name: str, choice: Choice) -> set[tuple[Expr, bool]]:
    """Return each `where` and each test of a text that is reached, with the way it may go."""
    truth, outcomes = truths(roots, name, choice), set[tuple[Expr, bool]]()
    for node in reached(roots, truth.get):
        if node.op is fn.WHERE:
            known = truth[node.args[0]]
            outcomes.update((node, side) for side in ([True, False] if known is None else [known]))
        if node.op is MATCHES and node.name == name:
            outcomes.add((node, bool(truth[node])))
    return outcomes


def unreachable_branch(
    roots: Sequence[Expr], name: str, accepted: Collection[str | None]
) -> Expr | None:
    """Return a node with an outcome that only a text outside `accepted` leads to."""
    lost = _outcomes(roots, name, _Other()).difference(
        *(_outcomes(roots, name, choice) for choice in accepted)
    )
    nodes = {node for node, _ in lost}
    return next(filter(nodes.__contains__, reversed(postorder(roots))), None)
