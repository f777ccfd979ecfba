"""What a sharding rule says about one call."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opwright.spmd.specs import MeshDims, TensorSpec

#: The axis of each dim. None is for a dim that is never sharded, such as one that is broadcast.
Dims = tuple[str | None, ...]
#: For a tensor, a `Tensor[]`, or an absent one.
Layout = Dims | list[Dims] | None
#: An axis, and the mesh dims that might shard it.
Offer = tuple[str, MeshDims]


@dataclass(frozen=True, slots=True)
class Shard:
    """What one rank holds of each axis."""

    starts: Mapping[str, int]
    output_shapes: Sequence[tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Rule:
    """Dims that have the same axis are sharded alike.

    An axis that every output has passes through. One that an output lacks is replicated, unless it
    is `reduced`: then sharding it leaves that output Partial.
    """

    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    #: "sum", "avg", "max", "min" or "product", by axis.
    reduced: Mapping[str, str] = field(default_factory=dict)
    #: Axes that stay whole, though no output lacks them.
    replicated: Collection[str] = ()
    #: Sets of inputs in which the op is linear together. One that is all Partial stays so.
    linear: Sequence[Sequence[int]] = ()
    #: Inputs that are added to the sum over the `reduced` axes, and must count once.
    addends: Collection[int] = ()
    #: Inputs of which only the shape is used.
    unread: Collection[int] = ()
    #: Outputs that depend on no input, and so are the same on every rank.
    constant: Collection[int] = ()
    #: The sizes of axes in the outputs, where no input has them or they change.
    sizes: Mapping[str, int] = field(default_factory=dict)
    #: The shapes of outputs, by position, where an axis has several sizes.
    shapes: Mapping[int, Sequence[int]] = field(default_factory=dict)
    #: For an axis, a number that the count of its shards must divide.
    divides: Mapping[str, int] = field(default_factory=dict)
    #: Axes of which no rank may hold nothing.
    filled: Collection[str] = ()
    #: The shardings to try, in order. By default, those of each input in turn.
    offers: Sequence[Offer] | None = None
    #: The attributes that a rank passes in place of the call's, by name.
    local_attrs: Callable[[Shard], Mapping[str, Any]] | None = None

    @property
    def varying(self) -> list[Dims]:
        """The dims of each tensor among the outputs that depend on the inputs."""
        layouts = (each for index, each in enumerate(self.outputs) if index not in self.constant)
        return [dims for layout in layouts for dims in dims_in(layout)]


def dims_in(layout: Layout) -> list[Dims]:
    return layout if isinstance(layout, list) else [] if layout is None else [tuple(layout)]


def offers_of(*pairs: tuple[TensorSpec | None, Layout]) -> list[Offer]:
    """How these tensors are sharded now."""
    return [
        (axis, mesh_dims)
        for spec, layout in pairs
        if spec
        for axis, mesh_dims in zip(dims_in(layout)[0], spec.sharding, strict=True)
        if axis and mesh_dims
    ]


def first_claims(*pairs: tuple[TensorSpec | None, Layout]) -> list[Offer]:
    """Their offers, without the mesh dims that an earlier tensor has, kept or not."""
    offers: list[Offer] = []
    used: set[int] = set()
    for spec, layout in pairs:
        if spec:
            offers += (each for each in offers_of((spec, layout)) if used.isdisjoint(each[1]))
            used.update(*spec.sharding)
    return offers


def numbered(count: int, prefix: str = "d") -> tuple[str, ...]:
    return tuple(f"{prefix}{dim}" for dim in range(count))


def replaced(dims: Dims, changes: Mapping[int, str | None]) -> Dims:
    return tuple(changes.get(dim, axis) for dim, axis in enumerate(dims))


def wrapped(axis: int, x: TensorSpec) -> int:
    rank = max(len(x.shape), 1)
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for the shape {list(x.shape)}")
    return int(axis) % rank


def broadcast(*shapes: Sequence[int]) -> tuple[list[Dims], Dims]:
    """The axes of each shape, and of their broadcast."""
    axes = numbered(max(map(len, shapes), default=0), "b")
    aligned = [list(zip(axes[len(axes) - len(shape) :], shape, strict=True)) for shape in shapes]
    grown = {axis for pairs in aligned for axis, size in pairs if size != 1}
    return [
        tuple(None if size == 1 and axis in grown else axis for axis, size in pairs)
        for pairs in aligned
    ], axes
