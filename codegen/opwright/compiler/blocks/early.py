"""Chooses the few values that are stored just before the kernels that read them."""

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


def _factors(
    nodes: Sequence[Expr], walked: Set[str], stored: Set[Expr], merged: Set[Expr]
) -> set[Expr]:
    """Return what a walk along `walked` computes for its row from `merged` values.

    With no reduction left in that walk, each of a GPU's threads would compute it for one pack.
    """
    of_rows: set[Expr] = set()
    for node in (each for each in nodes if walked.isdisjoint(each.axes)):
        if node in stored or of_rows.issuperset(node.args):
            of_rows.add(node)
    read = {arg for node in nodes if walked & node.axes for arg in node.args}
    return read & of_rows & dependents(nodes, merged.__contains__) - stored


def early_values(
    roots: Sequence[Expr], products: Set[Expr], axes: Set[str], short: Set[str]
) -> set[Expr]:
    """Return such takes and factors, and each reduction that two kernels would compute.

    Blocks go along `axes`, and a reduction along the `short` ones alone is no walk. An extreme is
    left to each kernel, which may test its own values for a tie, and so is what an option can skip.
    """
    nodes, demands = postorder(roots), demands_of(roots)
    merged = {node for node in nodes if axes_with(Role.REDUCED, node) & axes} - products
    after, takes = dependents(nodes, products.__contains__), _takes(nodes, products) - merged
    reductions = {
        node
        for node in _repeated(roots, merged | products, takes) & after
        if isinstance(node.op, Reduction) and node.op not in EXTREMES
        if not ({*node.over} <= short or demands[node])
    }
    walked = {axis for node in reductions for axis in node.over} - short
    early = takes | reductions
    return early | _factors(nodes, walked, early | merged | products, merged & after)
