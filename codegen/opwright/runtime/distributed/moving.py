"""Converts between DTensor's placements and a plan's specs, and has DTensor move the data."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from opwright.runtime.adapters.compiler_internals import is_transformed
from opwright.runtime.distributed import adapter
from opwright.runtime.distributed.adapter import Layout
from opwright.runtime.distributed.extremes import extreme_keys, from_extreme_keys
from opwright.spmd.specs import TensorSpec


def partial_type(placement: Placement) -> str | None:
    """Return how a Partial is reduced. A subclass gives None, as it is more than a reduction."""
    return placement.reduce_op if type(placement) is Partial else None


def spec_of(
    shape: Sequence[int], placements: Sequence[Placement], *, keeps_partial: bool
) -> TensorSpec:
    """What a spec cannot express is shown as replicated, and so is resharded first."""
    if any(type(each) not in (Shard, Replicate) and not each.is_partial() for each in placements):
        placements = ()
    mapping = tuple(
        tuple(index for index, each in enumerate(placements) if each.is_shard(dim))
        for dim in range(len(shape))
    )
    kinds = list(map(partial_type, placements)) if keeps_partial else []
    kind = next(filter(None, kinds), "sum")
    return TensorSpec(
        tuple(map(int, shape)),
        mapping,
        tuple(i for i, each in enumerate(kinds) if each == kind),
        kind,
    )


def placements_of(spec: TensorSpec | None, count: int) -> tuple[Placement, ...]:
    found: dict[int, Placement] = {}
    if spec:
        found = {index: Shard(dim) for dim, each in enumerate(spec.sharding) for index in each}
        found |= {index: Partial(spec.partial_type) for index in spec.partial}
    return tuple(found.get(index, Replicate()) for index in range(count))


def may_lose_nan(placement: Placement, dtype: torch.dtype) -> bool:
    """Whether DTensor's own reduction of this placement may drop a NaN."""
    return partial_type(placement) in ("max", "min") and dtype.is_floating_point


def _reduce_extremes(
    local: Tensor, current: Layout, placements: Sequence[Placement]
) -> tuple[Tensor, Layout]:
    for index, (old, new) in enumerate(zip(current.placements, placements, strict=True)):
        if old != new and may_lose_nan(old, local.dtype):
            kind = str(partial_type(old))
            keys = extreme_keys(local, kind).contiguous()
            largest = adapter.all_reduce(keys, "max", current.mesh, index)
            local, reduced = from_extreme_keys(largest, kind, local.dtype), list(current.placements)
            reduced[index] = Replicate()
            current = adapter.changed(current, reduced)
    return local, current


def reshard(local: Tensor, current: Layout, placements: Sequence[Placement]) -> Tensor:
    """A new Partial sum stays whole on one rank, and is zero on the others.

    DTensor would divide the value instead, and cannot turn a Shard into a Partial.
    """
    local, current = _reduce_extremes(local, current, placements)
    pairs = list(zip(current.placements, placements, strict=True))
    fresh = {
        index: new for index, (old, new) in enumerate(pairs) if new.is_partial() and new != old
    }
    halfway = tuple(Replicate() if index in fresh else new for index, new in enumerate(placements))
    if halfway != current.placements:
        local = adapter.redistribute(local, current, adapter.changed(current, halfway))
    place = current.mesh.get_coordinate() or [0] * len(placements)
    for index, placement in fresh.items():
        if place[index] and partial_type(placement) in ("sum", "product"):
            local = torch.full_like(local, int(partial_type(placement) == "product"))
    return local


def local_in(tensor: DTensor, placements: Sequence[Placement]) -> Tensor:
    """Return the part that this rank would hold if `tensor` had these placements."""
    local = adapter.local_of(tensor)
    if tensor.placements == placements:
        return local
    return reshard(local, adapter.layout_of(tensor), placements).contiguous()


def _of_first_rank(key: Tensor, mesh: DeviceMesh) -> Tensor:
    for dim in range(mesh.ndim) if mesh.get_coordinate() is not None else ():
        if mesh.size(dim) > 1:
            key = adapter.broadcast(key, mesh, dim)
    return key


def shared_keys(key: Tensor, meshes: Sequence[DeviceMesh | None]) -> list[Tensor]:
    """Give each position of a list the key of random numbers that its mesh's first rank drew."""
    shared = {mesh: _of_first_rank(key, mesh) for mesh in dict.fromkeys(meshes) if mesh is not None}
    keys = []
    for position, mesh in enumerate(meshes):
        own = key if mesh is None else shared[mesh]
        own = own + position if position else own
        # A wrapper of `torch.func` cannot lie in a DTensor, but a 0-d tensor counts as replicated.
        if mesh is not None and not is_transformed():
            own = adapter.wrap(own, adapter.make_layout(mesh, [Replicate()] * mesh.ndim, own))
        keys.append(own)
    return keys
