"""Checks that nothing reads a tensor under `no_need_buffer`, of which autograd keeps no values.

What cannot be told from the spec is left to the runtime. It hands hand-written code the tensors in
`unread` without memory, so that a read raises.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from opwright.compiler.forms.leaves import INPUT
from opwright.diagnostics import Reporter
from opwright.spec.model import Backward, Invocation, Op, Part, Reference

# The position and the name of the argument of which these ops of torch use only shape and dtype.
_SHAPE_ONLY = {
    "*_like": (0, "self"),
    "new_*": (0, "self"),
    "copy": (0, "self"),
    "fill": (0, "self"),
    "zero": (0, "self"),
    "*_as": (1, "other"),
    "to": (1, "other"),
    "_shape_as_tensor": (0, "self"),
    "*avg_pool?d_backward": (1, "self"),
    "*_max_pool?d_backward": (1, "self"),
    "max_pool?d_with_indices_backward": (1, "self"),
    "*_pad?d_backward": (1, "self"),
    "nll_loss*_backward": (1, "self"),
    "gather_backward": (1, "self"),
    "cummaxmin_backward": (1, "input"),
    "masked_select_backward": (1, "input"),
    "to_dense_backward": (1, "input"),
    "native_layer_norm_backward": (6, "bias"),
}
# What these read depends on their other arguments.
_UNDECIDED = ("*conv*_backward*", "*linear_backward*", "matmul_backward", "*_norm*_backward")


def _passed(op: Op, call: Invocation) -> Iterator[tuple[int | str, Reference]]:
    """Yield each such tensor that the call passes whole, after its position or its keyword."""
    keywords = ((name.value, value) for name, value in call.keywords)
    places: list[tuple[int | str, object]] = [*enumerate(call.arguments), *keywords]
    for place, value in places:
        if isinstance(value, Reference) and not value.part and value.name in op.no_need_buffer:
            yield place, value


def _torch_reads(target: str, place: int | str) -> bool | None:
    name = target.removeprefix("aten::").partition(".")[0]
    if any(fnmatchcase(name, each) and place in at for each, at in _SHAPE_ONLY.items()):
        return False
    return None if any(fnmatchcase(name, each) for each in _UNDECIDED) else True


def _entry_reads(op: Op, name: str, entries: Mapping[str, Op]) -> bool | None:
    if formula := op.kernel_owner.formula:
        return name in formula.names(INPUT) | op.tail_sources
    if call := op.invoke:
        passed = _passed(replace(op, no_need_buffer=frozenset({name})), call)
        found = {_call_reads(call, place, entries) for place, _ in passed}
        return True if True in found else None if None in found else False
    assert op.hand_written
    is_passed = Reference(name, op.span) in op.hand_written.param
    # A backward entry that lists the tensor too is guarded itself.
    return None if is_passed and name not in _saved_names(op) else False


def _call_reads(call: Invocation, place: int | str, entries: Mapping[str, Op]) -> bool | None:
    """Return whether the target reads the values of this argument, or None if that is not known."""
    if call.target.value.startswith("aten::"):
        return _torch_reads(call.target.value, place)
    if not call.is_library_op:
        return None
    assert isinstance(place, int)  # `resolve_invoke` has bound the keywords
    target = entries[call.target.value]
    return _entry_reads(target, target.arguments[place].name, entries)


def _saved_names(op: Op) -> frozenset[str]:
    """Return those under `no_need_buffer` that come from the forward. A gradient has values."""
    parts: list[Part] = [*op.forward.arguments, *op.forward.outputs] if op.forward else []
    return op.no_need_buffer & {each.name for each in parts}


def with_unsaved(op: Op, entries: Mapping[str, Op], reporter: Reporter) -> Op:
    """Report each read that the spec shows, and mark the tensors that the runtime must guard."""
    if not (op.forward and op.no_need_buffer and (kernel := op.hand_written)):
        return op
    entry = replace(op, no_need_buffer=_saved_names(op))
    guarded = set(kernel.unread - (op.no_need_buffer - entry.no_need_buffer))
    if not (call := kernel.invoke):
        return replace(op, kernel=replace(kernel, unread=frozenset(guarded)))
    for place, tensor in _passed(entry, call):
        if (reads := _call_reads(call, place, entries)) is None:
            guarded.add(tensor.name)
        elif reads:
            name = tensor.name
            message = f"`{call.target.value}` reads `{name}`, whose values would not be kept"
            hint = f"remove `{name}` from `no_need_buffer`, or pass only `{name}.shape()`"
            reporter.error("conflicting-keys", message, tensor.span, hint)
    return replace(op, kernel=replace(kernel, unread=frozenset(guarded)))


def with_needs_of_next_order(backward: Backward) -> Backward:
    """Keep the values that the backward op's own backward reads, since it gets them from here."""
    entry = backward.op
    if not (entry.no_need_buffer and (below := entry.backward)):
        return backward
    read = {name for gradient in below.gradients for name in gradient.needs}
    kept = {name for name, passed in below.passed_inputs(entry).items() if passed in read}
    gradients = tuple(replace(each, needs=each.needs | kept) for each in backward.gradients)
    return replace(backward, gradients=gradients)
