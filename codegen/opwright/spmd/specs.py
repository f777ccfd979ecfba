"""How a tensor lies on a mesh, and what a rule decides for a call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any, get_args

PARTIAL_TYPES = ("sum", "avg", "max", "min", "product")

MeshDims = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class TensorSpec:
    shape: tuple[int, ...]
    #: For each dim: -1, the mesh dim that shards it, or a tuple of several, outermost first.
    dims_mapping: tuple[int | MeshDims, ...]
    #: The mesh dims over which it is still to be reduced.
    partial: MeshDims = ()
    partial_type: str = "sum"

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "dims_mapping", tuple(map(_normal, self.dims_mapping)))
        object.__setattr__(self, "partial", tuple(sorted(self.partial)))
        used = [*(each for dims in self.sharding for each in dims), *self.partial]
        if len(self.dims_mapping) != len(self.shape):
            raise ValueError(f"{self} needs one entry of `dims_mapping` for each dim")
        if len(set(used)) < len(used) or any(each < 0 for each in used):
            raise ValueError(f"{self} must name each mesh dim at most once, counting from 0")
        if self.partial_type not in PARTIAL_TYPES:
            raise ValueError(f"`partial_type` must be one of {PARTIAL_TYPES}")

    @property
    def sharding(self) -> tuple[MeshDims, ...]:
        """The mesh dims that shard each dim."""
        return tuple(
            each if isinstance(each, tuple) else () if each == -1 else (each,)
            for each in self.dims_mapping
        )

    def local_ranges(
        self, mesh: Sequence[int], place: Sequence[int]
    ) -> tuple[tuple[int, int], ...]:
        """The start and size, in each dim, of what the rank at `place` holds. As `torch.chunk`."""
        ranges = []
        for size, dims in zip(self.shape, self.sharding, strict=True):
            start, left = 0, size
            for dim in dims:
                chunk = (left + mesh[dim] - 1) // mesh[dim]
                skipped = min(chunk * place[dim], left)
                start, left = start + skipped, min(chunk, left - skipped)
            ranges.append((start, left))
        return tuple(ranges)


def _normal(entry: int | Sequence[int]) -> int | MeshDims:
    if isinstance(entry, int):
        return entry
    return tuple(entry) if len(entry) > 1 else entry[0] if entry else -1


#: One argument or result: a tensor, a `Tensor[]`, or an absent one.
Specs = TensorSpec | Sequence[TensorSpec] | None


def dtype_name(dtype: object) -> str:
    """Rules need no torch, so they take a dtype of torch's or its name."""
    return str(dtype).removeprefix("torch.")


def is_tensor(parameter: Parameter) -> bool:
    """Whether this parameter of a built-in rule takes tensors, and not an attribute."""
    return TensorSpec in (parameter.annotation, *get_args(parameter.annotation))


def specs_in(value: Specs) -> Iterator[TensorSpec]:
    yield from [value] if isinstance(value, TensorSpec) else value or ()


@dataclass(frozen=True, slots=True)
class Plan:
    #: What each input must be resharded to.
    inputs: list[Any]
    outputs: list[Any]
    #: From a rank's place in the mesh to the attributes that differ there, by name.
    local_attrs: Callable[[Sequence[int]], Mapping[str, Any]] = field(
        default=lambda _: {}, compare=False, repr=False
    )
