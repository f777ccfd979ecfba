"""Built-in shape rules that fit many ops. Each takes the kernel's dtype first."""

from collections.abc import Sequence

from opwright.shapes.plan import Input, Meta, Plan, ShapeError, broadcast
from opwright.shapes.symbolic import expect


def _like(value: Input | list[Input] | None) -> Meta | list[Meta] | None:
    if isinstance(value, list):
        return [Meta(tensor.shape, tensor.dtype) for tensor in value]
    return Meta(value.shape, value.dtype) if value else None


def like_each(_: str, *tensors: Input | list[Input] | None) -> Plan:
    return Plan(list(map(_like, tensors)))


def create_like(_: str, x: Input, dtype: str | None) -> Plan:
    return Plan([Meta(x.shape, dtype or x.dtype)])


def create(default: str, shape: Sequence[int], dtype: str | None) -> Plan:
    if not all(expect(size >= 0) for size in shape):
        raise ShapeError(f"the shape {list(shape)} has a negative size")
    return Plan([Meta(tuple(shape), dtype or default)])


def elementwise(dtype: str, *tensors: Input) -> Plan:
    shape = broadcast([(tensor.shape, tensor) for tensor in tensors])
    return Plan([Meta(shape, dtype, batched=True)], {tensor.name: shape for tensor in tensors})


def compare(_: str, x: Input, y: Input) -> Plan:
    return elementwise("bool", x, y)


def cast(_: str, x: Input, dtype: str | None) -> Plan:
    return elementwise(dtype or x.dtype, x)
