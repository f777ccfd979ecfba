"""Differentiable steps between a DTensor and this rank's part of it.

Between them, autograd works on local tensors. That derives a backward's sharding from the
forward's: the gradient of a shard is a shard, that of a sum's part is the whole, and that of a
replica is a sum wherever the ranks do different work.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from opwright.runtime.building import native
from opwright.runtime.distributed import adapter
from opwright.runtime.distributed.adapter import Layout
from opwright.runtime.distributed.moving import local_in, partial_type


@dataclass(frozen=True, slots=True)
class Boundary:
    layout: Layout
    #: The mesh dims along which ranks do different work.
    split: Collection[int]

    @property
    def dual(self) -> "Boundary":
        """The boundary that the gradient crosses. The gradient is contiguous."""
        placements = [
            Replicate()
            if each.is_partial()
            else Partial()
            if each.is_replicate() and index in self.split
            else each
            for index, each in enumerate(self.layout.placements)
        ]
        return Boundary(adapter.contiguous(self.layout, placements), self.split)

    @property
    def averaged(self) -> int:
        """The number of ranks whose mean it is."""
        pairs = zip(self.layout.mesh.shape, self.layout.placements, strict=True)
        return prod(size for size, each in pairs if partial_type(each) == "avg")


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: DTensor, boundary: Boundary) -> Tensor:
        context.boundary = boundary
        context.set_materialize_grads(False)
        local = local_in(tensor, boundary.layout.placements).detach()
        # A write to a DTensor does not count as one to its local tensor, which autograd saves.
        native.runtime().share_version(local, tensor)
        return local

    @staticmethod
    def backward(context: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None
        count, dual = context.boundary.averaged, context.boundary.dual
        return leave((grad * count if count > 1 else grad).contiguous(), dual), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: Tensor, boundary: Boundary) -> DTensor:
        context.boundary = boundary
        context.set_materialize_grads(False)
        whole = adapter.wrap(local.detach(), boundary.layout)
        native.runtime().share_version(whole, local)
        return whole

    @staticmethod
    def backward(context: Any, grad: DTensor | None) -> Any:
        if grad is None:
            return None, None
        local, count = enter(grad, context.boundary.dual), context.boundary.averaged
        return local / count if count > 1 else local, None


enter: Callable[[DTensor, Boundary], Tensor] = _Enter.apply
leave: Callable[[Tensor, Boundary], DTensor] = _Leave.apply
