"""Converts between the forms of an op: functional, in place, writing, and one position of lists."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from opwright.runtime.adapters import torch_internals
from opwright.runtime.calling.values import map_tensors, tensors_in

#: For each output, the position of the argument that it overwrites.
Targets = Sequence[int | None]


def listed(results: Any, count: int) -> list[Any]:
    return [results] if count == 1 else list(results or ())


def returned(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def new_outputs(found: Any, targets: Targets) -> list[Any]:
    """Return those of a form's results that overwrite no argument."""
    return [x for x, at in zip(listed(found, len(targets)), targets, strict=True) if at is None]


def as_results(new: Iterable[Any], targets: Targets, arguments: Sequence[Any]) -> Any:
    """Return what a form does: the `new` outputs, with the overwritten arguments among them."""
    remaining = iter(new)
    return returned([next(remaining) if at is None else arguments[at] for at in targets])


def positions_of(arguments: Sequence[Any]) -> list[list[Any]]:
    """Return the arguments of each position of a formula over lists."""
    count = min((len(x) for x in arguments if isinstance(x, list | tuple) and x), default=0)
    return [
        [(x[at] if x else None) if isinstance(x, list | tuple) else x for x in arguments]
        for at in range(count)
    ]


def write_by_twin(writing: Any, targets: Targets, *given: Any) -> Any:
    """Run an in-place form through its twin, which returns only the outputs with no target."""
    arguments = torch_internals.with_defaults(writing, given)
    return as_results(listed(writing(*arguments), targets.count(None)), targets, arguments)


def write_by_copies(
    functional: Callable[..., Any], targets: Targets, overload: Any, *given: Any
) -> Any:
    """Show a tracer the writes of `overload` as a call of `functional`, followed by copies."""
    arguments = torch_internals.with_defaults(overload, given)
    found = functional(*arguments)
    for at, result in zip(targets, listed(found, len(targets)), strict=True):
        if at is not None and tensors_in(arguments[at]):
            map_tensors(Tensor.copy_, arguments[at], result)
    new = new_outputs(found, targets)
    if torch_internals.count_results(overload) < len(targets):
        return returned(new)
    return as_results(new, targets, arguments)
