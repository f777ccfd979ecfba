"""`opwright import`: entries for ops that are already registered. Each one invokes its op."""

import importlib.util
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

import torch

from opwright.base.names import RESERVED, unused_name
from opwright.base.types import Family, Type
from opwright.diagnostics import Span, SpecFile
from opwright.errors import OpwrightError
from opwright.runtime.adapters import torch_internals
from opwright.spec.link.selection import require_known
from opwright.spec.model import Argument, Output, Part, Symbol, Value
from opwright.spec.syntax.signature import MAX_ARGUMENTS, format_arguments, format_outputs

_NOWHERE = Span(SpecFile("", "", ""), 0, 0)
_OPENING = """\
# The ops of torch.ops.{0}. Each entry invokes the op as it is registered today.
# To move an op here, put a `kernel` in the place of its `invoke`, remove its old registration,
# and set `namespace = "{0}"` under [tool.opwright].
"""


class _UnsupportedError(Exception):
    """A spec cannot say what this schema does."""


def _default(given: Any, type_: Type) -> Value | None:
    value = given.default_value
    if value is None or value != value:
        return None
    if type_.family is Family.DTYPE:
        return Symbol("DataType", torch_internals.dtype_name(value))
    if type_.family is Family.DEVICE:
        return Symbol("Place", value.type) if str(value) in ("cpu", "cuda", "xpu") else None
    return tuple(value) if isinstance(value, list) else None if type(value) is complex else value


def _argument(given: Any) -> Argument | None:
    """None for one that a spec cannot say, but that may be None."""
    optional = given.real_type.kind() == "OptionalType"
    if (type_ := torch_internals.type_in_spec(given.real_type)) is None:
        if optional and given.has_default_value():
            return None
        raise _UnsupportedError(f"`{given.name}` is of type {given.real_type}")
    if given.N and type_.family is Family.INTEGER:
        type_ = Type("IntArray")  # as in `int[2]`, one number will do
    return Argument(given.name, type_, _NOWHERE, _default(given, type_), optional)


def _with_trailing_defaults(arguments: Sequence[Argument]) -> list[Argument]:
    """In a spec, no required argument follows one with a default."""
    required = (i for i, each in enumerate(arguments) if each.default is None and not each.optional)
    last = max(required, default=0)
    return [replace(a, default=None) if i < last else a for i, a in enumerate(arguments)]


def _outputs(schema: Any) -> Iterator[Output]:
    taken = {each.name for each in schema.arguments}
    for given in schema.returns:
        type_ = torch_internals.type_in_spec(given.real_type)
        if type_ is None or type_.family is not Family.TENSOR:
            raise _UnsupportedError(f"it returns a value of type {given.real_type}")
        taken.add(name := unused_name(given.name or "out", taken))
        yield Output(name, type_, _NOWHERE, optional=given.real_type.kind() == "OptionalType")


def _views(schema: Any, outputs: Sequence[Output]) -> Iterator[str]:
    aliased = [each for each in schema.arguments if each.alias_info and not each.is_write]
    for given, output in zip(schema.returns, outputs, strict=True):
        if aliased and given.alias_info and not given.alias_info.is_write:
            yield f"({aliased[0].name} -> {output.name})"


def _yaml(text: str) -> str:
    is_plain = text.isprintable() and ": " not in text and " #" not in text
    return text if is_plain else json.dumps(text)


def _differences(schema: Any, arguments: Sequence[Argument]) -> Iterator[str]:
    """Where the entry's signature is not that of the op."""
    kept = {each.name: each for each in arguments}
    for given in schema.arguments:
        if not (own := kept.get(given.name)):
            yield f"`{given.name}` is left out, since it is of type {given.real_type}"
        elif given.default_value is not None and own.default is None:
            yield f"`{given.name}` has lost its default of {given.default_value!r}"
    if any(each.alias_info and each.alias_info.is_write for each in schema.returns):
        yield "it returns a copy of what it writes; drop that output, or use `inplace`"


def _entry(schema: Any, name: str, is_overloaded: bool) -> str:
    found = list(map(_argument, schema.arguments))
    arguments, outputs = _with_trailing_defaults([a for a in found if a]), list(_outputs(schema))
    written = [each.name for each in schema.arguments if each.is_write]
    views = ", ".join(_views(schema, outputs))
    if name in RESERVED or name.startswith("__") or (schema.name.endswith("_") and not written):
        raise _UnsupportedError("its name is reserved")
    if len(arguments) + len(outputs) + len(written) > MAX_ARGUMENTS:
        raise _UnsupportedError("it has too many arguments")
    if (views and written) or not {a.name for a in arguments if a.is_tensor}.issuperset(written):
        raise _UnsupportedError("a spec cannot say what it writes")
    passed = (
        f"{given.name} = " * given.kwarg_only + (given.name if argument else "None")
        for given, argument in zip(schema.arguments, found, strict=True)
        if argument or not given.kwarg_only
    )
    overload = f".{schema.overload_name or 'default'}" * is_overloaded
    parts: list[Part] = [*arguments, *outputs]
    keys = {
        "op": name,
        "args": format_arguments(arguments),
        "output": format_outputs(outputs),
        "optional": ", ".join(each.name for each in parts if each.optional),
        "mutates": ", ".join(written),
        "view": views,
        "invoke": f"{schema.name}{overload}({', '.join(passed)})",
    }
    notes = "".join(f"# In {name}, {each}.\n" for each in _differences(schema, arguments))
    lines = (f"{key} : {_yaml(text)}\n" for key, text in keys.items() if text)
    return f"{notes}- {'  '.join(lines)}"


def _load(namespace: str, modules: Sequence[str], libraries: Sequence[str]) -> None:
    sys.path.append(os.getcwd())
    if not (modules or libraries or torch_internals.schemas_in(namespace)):
        modules = [namespace] * bool(importlib.util.find_spec(namespace))
    try:
        with redirect_stdout(sys.stderr):  # what is printed here must be a spec
            list(map(torch.ops.load_library, libraries))
            list(map(importlib.import_module, modules))
    except (ImportError, OSError) as error:
        raise OpwrightError(f"cannot load the ops: {error}") from None


def import_specs(
    namespace: str, modules: Sequence[str], libraries: Sequence[str], ops: Sequence[str]
) -> str:
    _load(namespace, modules, libraries)
    overloads: dict[str, list[Any]] = {}
    for schema in sorted(torch_internals.schemas_in(namespace), key=lambda s: s.overload_name):
        overloads.setdefault(schema.name.partition("::")[2], []).append(schema)
    if not overloads:
        hint = "name what registers them, by --module or --library"
        raise OpwrightError(f"torch.ops.{namespace} has no ops; {hint}")
    require_known(sorted(ops), overloads, f"in torch.ops.{namespace}")
    parts, taken = [_OPENING.format(namespace)], set(overloads)
    for name in sorted(ops or overloads):
        for index, schema in enumerate(overloads[name]):
            own = unused_name(f"{name}_{schema.overload_name}", taken) if index else name
            taken.add(own)
            is_overloaded = len(overloads[name]) > 1 or bool(schema.overload_name)
            try:
                parts.append(_entry(schema, own, is_overloaded))
            except _UnsupportedError as error:
                parts.append(f"# {own} is left out, since {error}.\n")
    return "\n".join(parts)
