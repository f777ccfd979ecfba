"""Chooses the few values that are stored just before the kernels that read them."""

from collections import Counter, defaultdict
from collections.abc import Sequence, Set

from opwright.compiler.forms.gather import SCATTERS, TAKE
from opwright.compiler.forms.reductions import SOFTMAX, Reduction
from opwright.compiler.forms.scan import Running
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
    """Return what several kernels would compute, since they wait for different `stored` values."""
    waits, awaited = dict[Expr, int](), stored - takes
    for node in postorder(roots):
        waits[node] = max((waits[arg] + (arg in awaited) for arg in node.args), default=0)
    turns = defaultdict[tuple[int, bool], list[Expr]](list)
    for value in roots:
        turns[waits[value], False].append(value)
    for node in stored:
        for arg in node.args:
            turns[waits[arg], node in takes].append(arg)
    computed = [postorder(each, stored.__contains__) for each in turns.values()]
    walks = {n: SOFTMAX.total(n) if n.op is SOFTMAX else n for each in computed for n in each}
    times = Counter(walk for each in computed for walk in {walks[node] for node in each})
    return {node for node, walk in walks.items() if times[walk] > 1}


def _reductions(
    roots: Sequence[Expr], repeated: Set[Expr], stored: Set[Expr], short: Set[str]
) -> set[Expr]:
    """Return the reductions among `repeated` that one kernel may compute for all.

    Each kernel must have their terms to the same bits, or `exp` could overflow after a stored
    shift. What an option can skip is not stored, nor an extreme, on which ties are tested.
    """
    demands, found, unsure = demands_of(roots), set[Expr](), set[Expr]()
    for node in (each for each in postorder(roots) if each not in stored):
        is_walk = isinstance(node.op, Reduction) and not {*node.over} <= short
        if not unsure.isdisjoint(node.args) or node.op in SCATTERS or isinstance(node.op, Running):
            unsure.add(node)
        elif is_walk and node.op not in EXTREMES:
            (found if node in repeated and not demands[node] else unsure).add(node)
    return found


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
    """Blocks go along `axes`. A reduction along the `short` ones alone is unrolled, and no walk."""
    nodes = postorder(roots)
    merged = {node for node in nodes if axes_with(Role.REDUCED, node) & axes} - products
    after, takes = dependents(nodes, products.__contains__), _takes(nodes, products) - merged
    stored = merged | products | takes
    reductions = _reductions(roots, _repeated(roots, stored, takes) & after, stored, short)
    walked = {axis for node in reductions for axis in node.over} - short
    return takes | reductions | _factors(nodes, walked, stored | reductions, merged & after)
