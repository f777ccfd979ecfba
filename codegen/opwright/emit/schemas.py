"""The torch schemas of an op: one for each form and each set of Python numbers."""

import math
import sys
from collections.abc import Set
from string import ascii_lowercase

from opwright.base.names import deferred_name, python_name
from opwright.base.types import TENSOR, Family, Type
from opwright.spec.model import Argument, Form, Op, Output, Symbol, Value

# A schema spells a dtype as its number in c10::ScalarType.
_DTYPE_NUMBERS = {
    "uint8": 0,
    "int8": 1,
    "int16": 2,
    "int32": 3,
    "int64": 4,
    "float16": 5,
    "float32": 6,
    "float64": 7,
    "complex32": 8,
    "complex64": 9,
    "complex128": 10,
    "bool": 11,
    "bfloat16": 15,
}


def _type(type_: Type, optional: bool, alias: str = "") -> str:
    annotation = f"({alias})" if alias else ""
    return type_.family.schema + annotation + "[]" * type_.is_sequence + "?" * optional


def _literal(value: Value) -> str | None:
    """None for a value that torch's schema parser cannot read."""
    if isinstance(value, Symbol):
        named = _DTYPE_NUMBERS.get(value.name or "") if value.is_dtype else value.name
        return None if named is None else _literal(named)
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
    default = argument.default
    is_undefined = default is None or (isinstance(default, Symbol) and not default.name)
    if argument.optional and is_undefined:
        return "None"
    is_unspelt = argument.type.is_list and argument.type.family in (Family.STRING, Family.NUMBER)
    return None if default is None or is_unspelt else _literal(default)


def defaulted_tail(defaults: list[str | None]) -> list[str | None]:
    """Only a run of arguments at the end can have defaults."""
    required = max((i + 1 for i, default in enumerate(defaults) if default is None), default=0)
    return [None] * required + defaults[required:]


def unspelt_defaults(op: Op) -> dict[str, Value | None]:
    """Return the defaults that the text of the schemas lacks. The runtime adds them."""
    spelt = defaulted_tail(list(map(_default, op.arguments)))
    meant = defaulted_tail(
        ["" if a.optional or a.default is not None else None for a in op.arguments]
    )
    return {
        python_name(argument.name): argument.default
        for argument, text, has_default in zip(op.arguments, spelt, meant, strict=True)
        if text is None and has_default is not None
    }


def _aliases(op: Op, form: Form) -> tuple[dict[str, str], dict[str, str]]:
    """The annotations of the arguments, and of the outputs, that share memory."""
    written = op.inplace if form.in_place else {}
    viewed = {out: name for out, name in op.views.items() if name not in written.values()}
    pairs = {**viewed, **written}
    sets = {
        name: ascii_lowercase[index % 26] * (index // 26 + 1) + "!" * (name in written.values())
        for index, name in enumerate(dict.fromkeys(pairs.values()))
    }
    outputs = {output: sets[name] for output, name in pairs.items()}
    for output in op.outputs:
        if output.type.is_list and output.name in viewed:
            sets[viewed[output.name]] = f"{outputs[output.name]} -> *"
    return sets, outputs


def may_be_none(op: Op, form: Form, output: Output) -> bool:
    if form.in_place and output.name in op.inplace:
        return op.passable[op.inplace[output.name]].optional
    # A formula gives every output, unless autograd skips a gradient.
    is_skippable = op.output_mask is not None and not op.is_elementwise
    return output.optional and (is_skippable or not op.formula)


def _schema(op: Op, form: Form, numbers: Set[str], deferred: Set[str] = frozenset()) -> str:
    argument_aliases, output_aliases = _aliases(op, form)
    defaults = [None if deferred or a.name in numbers else _default(a) for a in op.arguments]
    parameters = []
    for argument, default in zip(op.arguments, defaulted_tail(defaults), strict=True):
        declared = TENSOR if argument.name in deferred else argument.type
        type_ = _type(declared, argument.optional, argument_aliases.get(argument.name, ""))
        name = python_name(argument.name) + ("" if default is None else f"={default}")
        parameters.append(f"{'Scalar' if argument.name in numbers else type_} {name}")
    if op.output_mask:
        parameters.append(f"int {op.output_mask}=-1")
    returns = [
        _type(output.type, may_be_none(op, form, output), output_aliases.get(output.name, ""))
        for output in op.outputs
        if not (form.is_writing and output.name in op.inplace)
    ]
    name = deferred_name(form.torch_name) if deferred else form.torch_name
    if numbers:
        name += "." + "_".join("Scalar" if t.name in numbers else "Tensor" for t in op.tensors)
    results = returns[0] if len(returns) == 1 else f"({', '.join(returns)})"
    return f"{name}({', '.join(parameters)}) -> {results}"


def number_sets(op: Op, form: Form) -> list[frozenset[str]]:
    targets = set(op.inplace.values()) if form.in_place else set()
    return [numbers for numbers in op.number_sets if numbers.isdisjoint(targets)]


def schemas(op: Op) -> list[str]:
    return [_schema(op, form, numbers) for form in op.forms for numbers in number_sets(op, form)]


def deferred_schemas(op: Op, deferred: Set[str]) -> list[str]:
    """One for each form, which takes these attributes as tensors."""
    return [_schema(op, form, frozenset(), deferred) for form in op.forms if deferred]
