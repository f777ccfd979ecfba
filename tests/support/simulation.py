"""Runs a plan on a mesh that is only a loop over its ranks."""

from itertools import product

import torch

from opwright.spmd.specs import specs_in

_REDUCTIONS = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax}


def _region(spec, mesh, place):
    return tuple(slice(start, start + size) for start, size in spec.local_ranges(mesh, place))


def _places(mesh):
    return list(product(*map(range, mesh)))


def _scattered(whole, spec, mesh):
    """Each rank's part. Those of a Partial are far from equal shares of the value."""
    if spec is None or isinstance(spec, list):
        parts = [_scattered(*pair, mesh) for pair in zip(whole or (), spec or (), strict=True)]
        return {place: spec and [each[place] for each in parts] for place in _places(mesh)}
    keys = list(product(*(range(mesh[dim]) for dim in spec.partial)))
    noise = [torch.randint(-8, 9, whole.shape) / 4 for _ in keys[1:]]
    noise = [each.to(whole.dtype) for each in noise]
    first = (
        whole * (len(keys) if spec.partial_type == "avg" else 1) - sum(noise) if noise else whole
    )
    terms = dict(zip(keys, [first, *noise], strict=True))
    return {
        place: terms[tuple(place[dim] for dim in spec.partial)][_region(spec, mesh, place)]
        for place in _places(mesh)
    }


def _assert_gathers_to(expected, parts, spec, mesh):
    assert spec.shape == expected.shape
    for place in _places(mesh):
        others = [dim for dim in range(len(mesh)) if dim not in spec.partial]
        group = [part for at, part in parts.items() if all(at[d] == place[d] for d in others)]
        value = _REDUCTIONS[spec.partial_type](torch.stack(group), 0) if spec.partial else group[0]
        torch.testing.assert_close(
            value, expected[_region(spec, mesh, place)], equal_nan=True, check_dtype=False
        )


def assert_sound(plan, mesh, function, inputs, attrs):
    """`function` returns a list with an item for each output. It may leave later ones out."""
    expected = function(*inputs, **attrs)
    scattered = [_scattered(*pair, mesh) for pair in zip(inputs, plan.inputs, strict=True)]
    results = {
        place: function(
            *(each[place] for each in scattered), **{**attrs, **plan.local_attrs(place)}
        )
        for place in _places(mesh)
    }
    for index, value in enumerate(expected):
        is_list = isinstance(value, list | tuple)
        specs = list(specs_in(plan.outputs[index])) if value is not None else []
        for item, (whole, spec) in enumerate(
            zip(value if is_list else [value] * len(specs), specs, strict=True)
        ):
            parts = {
                at: each[index][item] if is_list else each[index] for at, each in results.items()
            }
            _assert_gathers_to(whole, parts, spec, mesh)
        assert specs or value is None
