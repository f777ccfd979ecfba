"""Picks what a table passes on from the arguments of a call."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from opwright.runtime.table import Ref

Picker = Callable[[Sequence[Any]], Any]

_PARTS: dict[str, Callable[[Any], Any]] = {
    "dtype": lambda tensor: tensor.dtype,
    "device": lambda tensor: tensor.device,
    "shape": lambda tensor: list(tensor.shape),
    "length": len,
}


def picker(operand: object, names: Sequence[str]) -> Picker:
    if not isinstance(operand, Ref):
        return lambda _: list(operand) if isinstance(operand, tuple) else operand
    whole = itemgetter(names.index(operand.name))
    if not operand.part:
        return whole
    return lambda arguments: _PARTS[operand.part](whole(arguments))


def pickers(operands: Sequence[object], names: Sequence[str]) -> Picker:
    each = [picker(operand, names) for operand in operands]
    return lambda arguments: [pick(arguments) for pick in each]
