"""Makes functions of the lists of steps that a package of format 1 has in its `_steps.py`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.inductor.tracing import Tracing

_RENAMED = {"equal": "eq"}


def run_steps(
    names: Sequence[str], formula: tuple[Sequence[Any], Sequence[int]], on: Tracing, *given: Any
) -> list[Tensor]:
    """A step has the class of its result, a function, and a leaf or earlier steps' numbers."""
    arguments, (steps, outputs) = dict(zip(names, given, strict=False)), formula
    converters = {"bool": on.mask, "integer": on.integer, "floating": on.floating}
    values: list[Any] = []

    def tensor(number: int) -> Tensor:
        return converters[steps[number][0]](values[number])

    for kind, name, *parts in steps:
        function: Any = getattr(on, name, None) or getattr(torch, _RENAMED.get(name, name), None)
        function = converters[kind] if name.startswith("to_") else function
        if name in ("constant", "attribute", "present", "tensor"):
            value = parts[0] if name == "constant" else arguments[parts[0]]
            value = value is not None if name == "present" else 0 if value is None else value
            values.append(converters[kind](value) if name == "tensor" else value)
        elif name == "where" and isinstance(values[parts[0]], bool):
            values.append(values[parts[1] if values[parts[0]] else parts[2]])
        elif any(isinstance(values[number], Tensor) for number in parts):
            values.append(function(*map(tensor, parts)))
        else:
            numbers = [on.known(values[number]) for number in parts]
            direct: Any = {"to_integer": int, "to_floating": float, "rounded": on.rounded}.get(name)
            values.append(direct(*numbers) if direct else on.of_numbers(function, *numbers))
    return list(map(tensor, outputs))
