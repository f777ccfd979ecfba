"""Turns the inputs and attributes of a legacy call into an op's arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from opwright.base import legacy_table as table
from opwright.base.types import Family
from opwright.diagnostics import suggest
from opwright.errors import LegacyError
from opwright.legacy import Call, dtype_of_code

# The framework puts these on every op.
_BOOKKEEPING = frozenset(
    {"op_role", "op_role_var", "op_namescope", "op_callstack", "op_device", "with_quant_attr"}
)


def _check_known(mapping: table.Mapping, call: Call) -> None:
    inputs = table.input_names(mapping.arguments)
    attrs = [*table.attribute_names(mapping.arguments), *call.taken]
    given_attrs = set(call.attrs) - _BOOKKEEPING
    for what, given, known, other, others in (
        ("input", call.inputs, [*inputs, *mapping.ignored_inputs], "an attribute", attrs),
        ("attribute", given_attrs, [*attrs, *mapping.ignored_attrs], "an input", inputs),
    ):
        for name in sorted(map(str, set(given) - set(known))):
            hint = f"that is {other}" if name in others else suggest(name, known)
            raise LegacyError(f"{call.op_type} has no {what} `{name}`; {hint}")


def _single(call: Call, name: str) -> Any:
    if (count := len(call.inputs[name])) != 1:
        raise LegacyError(f"{call.op_type}: `{name}` takes one tensor, not {count}")
    return call.inputs[name][0]


def _numbers(call: Call, name: str, value: Any) -> list[Any]:
    """The numbers in a tensor, or in a list of tensors and numbers."""
    if not isinstance(value, torch.Tensor):
        is_list = isinstance(value, Sequence) and not isinstance(value, str)
        return [n for item in value for n in _numbers(call, name, item)] if is_list else [value]
    if value.requires_grad and torch.is_grad_enabled():
        raise LegacyError(
            f"{call.op_type}: `{name}` is an attribute, and gets no gradient; detach it"
        )
    return value.flatten().tolist()


def _dtype(call: Call, attribute: table.Attribute, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int):
        return value
    if value == -1 and attribute.default is not table.REQUIRED:
        return attribute.default
    try:
        return getattr(torch, dtype_of_code(value))
    except LegacyError as error:
        raise LegacyError(f"{call.op_type}: `{attribute.name}`: {error}") from None


def _attribute(attribute: table.Attribute, call: Call) -> Any:
    name, value = attribute.name, call.attrs.get(attribute.name, attribute.default)
    if attribute.tensor in call.inputs:
        name, value = attribute.tensor, _single(call, attribute.tensor)
    elif attribute.tensors in call.inputs:
        name, value = attribute.tensors, call.inputs[attribute.tensors]
    if value is table.REQUIRED:
        raise LegacyError(f"{call.op_type} needs the attribute `{name}`")
    if attribute.parsed.is_sequence:
        return _numbers(call, name, value)
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise LegacyError(f"{call.op_type}: `{name}` must hold one number, not {value.numel()}")
        (value,) = _numbers(call, name, value)
    return _dtype(call, attribute, value) if attribute.parsed.family is Family.DTYPE else value


def _argument(source: table.Argument, call: Call) -> Any:
    if isinstance(source, table.Constant):
        return source.value
    if isinstance(source, table.Attribute):
        return _attribute(source, call)
    if source.name in call.inputs:
        return call.inputs[source.name] if source.is_list else _single(call, source.name)
    if not source.optional:
        raise LegacyError(f"{call.op_type} needs the input `{source.name}`")
    return None


def bind_arguments(mapping: table.Mapping, call: Call) -> list[Any]:
    _check_known(mapping, call)
    return [_argument(source, call) for source in mapping.arguments]
