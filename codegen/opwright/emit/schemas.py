"""The torch schemas of an op: one for each form and each set of Python numbers."""

import math
import sys
from collections.abc import Set
from string import ascii_lowercase

from opwright.names import python_name, unused_name
from opwright.spec.model import Argument, Form, Op, Type, Value

_TYPES = {"int": "SymInt", "int64_t": "SymInt", "double": "float", "IntArray": "SymInt[]"}


def output_mask(op: Op) -> str | None:
    """The extra argument by which autograd asks a backward op for some of its outputs only."""
    if not op.is_backward or len(op.outputs) == 1:
        return None
    return unused_name("output_mask", {python_name(argument.name) for argument in op.arguments})


def _type(type_: Type) -> str:
    return _TYPES.get(type_.base, type_.base) + "[]" * type_.is_list


def _literal(value: Value) -> str | None:
    """None for a value that torch's schema parser cannot read."""
    if isinstance(value, str):
        parts = (f"\\{ord(c):03o}" if c in '\\"' or ord(c) < 32 else c for c in value)
        return f'"{"".join(parts)}"'
    if isinstance(value, tuple):
        items = [None if isinstance(item, str) else _literal(item) for item in value]
        return None if None in items else f"[{', '.join(filter(None, items))}]"
    if isinstance(value, float) and (math.isinf(value) or 0 < abs(value) < sys.float_info.min):
        return None
    return repr(value)


def _default(argument: Argument) -> str | None:
    if argument.optional:
        return "None"
    if argument.default is None or str(argument.type) in ("str[]", "Scalar[]"):
        return None
    return _literal(argument.default)


def defaulted_tail(defaults: list[str | None]) -> list[str | None]:
    """Only a run of arguments at the end can have defaults."""
    required = max((i + 1 for i, default in enumerate(defaults) if default is None), default=0)
    return [None] * required + defaults[required:]


def _schema(op: Op, form: Form, numbers: Set[str]) -> str:
    written = op.inplace if form.in_place else {}
    aliases = {
        argument: f"Tensor({ascii_lowercase[index % 26] * (index // 26 + 1)}!)"
        for index, argument in enumerate(written.values())
    }
    defaults = [None if each.name in numbers else _default(each) for each in op.arguments]
    parameters = []
    for argument, default in zip(op.arguments, defaulted_tail(defaults), strict=True):
        type_ = aliases.get(argument.name, _type(argument.type)) + "?" * argument.optional
        parameter = (
            f"{'Scalar' if argument.name in numbers else type_} {python_name(argument.name)}"
        )
        parameters.append(parameter if default is None else f"{parameter}={default}")
    if mask := output_mask(op):
        parameters.append(f"int {mask}=-1")
    returns = [aliases.get(written.get(output.name, ""), "Tensor") for output in op.outputs]
    name = form.torch_name
    if numbers:
        name += "." + "_".join("Scalar" if t.name in numbers else "Tensor" for t in op.tensors)
    results = returns[0] if len(returns) == 1 else f"({', '.join(returns)})"
    return f"{name}({', '.join(parameters)}) -> {results}"


def number_sets(op: Op, form: Form) -> list[frozenset[str]]:
    targets = set(op.inplace.values()) if form.in_place else set()
    return [numbers for numbers in op.number_sets if numbers.isdisjoint(targets)]


def schemas(op: Op) -> list[str]:
    return [_schema(op, form, numbers) for form in op.forms for numbers in number_sets(op, form)]
