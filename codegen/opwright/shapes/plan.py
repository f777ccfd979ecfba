"""What a shape rule takes and gives. Dtypes go by torch's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opwright.shapes.symbolic import expect, known

Shape = tuple[int, ...]


class ShapeError(RuntimeError):
    """The arguments of a call do not fit each other."""


class AxisError(ShapeError, IndexError):
    """An argument names a dim that a tensor lacks."""


class ArgumentError(ShapeError, ValueError):
    """A call fails one of the op's `choices`, or a line of `require`."""


@dataclass(frozen=True, slots=True)
class Input:
    name: str
    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return f"`{self.name}` of shape {list(self.shape)}"


@dataclass(frozen=True, slots=True)
class Meta:
    shape: Shape
    dtype: str
    #: Whether it gains a dim in front when the `leading` inputs do.
    batched: bool = False


@dataclass(frozen=True, slots=True)
class ShapePlan:
    outputs: Sequence[Meta | Sequence[Meta] | None]
    #: The inputs that can take more dims in front, with the shape that each one broadcasts to.
    leading: Mapping[str, Shape | None] = field(default_factory=dict)
    #: The attributes that change when they do, by their position among the rule's arguments.
    batched_attributes: Mapping[int, object] = field(default_factory=dict)
    #: If false, the runtime expands the `leading` inputs for the kernel.
    kernel_broadcasts: bool = False


def accumulator(dtype: str) -> str:
    """The dtype that sums of `dtype` are kept in."""
    if dtype in ("float16", "bfloat16") or dtype.startswith("float8"):
        return "float32"
    return "complex64" if dtype.endswith("complex32") else dtype


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(expect(x == y) for x, y in zip(a, b, strict=True))


def check_axis(axis: str, first: tuple[int, object], second: tuple[int, object]) -> None:
    """Each pair is a size, and where it was found."""
    if not expect(first[0] == second[0]):
        raise ShapeError(
            f"axis `{axis}` has size {first[0]} in {first[1]}, but size {second[0]} in {second[1]}"
        )


def broadcast(parts: Sequence[tuple[Shape, Input]]) -> Shape:
    """Each pair is some dims, and the input that has them."""
    found: list[tuple[int, object]] = [(1, None)] * max((len(s) for s, _ in parts), default=0)
    for shape, tensor in parts:
        for dim, size in enumerate(shape, len(found) - len(shape)):
            if known(found[dim][0] == 1):
                found[dim] = (size, tensor)
            elif not known(size == 1):
                check_axis(f"...[{dim}]", found[dim], (size, tensor))
    return tuple(size for size, _ in found)


def wrap_axis(name: str, axis: int, tensor: Input) -> int:
    """`axis` counted from the front. As in torch, a 0-d tensor has one to name."""
    rank = max(len(tensor.shape), 1)
    if not -rank <= axis < rank:
        raise AxisError(f"`{name}` is {axis}, but must be in [{-rank}, {rank - 1}] for {tensor}")
    return int(axis) % rank
