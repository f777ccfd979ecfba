"""The texts that a formula tells apart in a `str` attribute."""

from collections.abc import Collection, Iterable, Sequence

from opwright.formula.expr import Expr, postorder


class _Other:
    """Stands for any text that the formula does not compare with."""


#: A text, or None for an optional attribute that is absent.
Choice = str | None | _Other


def compared_texts(roots: Iterable[Expr], name: str) -> list[str]:
    return [node.text for node in postorder(roots) if node.op == "matches" and node.name == name]


def _truth(node: Expr, args: Sequence[bool | None], name: str, choice: Choice) -> bool | None:
    if node.op in ("matches", "present") and node.name == name:
        return choice == node.text if node.op == "matches" else choice is not None
    if node.op == "constant" and isinstance(node.value, bool):
        return node.value
    if node.op == "bool":
        return args[0]
    if node.op in ("logical_not", "bitwise_not"):
        return None if args[0] is None else not args[0]
    if node.op == "where":
        return None if args[0] is None else args[1] if args[0] else args[2]
    if node.op in ("logical_and", "bitwise_and"):
        return False if False in args else None if None in args else True
    if node.op in ("logical_or", "bitwise_or"):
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
    truth, reached, outcomes = truths(roots, name, choice), set(roots), set[tuple[Expr, bool]]()
    for node in filter(reached.__contains__, reversed(truth)):
        if node.op == "where":
            test, taken, other = node.args
            sides = [True, False] if (known := truth[test]) is None else [known]
            outcomes.update((node, side) for side in sides)
            reached.update([test, *(taken if side else other for side in sides)])
        else:
            reached.update(node.args)
        if node.op == "matches" and node.name == name:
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
