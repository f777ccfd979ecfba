"""Reads `infer_meta.spmd_rule`."""

from collections.abc import Sequence
from inspect import Parameter
from typing import get_origin

from opwright.base.types import Family
from opwright.diagnostics import suggest
from opwright.spec.model import Argument, Op
from opwright.spec.read.definitions import Sources
from opwright.spec.syntax.fields import Fields
from opwright.spmd.builtins import RULES
from opwright.spmd.registration import parameters_of

REPLICATED = "ReplicatedInferSpmd"
INVOKED = "invoked"

# What can fill a built-in's parameter, by its annotation.
_FILLED_BY = {
    bool: (Family.BOOL,),
    int: (Family.INTEGER, Family.NUMBER),
    float: (Family.FLOAT, Family.NUMBER, Family.INTEGER),
    str: (Family.STRING,),
    object: (Family.DTYPE,),
}


def _fits(argument: Argument, parameter: Parameter) -> bool:
    if argument.is_tensor:
        return argument.type.is_list == (get_origin(parameter.annotation) is Sequence)
    if parameter.annotation not in _FILLED_BY:
        return argument.type.is_sequence or argument.type.is_integer
    return argument.type.single in _FILLED_BY[parameter.annotation]


def _all_fit(arguments: list[Argument], parameters: list[Parameter]) -> bool:
    unfilled = (each for each in parameters[len(arguments) :] if each.default is each.empty)
    return not any(unfilled) and all(map(_fits, arguments, parameters))


def _takes(rule: str, op: Op) -> bool:
    tensors, attributes = parameters_of(rule)
    has_room = len(op.tensors) <= len(tensors) or tensors[-1].kind == Parameter.VAR_POSITIONAL
    named = [each for each in tensors if each.kind != Parameter.VAR_POSITIONAL]
    others = [argument for argument in op.arguments if not argument.is_tensor]
    return has_room and _all_fit(list(op.tensors), named) and _all_fit(others, attributes)


def read_spmd_rule(section: Fields, op: Op | None, sources: Sources) -> str | None:
    """None if there is none to use, or if it says no more than a formula implies."""
    if (name := section.text("spmd_rule")) is None:
        return None
    rule, known, reporter = name.value, [*RULES, REPLICATED, INVOKED], section.reporter
    if op and op.takes_key and rule != REPLICATED:
        if not rule.startswith(("Elementwise", "Where")):
            message = "under a rule of its own, each rank would draw the same random numbers"
            reporter.error("conflicting-keys", message, name.span, "remove `spmd_rule`")
        return None
    if ":" in rule:
        return sources.python_function(name, len(op.passable) if op else None)
    if rule not in known:
        message = f"`{rule}` is not a sharding rule"
        reporter.missing("missing-spmd-rule", message, name.span, suggest(rule, known))
    elif op is None or (op.is_elementwise and rule.startswith(("Elementwise", "Where"))):
        pass
    elif rule == INVOKED and not op.invoke:
        reporter.missing("missing-spmd-rule", "this op invokes nothing", name.span, "name a rule")
    elif rule in RULES and not _takes(rule, op):
        listed = ", ".join(each.name for group in parameters_of(rule) for each in group)
        hint = "its tensors and its attributes match by position; pick a rule that fits"
        reporter.missing("missing-spmd-rule", f"`{rule}` takes ({listed})", name.span, hint)
    else:
        return rule
    return None
