"""Merges the ranks' parts of the values that a formula's stages leave for each other."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from opwright.runtime.distributed import adapter
from opwright.spmd.stages import AllReduce

_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


def _mirrored(bits: Tensor) -> Tensor:
    """The bits of negative floats run the wrong way. This turns them round, and back."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _key(value: Tensor, merge: str) -> Tensor:
    """Return integers whose maximum is the extreme. gloo's maximum of floats may drop a NaN."""
    if not value.is_floating_point():
        return (~value if merge == "min" else value).long()
    bits = (-value if merge == "min" else value).view(_BITS[value.dtype])
    return torch.where(value.isnan(), torch.iinfo(bits.dtype).max, _mirrored(bits))


def _from_key(key: Tensor, merge: str, dtype: torch.dtype) -> Tensor:
    if not dtype.is_floating_point:
        return ~key.to(dtype) if merge == "min" else key.to(dtype)
    value = _mirrored(key.to(_BITS[dtype])).view(dtype)
    return -value if merge == "min" else value


def weighted(mean: Tensor, share: float) -> Tensor:
    """Return a rank's term of a mean. In float64, equal means add up to that mean again."""
    return mean.double() * share if share else torch.zeros_like(mean, dtype=torch.float64)


def merged(step: AllReduce, parts: Sequence[Tensor], mesh: DeviceMesh) -> list[Tensor]:
    """All of them travel in one buffer."""
    merges = [value.merge for value in step.values]
    sent = list(map(_key, parts, merges)) if step.is_of_extremes else parts
    buffer = (
        torch.cat([each.reshape(-1) for each in sent]) if len(sent) > 1 else sent[0].reshape(-1)
    )
    total = adapter.all_reduce(buffer, "max" if step.is_of_extremes else "sum", mesh, step.mesh_dim)
    pieces = total.split([each.numel() for each in parts]) if len(parts) > 1 else [total]
    return [
        (_from_key(piece, merge, part.dtype) if step.is_of_extremes else piece).view(part.shape)
        for piece, part, merge in zip(pieces, parts, merges, strict=True)
    ]
