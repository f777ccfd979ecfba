"""Gives a backward entry with no `infer_meta` the one that its forward implies."""

from collections.abc import Mapping
from dataclasses import replace

from opwright.axes.model import ABSENT, ELLIPSIS, Axes, Conditional, Pattern, Size, Test, axis_names
from opwright.axes.sizes import Term, add_size, equations, names_in, substituted
from opwright.axes.syntax import AxesError
from opwright.diagnostics import MistakeError
from opwright.spec.model import Backward, InferMeta, Op, Reference
from opwright.spec.read.infer_meta import check_axes, list_counts
from opwright.spec.syntax.sizes import size_attributes


def counterparts(op: Op, backward: Backward) -> dict[str, str]:
    """For each tensor of the backward op, return the forward's that has its shape and dtype."""
    found = {
        each.name: (op.arguments if origin.of == "input" else op.outputs)[origin.index].name
        for each, origin in backward.sources
        if each.is_tensor
    }
    gradients = zip(backward.op.outputs, backward.gradients, strict=True)
    return found | {each.name: op.arguments[gradient.input].name for each, gradient in gradients}


def gradient_tails(op: Op, backward: Backward) -> dict[str, str]:
    """A tail that passes to an output unchanged gets the tail of that output's gradient."""
    tails, others = op.infer_meta.tails if op.infer_meta else {}, counterparts(op, backward)
    seeds = {tails.get(others[name]): name for name in backward.taken("output_grad")}
    outputs = backward.op.outputs_by_name
    return {name: seeds[others[name]] for name in outputs if others[name] in seeds}


def forward_patterns(op: Op) -> dict[str, Pattern] | None:
    tensors, outputs = [each.name for each in op.tensors], [each.name for each in op.outputs]
    if op.is_elementwise:
        return dict.fromkeys([*tensors, *outputs], Pattern((ELLIPSIS,)))
    if not (axes := op.infer_meta and op.infer_meta.axes):
        return None
    inputs = dict(zip(tensors, axes.inputs, strict=False))
    return inputs | dict(zip(outputs, axes.outputs, strict=True))


def _dtypes(op: Op, backward: Backward) -> dict[str, tuple[str, ...]]:
    declared = dict(op.infer_meta.dtypes if op.infer_meta else {})
    for program in op.formula.differentiable_programs.values() if op.formula else ():
        pairs = zip(op.outputs, program.stored, strict=True)
        declared.update({output.name: (word,) for output, word in pairs if word})
    passed, own = backward.passed_inputs(op), {each.name for each in op.arguments}
    outputs = {output.name for output in backward.op.outputs}
    dtypes: dict[str, tuple[str, ...]] = {}
    for name, counterpart in counterparts(op, backward).items():
        words = declared.get(counterpart, ())
        is_known = all(word in passed or word not in own for word in words)
        if name in outputs and counterpart in passed:
            if not op.passable[counterpart].type.is_list:
                dtypes[name] = (passed[counterpart],)
        elif words and is_known and (name not in outputs or len(words) == 1):
            dtypes[name] = tuple(passed.get(word, word) for word in words)
    return dtypes


def _inherited_sizes(op: Op, backward: Backward, axes: Axes) -> dict[str, Term]:
    """Return those of the forward's sizes that follow from the arguments of the backward op."""
    passed = backward.passed_inputs(op)
    attributes = {name: passed[name] for name in size_attributes(op) if name in passed}
    stated = equations(op.infer_meta.sizes if op.infer_meta else {})
    known, sizes = {*axis_names(axes.inputs), *attributes}, dict[str, Term]()
    for axis, term in stated * len(stated):
        if known >= names_in(term):
            add_size(sizes, axis, substituted(term, lambda name: attributes.get(name, name)))
            known.add(axis)
    return sizes


def _from_axes(
    op: Op, backward: Backward, patterns: Mapping[str, Pattern], may_be_none: bool = True
) -> InferMeta | None:
    entry, passed = backward.op, backward.passed_inputs(op)
    others = counterparts(op, backward)

    def dims(name: str) -> Pattern:
        return patterns[others[name]].testing(passed)

    def gradient(name: str) -> Pattern:
        given = passed.get(others[name])
        if given and entry.passable[given].optional and may_be_none:
            return Pattern((Conditional(Test(given, None), Pattern((ABSENT,)), dims(name)),))
        return dims(name)

    try:
        inputs = tuple(dims(tensor.name) for tensor in entry.tensors)
        axes = Axes(inputs, tuple(gradient(output.name) for output in entry.outputs))
        check_axes(axes, entry, sizes := _inherited_sizes(op, backward, axes))
        dtypes, tails = _dtypes(op, backward), gradient_tails(op, backward)
        return InferMeta(axes, counts=list_counts(entry), dtypes=dtypes, sizes=sizes, tails=tails)
    except (KeyError, AxesError, MistakeError):  # it lacks an argument that the shapes depend on
        return None


def axes_for_formula(op: Op, backward: Backward) -> InferMeta | None:
    """None unless the forward op has axes, which depend on no test and occur once in a tensor."""
    patterns = forward_patterns(op) if op.infer_meta else None
    if not patterns or any(isinstance(i, Conditional) for p in patterns.values() for i in p.items):
        return None
    rule = _from_axes(op, backward, patterns, may_be_none=False)
    own = rule.axes.patterns if rule and rule.axes else ()
    return None if any(len(set(each.axes)) < len(each.axes) for each in own) else rule


def _is_suffix(part: Pattern, whole: Pattern) -> bool:
    """Whether torch's broadcasting lines up each dim of `part` with the same dim of `whole`.

    For `n` and `n n`, nothing says which dim that is.
    """
    pairs = zip(reversed(part.items), reversed(whole.items), strict=False)
    fits = all(own == other or (own == Size((1,)) and other != ELLIPSIS) for own, other in pairs)
    repeats = any(
        whole.axes.count(axis) > part.axes.count(axis) for axis in part.axes if not axis.isdigit()
    )
    return fits and not repeats and len(part.items) <= len(whole.items)


def broadcasts_by_position(op: Op, backward: Backward) -> bool:
    """Whether the forward's axes let each tensor of the entry broadcast to each gradient taken."""
    patterns, others = forward_patterns(op) or {}, counterparts(op, backward)
    seeds = [patterns[others[name]] for name in backward.taken("output_grad")]
    return all(_is_suffix(patterns[name], seed) for name in others.values() for seed in seeds)


def _model_of(op: Op, backward: Backward, position: int) -> str | None:
    """An argument of the backward op that has the shape of the forward's at `position`."""
    name = op.arguments[position].name
    if passed := backward.passed_inputs(op).get(name):
        return passed
    rule = op.infer_meta
    if rule and rule.func == "UnchangedInferMeta" and rule.param[0] == Reference(name, op.span):
        return next(iter(backward.taken("output_grad")))
    return None


def _from_inputs(op: Op, backward: Backward) -> InferMeta | None:
    models = [_model_of(op, backward, each.input) for each in backward.gradients]
    param = tuple(Reference(name, backward.op.span) for name in models if name)
    return InferMeta(param=param) if len(param) == len(models) else None


def with_implied_shapes(op: Op, backward: Backward) -> Backward:
    entry = backward.op
    if entry.infer_meta or not entry.needs_infer_meta:
        return backward
    patterns = forward_patterns(op)
    implied = (patterns and _from_axes(op, backward, patterns)) or _from_inputs(op, backward)
    return replace(backward, op=replace(entry, infer_meta=implied))
