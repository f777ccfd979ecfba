"""One call of an op on a mesh, as the planner sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opwright.spmd.specs import MeshDims


@dataclass(frozen=True, slots=True)
class Forward:
    """How the forward of a call was sharded, and the names of the values that it has left."""

    sharding: tuple[tuple[str, MeshDims], ...] = ()
    values: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Call:
    op: str
    #: By name, with a TensorSpec for each tensor.
    arguments: Mapping[str, Any]
    #: The names of the tensor arguments.
    tensors: Sequence[str]
    mesh: MeshDims
    is_view: bool = False
    #: Whether autograd will work on the local tensors.
    differentiable: bool = False
    forward: Forward = field(default_factory=Forward)
    #: For a tensor formula: the bytes of one element of each tensor, the dtype class of the
    #: kernel, and a bit for each result that is wanted.
    itemsizes: Sequence[int] = ()
    kind: str = ""
    mask: int = -1

    @property
    def inputs(self) -> list[Any]:
        return [self.arguments[name] for name in self.tensors]
