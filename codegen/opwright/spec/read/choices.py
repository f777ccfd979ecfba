"""Finds the texts that each `str` attribute may take: from `choices`, or else from the formula."""

from collections.abc import Mapping
from dataclasses import replace

from opwright.base.types import Family
from opwright.compiler.checks.choices import compared_texts, unreachable_branch
from opwright.compiler.kernel import FormulaKernel
from opwright.diagnostics import MistakeError
from opwright.spec.model import Argument, Op
from opwright.spec.syntax.fields import Fields


def _with_choices(op: Op, choices: Mapping[str, tuple[str, ...]]) -> Op:
    arguments = (
        replace(each, choices=choices.get(each.name, each.choices)) for each in op.arguments
    )
    return replace(op, arguments=tuple(arguments))


def _defaults(argument: Argument) -> list[str]:
    values = argument.default if isinstance(argument.default, tuple) else (argument.default,)
    return [each for each in values if isinstance(each, str)]


def read_choices(entry: Fields, op: Op) -> Op:
    strings = {each.name: each for each in op.arguments if each.type.family is Family.STRING}
    given, choices = entry.pairs("choices", strings, "`choices`, which lists `str` attributes"), {}
    for name in filter(strings.__contains__, given.keys):
        texts = choices[name] = tuple(dict.fromkeys(each.value for each in given.texts(name)))
        span = given.nodes[name].span
        if not texts:
            hint = "list the texts that it may take, or remove it"
            raise MistakeError("wrong-shape", f"`{name}` has no choices", span, hint)
        for default in (each for each in _defaults(strings[name]) if each not in texts):
            message = f"the default of `{name}`, `{default}`, is not among its choices"
            raise MistakeError("bad-default", message, span, "list it, or change the default")
    return _with_choices(op, choices)


def _forward_arguments(op: Op, forward: Op | None) -> dict[str, Argument]:
    """Map the names in a backward entry to the forward's arguments."""
    if not (op.forward and forward):
        return {}
    pairs = zip(op.forward.arguments, forward.arguments, strict=False)
    return {written.name: own for written, own in pairs}


def with_forward_choices(op: Op, forward: Op | None) -> Op:
    """A backward entry gets whatever texts its forward accepts."""
    own = _forward_arguments(op, forward)
    return _with_choices(op, {name: each.choices for name, each in own.items() if each.choices})


def with_implied_choices(op: Op, kernel: FormulaKernel, forward: Op | None) -> Op:
    """An attribute that the formula tests accepts its default, and the texts in those tests."""
    if forward and not forward.formula:
        return op  # a hand-written kernel decides what it accepts
    origins, choices = _forward_arguments(op, forward), {}
    formulas = list(kernel.formulas.values())
    roots = [root for each in formulas for root in each.outputs]
    tested = [*roots, *(each.condition for formula in formulas for each in formula.requirements)]
    for argument in op.arguments:
        name, origin = argument.name, origins.get(argument.name, argument)
        if argument.choices or not (texts := compared_texts(tested, name)):
            continue
        declared = op.over_lists.passable[name] if op.over_lists else origin
        accepted = choices[name] = tuple(dict.fromkeys([*_defaults(declared), *texts]))
        if node := unreachable_branch(roots, name, [*accepted, *[None] * origin.optional]):
            spans = (each.spans[node] for each in formulas if node in each.spans)
            message = f"`{name}` accepts only {', '.join(accepted)}, so no call takes this branch"
            hint = (
                f"list all its texts beside the `args` of `{(forward or op).name}`, "
                f"as in `choices : {{{name} : [{', '.join(accepted)}, other]}}`"
            )
            raise MistakeError("missing-key", message, next(spans, argument.span), hint)
    return _with_choices(op, choices)
