"""Merges the ranks' parts of the values that a formula's stages leave for each other."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from opwright.runtime.distributed import adapter
from opwright.runtime.distributed.extremes import extreme_keys, from_extreme_keys
from opwright.spmd.stages import AllReduce


def weighted(mean: Tensor, share: float) -> Tensor:
    """Return a rank's term of a mean. In float64, equal means add up to that mean again."""
    return mean.double() * share if share else torch.zeros_like(mean, dtype=torch.float64)


def merged(step: AllReduce, parts: Sequence[Tensor], mesh: DeviceMesh) -> list[Tensor]:
    """All of them travel in one buffer."""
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
