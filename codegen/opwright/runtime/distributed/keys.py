"""Gives all ranks of a mesh the key that its first rank has drawn."""

from collections.abc import Sequence

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate

from opwright.runtime.adapters.compiler_internals import is_transformed
from opwright.runtime.distributed import adapter


def _of_first_rank(key: Tensor, mesh: DeviceMesh) -> Tensor:
    for dim in range(mesh.ndim) if mesh.get_coordinate() is not None else ():
        if mesh.size(dim) > 1:
            key = adapter.broadcast(key, mesh, dim)
    return key


def shared_keys(key: Tensor, meshes: Sequence[DeviceMesh | None]) -> list[Tensor]:
    """Return a key for each position of a list, whose tensors lie on these meshes."""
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
