"""The views of a `kernel.func`: its declaration, and its registration on each device."""

import math
from dataclasses import dataclass

from opwright.base.types import Family, Type
from opwright.emit.cpp.kernel_lists import KernelGroup, kernel_groups, namespace
from opwright.emit.cpp.spelling import Namer, literal, string_literal
from opwright.emit.text import origin
from opwright.formula.dtypes import DTYPES
from opwright.spec.model import Argument, Op, Operand, Output, Reference, Symbol
from opwright.spec.syntax.calls import type_of

_BY_REFERENCE = (Family.TENSOR, Family.NUMBER, Family.STRING)
_PARTS = {
    "dtype": ".scalar_type()",
    "device": ".device()",
    "shape": ".sizes().vec()",
    "length": ".size()",
}


@dataclass(frozen=True, slots=True)
class FunctionView:
    origin: str
    op: str
    namespace: str
    function: str
    file: str
    header: str
    parameters: tuple[str, ...]
    arguments: tuple[str, ...]
    groups: tuple[KernelGroup, ...]


def _value_type(type_: Type, optional: bool) -> str:
    item = type_.family.cpp  # csrc/hand_written/unboxing.cpp makes values of the same types
    if type_.is_sequence:
        return f"std::vector<{item}>"
    return f"std::optional<{item}>" if optional else item


def _parameters(op: Op) -> tuple[str, ...]:
    assert op.hand_written
    namer, parameters = Namer(), []
    for operand in op.hand_written.param:
        type_, optional = type_of(operand, op)
        spelt = _value_type(type_, optional)
        if type_.is_sequence or type_.family in _BY_REFERENCE:
            spelt = f"const {spelt}&"
        words = (operand.name, operand.part) if isinstance(operand, Reference) else ("constant",)
        parameters.append(f"{spelt} {namer.fresh('_'.join(filter(None, words)))}")
    outputs = (f"{_value_type(o.type, o.optional)}& {namer.fresh(o.name)}" for o in op.outputs)
    return (*parameters, *outputs)


def _constant(value: Operand) -> str:
    if isinstance(value, tuple):
        return f"{{{', '.join(map(_constant, value))}}}"
    if isinstance(value, str):
        return string_literal(value)
    if isinstance(value, Symbol) and value.name:
        if not value.is_dtype:
            return f'at::Device("{value.name}")'
        return f"c10::CppTypeToScalarType<{DTYPES[value.name].cpp}>::value"
    if isinstance(value, float) and math.isinf(value):
        return "-" * (value < 0) + "std::numeric_limits<double>::infinity()"
    return literal(value) if isinstance(value, int | float) else "std::nullopt"


def _arguments(op: Op) -> tuple[str, ...]:
    assert op.hand_written
    values: list[Argument | Output] = [*op.passable.values(), *op.outputs]
    read = {
        each.name: f"values.get<{_value_type(each.type, each.optional)}>({position})"
        for position, each in enumerate(values)
    }
    passed = (
        read[each.name] + _PARTS.get(each.part, "")
        if isinstance(each, Reference)
        else _constant(each)
        for each in op.hand_written.param
    )
    return (*passed, *(read[output.name] for output in op.outputs))


def function_view(op: Op, device: str) -> FunctionView:
    assert op.hand_written
    return FunctionView(
        origin(op),
        op.name,
        namespace(op),
        op.hand_written.function,
        op.hand_written.files[device],
        f"../{op.name}.h",
        _parameters(op),
        _arguments(op),
        kernel_groups(op, device, lambda dtype: f"function_kernel<{dtype.cpp}, call<{dtype.cpp}>>"),
    )
