"""The views of a `kernel.func` or a `kernel.launcher`: its registration on each device."""

import math
from dataclasses import dataclass
from itertools import product

from opwright.base.types import TENSOR, Family, Type
from opwright.compiler.ir.dtypes import DTYPES
from opwright.emit.cpp.kernel_lists import KernelGroup, kernel_groups, namespace
from opwright.emit.cpp.spelling import Namer, literal, string_literal
from opwright.emit.text import comment, origin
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
    #: Other lists of parameters that the function may have.
    spellings: tuple[str, ...]
    arguments: tuple[str, ...]
    groups: tuple[KernelGroup, ...]


def _value_type(type_: Type, optional: bool) -> str:
    spelt = type_.family.cpp  # csrc/hand_written/unboxing.cpp makes values of the same types
    if type_.is_sequence:
        spelt = f"std::vector<{spelt}>"
    is_empty_if_absent = type_.is_sequence and type_.family is Family.TENSOR
    return f"std::optional<{spelt}>" if optional and not is_empty_if_absent else spelt


def _parameters(op: Op, written: str = "", optional_attribute: str = "") -> tuple[str, ...]:
    """The last two are formats for such parameters, in place of the usual ones."""
    assert op.hand_written
    namer, parameters = Namer(), []
    for operand in op.hand_written.param:
        type_, optional = type_of(operand, op)
        spelling = "const {}&" if type_.is_sequence or type_.family in _BY_REFERENCE else "{}"
        words = (operand.name, operand.part) if isinstance(operand, Reference) else ("constant",)
        if words[0] in op.mutates and words[1:] == ("",):
            spelling = written or ("{}&" if type_ == TENSOR and not optional else spelling)
        elif optional and type_.family is not Family.TENSOR:
            spelling = optional_attribute or spelling
        spelt = spelling.format(_value_type(type_, optional))
        parameters.append(f"{spelt} {namer.fresh('_'.join(filter(None, words)))}")
    for output in op.declared_outputs:
        parameters.append(
            f"{_value_type(output.type, output.optional)}& {namer.fresh(output.name)}"
        )
    return tuple(parameters)


def _spellings(op: Op) -> tuple[str, ...]:
    """C++ has no one way to take a tensor that is written, or an optional number."""
    formats = product(("", "{}&", "const {}&"), ("", "{}", "const {}&"))
    return tuple(dict.fromkeys(", ".join(_parameters(op, *each)) for each in formats))[1:]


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
    values: list[Argument | Output] = [*op.passable.values(), *op.declared_outputs]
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
    return (*passed, *(read[output.name] for output in op.declared_outputs))


@dataclass(frozen=True, slots=True)
class LauncherView:
    origin: str
    op: str
    function: str
    file: str


def launcher_view(op: Op, device: str) -> LauncherView:
    assert op.hand_written
    return LauncherView(
        origin(op), op.name, op.hand_written.function, comment(op.hand_written.files[device])
    )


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
        _spellings(op),
        _arguments(op),
        kernel_groups(op, device, lambda dtype: f"function_kernel<{dtype.cpp}, call<{dtype.cpp}>>"),
    )
