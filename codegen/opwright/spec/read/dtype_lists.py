"""Reads `kernel.dtypes`: one list, or a list for each device."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opwright.base.conditions import ConditionError, parse_condition
from opwright.compiler.ir.dtypes import (
    DEFAULT_DTYPES,
    DTYPES,
    GROUPS,
    PACKED_FLOAT4,
    PLAIN_DTYPES,
    DType,
)
from opwright.diagnostics import MistakeError, Text, gathering, suggest
from opwright.spec.keys import DEVICE_DTYPES
from opwright.spec.syntax.fields import Fields, as_texts
from opwright.spec.syntax.yaml_tree import Map, Node

DTypeList = tuple[DType, ...]

_ITEM = re.compile(r"[^,\s][^,]*")
_CONDITIONAL = re.compile(r"(\w+)\s+if\b\s*(.*)", re.DOTALL)


def expand_dtype(word: Text, others: Sequence[str] = ()) -> tuple[str, ...]:
    """The dtypes that a name stands for. `others` are more names to suggest."""
    if word.value in DTYPES.keys() - PLAIN_DTYPES.keys():
        hint = f"a formula with `axes` may list a tensor as {PACKED_FLOAT4} in `infer_meta.dtypes`"
        raise MistakeError("unknown-dtype", f"`{word.value}` cannot stand here", word.span, hint)
    if word.value not in DTYPES and word.value not in GROUPS:
        nearest = suggest(word.value, [*PLAIN_DTYPES, *GROUPS, *others])
        raise MistakeError("unknown-dtype", f"`{word.value}` is not a dtype", word.span, nearest)
    return GROUPS.get(word.value, (word.value,))


def _condition(text: Text) -> str:
    try:
        parse_condition(text.value)
    except ConditionError as error:
        hint = "the form is `bfloat16 if (nccl >= 2.10 and cuda >= 11.0) or hip`"
        raise MistakeError("bad-condition", str(error), text.locate(*error.where), hint) from None
    return " ".join(text.value.split())


def _items(node: Node) -> Iterator[tuple[Text, str]]:
    for text in as_texts(node, "dtypes"):
        for match in _ITEM.finditer(text.value):
            item = text.part(match.start(), match.start() + len(match[0].rstrip()))
            if parts := _CONDITIONAL.fullmatch(item.value):
                yield item.part(*parts.span(1)), _condition(item.part(*parts.span(2)))
            else:
                yield item, ""


def _both(first: str, second: str) -> str:
    return f"({first}) and ({second})" if first and second else first or second


def _add(conditions: dict[str, str], word: Text, condition: str) -> None:
    for name in expand_dtype(word):
        if conditions.setdefault(name, condition) != condition:
            message = f"{name} is listed twice, under different conditions"
            raise MistakeError("bad-condition", message, word.span, "list it once")


def _dtype_list(node: Node) -> DTypeList:
    conditions: dict[str, str] = {}
    with gathering() as mistakes:
        for word, condition in _items(node):
            try:
                _add(conditions, word, condition)
            except MistakeError as mistake:
                mistakes.append(mistake)
    if not conditions:
        hint = "list a dtype, or remove the key"
        raise MistakeError("unknown-dtype", "this list of dtypes is empty", node.span, hint)
    return tuple(
        replace(dtype, condition=_both(dtype.condition, conditions[name]))
        for name, dtype in DTYPES.items()
        if name in conditions
    )


def read_dtypes(section: Fields, devices: Sequence[str]) -> DTypeList | dict[str, DTypeList]:
    if isinstance(node := section.nodes.get("dtypes"), Map) and node.values:
        known = {device: DEVICE_DTYPES[device] for device in devices}
        lists = Fields(node, "this kernel's `dtypes`", known, section.reporter).nodes
        return {device: _dtype_list(lists[device]) for device in devices if device in lists}
    return DEFAULT_DTYPES if node is None else _dtype_list(node)
