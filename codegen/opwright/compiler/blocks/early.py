"""Chooses the few values of a block that a kernel of their own stores, just before their readers."""

from collections import Counter, defaultdict
from collections.abc import Sequence, Set

from opwright.compiler.forms.gather import TAKE
from opwright.compiler.forms.reductions import SOFTMAX, Reduction
from opwright.compiler.ir.expr import Expr, dependents, postorder
from opwright.compiler.ir.primitive import Role, axes_with
from opwright.compiler.passes.ties import EXTREMES
from opwright.compiler.passes.usage import demands_of


def _takes(nodes: Sequence[Expr], products: Set[Expr]) -> set[Expr]:
    """Return the elements that are taken from a product on which a later product waits.

    A kernel that takes from a block cannot overwrite it with that later operand, as the gradient
    of a loss would its logits.
    """
    read = products & {*postorder(arg for each in products for arg in each.args)}
    after = dependents(nodes, read.__contains__)
    return {n for n in after if n.op is TAKE and n.args[0] in after and n.axes < n.args[0].axes}


def _repeated(roots: Sequence[Expr], stored: Set[Expr], takes: Set[Expr]) -> set[Expr]:
    """Return what is computed for values that wait for different numbers of `stored` ones."""
    waits: dict[Expr, int] = {}
    for node in postorder(roots):
        waits[node] = max((waits[arg] + (arg in stored) for arg in node.args), default=0)
    turns = defaultdict[tuple[int, bool], list[Expr]](list)
    for value in roots:
        turns[waits[value], False].append(value)
    for node in stored | takes:
        for arg in node.args:
            turns[waits[arg], node in takes].append(arg)
    computed = [postorder(each, (stored | takes).__contains__) for each in turns.values()]
    walks = {n: SOFTMAX.total(n) if n.op is SOFTMAX else n for each in computed for n in each}
    times = Counter(walk for each in computed for walk in {walks[node] for node in each})
    return {node for node, walk in walks.items() if times[walk] > 1}


def early_values(
    roots: Sequence[Expr], products: Set[Expr], axes: Set[str], short: Set[str]
) -> set[Expr]:
    """Return such takes, and each reduction for which two kernels would walk the same rows.

    Blocks go along `axes`, and a reduction along the `short` ones alone is no walk. An extreme is
    left to each kernel, which may test its own values for a tie, and so is what an option can skip.
    """
    nodes = postorder(roots)
    merged = {node for node in nodes if axes_with(Role.REDUCED, node) & axes}
    takes = _takes(nodes, products) - merged
    repeated = _repeated(roots, merged | products, takes)
    demands = demands_of(roots)
    return takes | {
        node
        for node in repeated & dependents(nodes, products.__contains__)
        if isinstance(node.op, Reduction) and node.op not in EXTREMES
        if not ({*node.over} <= short or demands[node])
    }
