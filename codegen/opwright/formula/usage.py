"""Finds when a value of a formula is used."""

from collections.abc import Iterable

from opwright.formula.expr import Expr, call, postorder


def conditions_of_use(outputs: Iterable[Expr]) -> dict[Expr, tuple[Expr, ...]]:
    """For each node, the conditions on attributes that hold wherever it is used."""
    holding: dict[Expr, tuple[Expr, ...]] = dict.fromkeys(outputs, ())
    for node in reversed(postorder(holding)):
        own: list[tuple[Expr, ...]] = [()] * len(node.args)
        if node.op == "where" and (test := node.args[0]).uniform:
            own = [(), (test,), (call("bitwise_not", test),)]
        for arg, more in zip(node.args, own, strict=True):
            here = holding[node] + more
            holding[arg] = tuple(each for each in holding.get(arg, here) if each in here)
    return holding
