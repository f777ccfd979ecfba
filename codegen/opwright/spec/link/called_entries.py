"""What a derived backward needs to know of the backward entries of the ops that it has inlined."""

from collections.abc import Iterable, Mapping, Sequence

from opwright.axes.model import ELLIPSIS
from opwright.compiler.checks.requirements import Covering, broadcast_leaves
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.forms.rules import RULED, UNKNOWN, gradients_of, is_linear, plain
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.passes.lower import Program
from opwright.diagnostics import MistakeError, Span
from opwright.spec.model import Op

_WAYS_OUT = (
    "pass `backward=auto` in that call to differentiate the callee's formula, "
    "or give `{}` a backward entry of its own"
)


def known_gradients(
    op: Op, inputs: Sequence[int], found: Iterable[Mapping[str, Expr]], span: Span
) -> list[int]:
    """Drop the inputs for which a callee's entry has no gradient. Asking for one then raises."""
    lacking: set[str] = set()
    for name, gradient in (pair for gradients in found for pair in gradients.items()):
        for node in (each for each in postorder([plain(gradient)]) if each.op is UNKNOWN):
            if node.text:
                message = f"{node.text}, so `auto` cannot inline it"
                raise MistakeError("bad-backward", message, span, _WAYS_OUT.format(op.name))
            lacking.add(name)
    if not (known := [index for index in inputs if op.arguments[index].name not in lacking]):
        message = "the backward entries of the ops that it calls leave no input with a gradient"
        raise MistakeError("bad-backward", message, span, _WAYS_OUT.format(op.name))
    return known


def coverings_of_rules(op: Op, programs: Iterable[Program], span: Span) -> tuple[Covering, ...]:
    """An entry that is not linear, as one that clips, must get the whole gradient of each element.

    A kernel has only a part of that gradient if the element is broadcast afterwards.
    """
    assert op.formula
    frame, found = op.formula.frame, list[Covering]()
    every = [each.name for each in op.tensors if ELLIPSIS in frame.inputs[each.name]]
    nodes = postorder(root for program in programs for root in program.outputs)
    calls = [node for node in nodes if node.op is RULED]
    for node in calls:
        if all(is_linear(rule, node) for _, rule in gradients_of(node)):
            continue
        what = f"the backward entry of `{node.text}` is not linear in the gradient"
        site = node.name.rpartition(".")[0]
        if any(each.name != node.name and each.name.rpartition(".")[0] == site for each in calls):
            message = f"{what}, so it cannot be inlined for several outputs"
            raise MistakeError("bad-backward", message, span, _WAYS_OUT.format(op.name))
        leaves = broadcast_leaves(plain(node))
        own = sorted({leaf.name for leaf in leaves if leaf.op is INPUT})
        if own and (others := tuple(name for name in every if name not in own)):
            message = f"{what}, so its result may not be broadcast"
            found.append(Covering(tuple(own), others, message))
    return tuple(dict.fromkeys(found))
