"""Reads `mutates`, and gives each written argument an output for its new value."""

from dataclasses import replace

from opwright.base.names import unused_name
from opwright.diagnostics import Reporter
from opwright.formula.derive import differentiate
from opwright.formula.expr import TRUE, constant
from opwright.spec.model import Op, Output
from opwright.spec.syntax.fields import Fields, known_names

_CONFLICTS = {
    "inplace": "list that argument under `mutates` too, and drop its output",
    "view": "remove one",
    "autocast": "autocast would hand the kernel a copy; remove it",
    "forward": "a backward op must leave its arguments as they are",
}


def read_mutates(entry: Fields, op: Op, reporter: Reporter) -> Op:
    names, tensors = entry.texts("mutates"), op.tensors_by_name
    listed = known_names(names, tensors, "a tensor argument of this op", reporter)
    for key, hint in _CONFLICTS.items() if listed else ():
        if key in entry:
            message = f"`{key}` cannot be combined with `mutates`"
            reporter.error("conflicting-keys", message, entry.keys[key].span, hint)
    written = [each for each in op.tensors if each.name in listed]
    taken, outputs = {*op.passable, *op.outputs_by_name}, []
    for each in written:
        taken.add(name := unused_name(f"new_{each.name}", taken))
        outputs.append(Output(name, each.type, each.span, optional=each.optional))
    if not written:
        return op
    if (backward := op.backward_name) and not op.outputs:
        message = f"`{op.name}` has no output, and no gradient flows through what it writes"
        reporter.error("bad-backward", message, backward.span, "remove `backward`")
    return replace(
        op,
        outputs=(*op.outputs, *outputs),
        inplace={new.name: old.name for new, old in zip(outputs, written, strict=True)},
        views={},
        mutates=tuple(each.name for each in written),
    )


def _has_gradient(op: Op, output: Output) -> bool:
    """Whether the new value of a written argument may vary with a tensor that is only read."""
    if op.backward_name and op.backward_name.value != "auto":
        return False  # that entry has the whole gradient
    if not op.formula:
        return True
    seeds = [(TRUE, constant(1.0)) if each is output else None for each in op.outputs]
    programs = op.formula.differentiable_programs.values()
    return any(differentiate(each, seeds).keys() - set(op.mutates) for each in programs)


def with_state(op: Op) -> Op:
    """Mark what the op writes with no gradient, such as a running mean."""
    new = op.outputs[len(op.declared_outputs) :]
    state = {each.name for each in new if not _has_gradient(op, each)}
    return replace(op, intermediates=op.intermediates | state)
