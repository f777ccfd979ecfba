"""Reads `mutates` and `state`, and gives each written argument an output for its new value."""

from collections.abc import Set
from dataclasses import replace

from opwright.axes.model import Pattern
from opwright.axes.syntax import AxesError
from opwright.base.names import unused_name
from opwright.compiler.forms.leaves import INPUT, TRUE, constant
from opwright.compiler.ir.expr import leaf_names
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.passes.derive import differentiate
from opwright.diagnostics import Reporter
from opwright.spec.model import InferMeta, Op, Output
from opwright.spec.syntax.fields import Fields, known_names
from opwright.spec.syntax.yaml_tree import Map

_CONFLICTS = {
    "inplace": "list that argument under `mutates` too, and drop its output",
    "view": "remove one",
    "autocast": "autocast would hand the kernel a copy; remove it",
    "forward": "a backward op must leave its arguments as they are",
}


def _declared_state(entry: Fields, op: Op, written: Set[str], reporter: Reporter) -> Set[str]:
    """Only an op whose code nobody can see needs to say which of its writes have no gradient."""
    names, kernel = entry.texts("state"), entry.nodes.get("kernel")
    is_formula = isinstance(kernel, Map) and "expr" in kernel.keys
    if names and (is_formula or ("invoke" in entry and not op.backward_name)):
        message = "the code of this op decides which of its writes have a gradient"
        hint = "remove `state`, and compute that value from detached tensors, as in `detach(x)`"
        reporter.error("conflicting-keys", message, entry.keys["state"].span, hint)
    return known_names(names, written, "an argument under `mutates`", reporter)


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
    state = _declared_state(entry, op, listed, reporter)
    if not written:
        return op
    if (backward := op.backward_name) and not op.outputs:
        message = f"`{op.name}` has no output, and no gradient flows through what it writes"
        reporter.error("bad-backward", message, backward.span, "remove `backward`")
    inplace = {new.name: old.name for new, old in zip(outputs, written, strict=True)}
    return replace(
        op,
        outputs=(*op.outputs, *outputs),
        inplace=inplace,
        intermediates=op.intermediates | {new for new, old in inplace.items() if old in state},
        views={},
        mutates=tuple(each.name for each in written),
    )


def _tail_source(name: str, read: set[str], patterns: dict[str, Pattern], op: Op) -> str | None:
    """Return the argument whose tail the written argument `name` gets, or None if that is unclear.

    `read` has the tensors that its new value is computed from.
    """
    own = patterns[name]
    sharing = [
        other
        for other, pattern in patterns.items()
        if pattern.tail == own.tail and (other in read or other not in op.mutates)
    ]
    if name in read or not sharing:
        return name
    alike = [other for other in sharing if patterns[other].items[:-1] == own.items[:-1]]
    if len(alike) > 1:
        alike = [other for other in alike if other in read]
    return alike[0] if len(alike) == 1 and alike[0] not in op.mutates else None


def with_buffer_tails(kernel: FormulaKernel, rule: InferMeta, op: Op) -> InferMeta:
    """A written argument whose old value is not read gets its tail as an output would."""
    assert rule.axes
    patterns = dict(zip(op.tensors_by_name, rule.axes.inputs, strict=False))
    tails = dict(rule.tails)
    for index, name in enumerate(op.mutates, len(op.declared_outputs)):
        if not (tail := patterns[name].tail):
            continue
        values = tuple(formula.outputs[index] for formula in kernel.formulas.values())
        source = _tail_source(name, leaf_names(values, INPUT), patterns, op)
        # A backward takes the gradient of a tail from one output only.
        if source is None or (op.backward_name and source != name and source in tails.values()):
            hint = (
                f"to fill it, give `+{tail}` and the same dims to exactly one argument that is "
                f"only read; to leave it as it is, rename it, as in `+{name}_{tail}`"
            )
            raise AxesError(f"it is not clear whose tail `{name}` gets", hint, patterns[name].where)
        tails[op.outputs[index].name] = source
    return replace(rule, tails=tails)


def _has_gradient(op: Op, output: Output) -> bool:
    """Whether the new value of a written argument may vary with a tensor that is only read."""
    if not op.formula:
        return True
    seeds = [(TRUE, constant(1.0)) if each is output else None for each in op.outputs]
    programs = op.formula.differentiable_programs.values()
    return any(differentiate(each, seeds).keys() - set(op.mutates) for each in programs)


def with_state(op: Op) -> Op:
    """Mark what a formula writes with no gradient, such as a running mean of `detach(x)`."""
    new = op.outputs[len(op.declared_outputs) :]
    state = {each.name for each in new if not _has_gradient(op, each)}
    return replace(op, intermediates=op.intermediates | state)
