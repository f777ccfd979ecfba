"""Merges the ranks' parts of the values that a formula's stages leave for each other."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from opwright.axes.model import ELLIPSIS
from opwright.runtime.distributed import adapter
from opwright.runtime.distributed.extremes import extreme_keys, from_extreme_keys
from opwright.spmd.stages import AllReduce, RowValue

#: For each kind of carry: what the first rank gets, and how it takes in another rank's part.
_CARRIES: dict[str, tuple[float, Callable[[Tensor, Tensor], Tensor]]] = {
    "sum": (0, torch.add),
    "product": (1, torch.mul),
    "factor": (1, torch.mul),
    "max": (-math.inf, torch.maximum),
    "min": (math.inf, torch.minimum),
}


def weighted(mean: Tensor, share: float) -> Tensor:
    """Return a rank's term of a mean. In float64, equal means add up to that mean again."""
    return mean.double() * share if share else torch.zeros_like(mean, dtype=torch.float64)


def carries(values: Sequence[RowValue], gathered: Sequence[Tensor], rank: int) -> list[Tensor]:
    """Each tensor has the parts of one value, with a first dim for the ranks."""
    found, factors = [], list[Tensor]()
    for value, parts in zip(values, gathered, strict=True):
        every = (parts.double() if value.is_float else parts).unbind()
        earlier = [*(every[:rank] if value.side == "lower" else every[:rank:-1])]
        first, join = _CARRIES.get(value.merge, _CARRIES["sum"])
        first = first if value.is_float else max(-(2**63), min(first, 2**63 - 1))
        state = torch.full_like(every[0], first)
        if value.merge == "state":
            for factor, term in zip(factors, earlier, strict=True):
                # The product of a whole shard's factors may overflow while the state is zero.
                state = torch.where(state == 0, term, factor * state + term)
        else:
            state, factors = reduce(join, earlier, state), earlier
        found.append(state.to(parts.dtype))
    return found


def _carried(step: AllReduce, parts: Sequence[Tensor], mesh: DeviceMesh) -> list[Tensor]:
    buffer, dim = torch.cat([each.reshape(-1) for each in parts]), step.mesh_dim
    whole = adapter.all_gather(buffer, mesh, dim).view(mesh.size(dim), buffer.numel())
    pieces = whole.split([each.numel() for each in parts], 1)
    found = carries(step.values, pieces, mesh.get_local_rank(dim))
    return [each.view(part.shape) for each, part in zip(found, parts, strict=True)]


def merged(step: AllReduce, parts: Sequence[Tensor], mesh: DeviceMesh) -> list[Tensor]:
    """All of them travel in one buffer."""
    if step.reduction == "carry":
        return _carried(step, parts, mesh)
    merges, are_extremes = [value.merge for value in step.values], step.reduction == "max"
    sent = list(map(extreme_keys, parts, merges)) if are_extremes else parts
    buffer = (
        torch.cat([each.reshape(-1) for each in sent]) if len(sent) > 1 else sent[0].reshape(-1)
    )
    total = adapter.all_reduce(buffer, step.reduction, mesh, step.mesh_dim)
    pieces = total.split([each.numel() for each in parts]) if len(parts) > 1 else [total]
    if are_extremes:
        pieces = list(map(from_extreme_keys, pieces, merges, [each.dtype for each in parts]))
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def merge_best(step: AllReduce, values: dict[str, Tensor], mesh: DeviceMesh) -> None:
    """Replace each rank's positions, and their scores, by the best of all the ranks'."""
    for value in step.values:
        name, along = value.ranked
        own, scores = values[value.name], values[name]
        # A float64 holds any other float, and has the width of a position.
        wide = scores.double() if scores.is_floating_point() else scores.long()
        pairs = adapter.all_gather(torch.stack([own, wide.view(torch.int64)]), mesh, step.mesh_dim)
        dim = value.axes.index(along)
        dim -= len(value.axes) if ELLIPSIS in value.axes[:dim] else 0
        offers = torch.cat(pairs.unflatten(0, (-1, 2)).unbind(), dim + (dim >= 0))
        positions, order = offers[0].sort(dim)
        ranked = offers[1].view(wide.dtype).gather(dim, order)
        best = ranked.argsort(dim=dim, descending=True, stable=True).narrow(dim, 0, own.size(dim))
        values[value.name] = positions.gather(dim, best)
        values[name] = ranked.gather(dim, best).to(scores.dtype)
