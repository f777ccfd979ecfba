"""Runs a plan on a mesh that is only a loop over its ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.calling.values import tensors_in
from opwright.spmd.specs import Plan, TensorSpec

Place = tuple[int, ...]

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "avg": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}


def _region(spec: TensorSpec, mesh: Sequence[int], place: Place) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in spec.local_ranges(mesh, place))


def _places(mesh: Sequence[int]) -> list[Place]:
    return list(product(*map(range, mesh)))


def _scattered(whole: Any, spec: Any, mesh: Sequence[int]) -> dict[Place, Any]:
    """Each rank's part. Those of a Partial are far from equal shares of the value."""
    if spec is None or isinstance(spec, list):
        parts = [_scattered(*pair, mesh) for pair in zip(whole or (), spec or (), strict=True)]
        return {place: spec and [each[place] for each in parts] for place in _places(mesh)}
    keys = list(product(*(range(mesh[dim]) for dim in spec.partial)))
    noise = [(torch.randint(-8, 9, whole.shape) / 4).to(whole) for _ in keys[1:]]
    first = (
        whole * (len(keys) if spec.partial_type == "avg" else 1) - sum(noise) if noise else whole
    )
    terms = dict(zip(keys, [first, *noise], strict=True))
    return {
        place: terms[tuple(place[dim] for dim in spec.partial)][_region(spec, mesh, place)].clone()
        for place in _places(mesh)
    }


def _gathered(
    whole: Tensor, parts: Mapping[Place, Tensor], spec: TensorSpec, mesh: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    if spec.shape != whole.shape:
        raise ValueError(f"the rule gives the shape {list(spec.shape)}, not {list(whole.shape)}")
    others = [dim for dim in range(len(mesh)) if dim not in spec.partial]
    for place in _places(mesh):
        group = [part for at, part in parts.items() if all(at[d] == place[d] for d in others)]
        value = _REDUCTIONS[spec.partial_type](torch.stack(group), 0) if spec.partial else group[0]
        yield value, whole[_region(spec, mesh, place)]


def simulate(
    plan: Plan,
    mesh: Sequence[int],
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    attrs: Mapping[str, Any],
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield what each rank has of each reduced output, and what it should have.

    `function` returns a list with an item for each output. It may leave later ones out.
    """
    expected = function(*inputs, **attrs)
    scattered = [_scattered(*pair, mesh) for pair in zip(inputs, plan.inputs, strict=True)]
    results = {
        place: function(
            *(each[place] for each in scattered), **{**attrs, **plan.local_attrs(place)}
        )
        for place in _places(mesh)
    }
    for index, value in enumerate(expected):
        if value is None:
            continue
        items, specs = tensors_in(value), plan.outputs[index]
        # One spec stands for every item of a list.
        pairs = zip(items, specs if isinstance(specs, list) else [specs] * len(items), strict=True)
        for item, (whole, spec) in enumerate(pairs):
            parts = {place: tensors_in(each[index])[item] for place, each in results.items()}
            yield from _gathered(whole, parts, spec, mesh)
