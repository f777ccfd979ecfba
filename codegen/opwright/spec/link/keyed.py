"""A formula that draws random numbers is read as its keyed op, which takes the key as a tensor.

The op that the entry declares only draws that key, and calls the keyed op.
"""

from dataclasses import replace

from opwright.axes.model import ELLIPSIS, Axes, Pattern
from opwright.base.names import KEY, keyed_name
from opwright.base.types import TENSOR, Family, Type
from opwright.diagnostics import MistakeError, Span
from opwright.spec.model import Argument, HandWritten, InferMeta, Op


def _check(op: Op, span: Span) -> None:
    if op.is_backward:
        message = "a backward formula cannot draw random numbers"
        hint = (
            "for the forward's numbers, give the forward `backward : auto`; "
            "for new ones, `invoke` an op that draws them"
        )
        raise MistakeError("formula-type", message, span, hint)
    if op.collective:
        message, hint = "a collective cannot draw random numbers", "draw them in another op"
        raise MistakeError("conflicting-keys", message, span, hint)


def _with_argument(op: Op, type_: Type) -> Op:
    return replace(op, arguments=(*op.arguments, Argument(KEY, type_, op.span)))


def taking_key(op: Op, span: Span) -> Op:
    """Give an op whose formula draws a last argument, the key. Each position of lists has one."""
    _check(op, span)
    patterns = ((Pattern((ELLIPSIS,)),) * len(parts) for parts in (op.tensors, op.outputs))
    rule = op.infer_meta or InferMeta(Axes(*patterns))
    assert rule.axes
    axes = Axes((*rule.axes.inputs[: len(op.tensors)], Pattern(())), rule.axes.outputs)
    return replace(
        _with_argument(op, TENSOR),
        infer_meta=replace(rule, axes=axes, dtypes={**rule.dtypes, KEY: ("int64",)}),
        over_lists=op.over_lists and _with_argument(op.over_lists, Type.of(Family.TENSOR, True)),
    )


def renamed(op: Op) -> Op:
    """Return the keyed op under its own name. Its callers have the entry's arguments."""
    if not op.takes_key:
        return op

    def private(each: Op) -> Op:
        domains = {**each.testing.domains, KEY: (0, 2**62)}
        testing = replace(each.testing, reference=None, domains=domains)
        return replace(each, name=keyed_name(op.name), public=False, testing=testing, flops=None)

    return replace(private(op), over_lists=op.over_lists and private(op.over_lists))


def declared(entry: Op, keyed: Op) -> Op:
    """Return the op that `entry` declares. Autocast and the backward are its keyed op's."""
    entry = entry.over_lists or entry
    return replace(
        entry,
        arguments=entry.arguments[:-1],
        outputs=keyed.outputs,
        intermediates=keyed.intermediates,
        traits=keyed.traits,
        unpacked=keyed.unpacked,
        kernel=HandWritten(),
        infer_meta=None,
        spmd_rule=None,
        autocast="off",
        backward_name=None,
        keyed=keyed,
    )
