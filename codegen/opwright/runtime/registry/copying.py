"""Shows a tracer an op that writes as a call of its functional form, followed by copies."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from opwright.runtime.adapters import torch_internals
from opwright.runtime.calling.values import map_tensors, tensors_in


def listed(results: Any, count: int) -> list[Any]:
    return [results] if count == 1 else list(results or ())


def returned(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def write_by_copies(
    functional: Callable[..., Any], targets: Sequence[int | None], overload: Any, *given: Any
) -> Any:
    """`targets` has, for each result of `functional`, the position of the argument that gets it."""
    arguments = torch_internals.with_defaults(overload, given)
    pairs = list(zip(targets, listed(functional(*arguments), len(targets)), strict=True))
    for at, result in pairs:
        if at is not None and tensors_in(arguments[at]):
            map_tensors(Tensor.copy_, arguments[at], result)
    if torch_internals.count_results(overload) < len(targets):
        return returned([result for at, result in pairs if at is None])
    return returned([result if at is None else arguments[at] for at, result in pairs])
