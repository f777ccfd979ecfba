"""Built-in shape rules that fit many ops. Each takes the kernel's dtype first."""

from collections.abc import Sequence

from opwright.shapes.plan import Input, Meta, ShapeError, ShapePlan, broadcast
from opwright.shapes.symbolic import expect


def _like(value: Input | list[Input] | None) -> Meta | list[Meta] | None:
    if isinstance(value, list):
        return [Meta(tensor.shape, tensor.dtype) for tensor in value]
    return Meta(value.shape, value.dtype) if value else None


def like_each(_: str, *tensors: Input | list[Input] | None) -> ShapePlan:
    return ShapePlan(list(map(_like, tensors)))


def create_like(_: str, x: Input, dtype: str | None) -> ShapePlan:
    return ShapePlan([Meta(x.shape, dtype or x.dtype)])


def create(default: str, shape: Sequence[int], dtype: str | None) -> ShapePlan:
    if not all(expect(size >= 0) for size in shape):
        raise ShapeError(f"the shape {list(shape)} has a negative size")
    return ShapePlan([Meta(tuple(shape), dtype or default)])


def elementwise(dtype: str, *tensors: Input) -> ShapePlan:
    shape = broadcast([(tensor.shape, tensor) for tensor in tensors])
    return ShapePlan([Meta(shape, dtype, batched=True)], {tensor.name: shape for tensor in tensors})


def compare(_: str, x: Input, y: Input) -> ShapePlan:
    return elementwise("bool", x, y)


def cast(_: str, x: Input, dtype: str | None) -> ShapePlan:
    return elementwise(dtype or x.dtype, x)
