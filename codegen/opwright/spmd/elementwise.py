"""Rules for ops that broadcast."""

from collections.abc import Collection, Sequence
from typing import Any

from opwright.spmd.rule import Rule, broadcast
from opwright.spmd.specs import TensorSpec, dtype_name


def pointwise(
    tensors: Sequence[TensorSpec | None],
    outputs: int = 1,
    linear: Sequence[Sequence[int]] = (),
    unread: Collection[int] = (),
) -> Rule:
    inputs, axes = broadcast(*(each.shape if each else () for each in tensors))
    return Rule(inputs, [axes] * outputs, linear=linear, unread=unread)


def unary(x: TensorSpec, **_: Any) -> Rule:
    return pointwise([x])


def binary(x: TensorSpec, y: TensorSpec) -> Rule:
    return pointwise([x, y])


def bilinear(x: TensorSpec, y: TensorSpec) -> Rule:
    return pointwise([x, y], linear=[[0], [1]])


def where(condition: TensorSpec, x: TensorSpec, y: TensorSpec) -> Rule:
    return pointwise([condition, x, y], linear=[[1, 2]])


def scale(x: TensorSpec, scale: float = 1, bias: float = 0, bias_after_scale: bool = True) -> Rule:
    return pointwise([x], linear=[[0]] if bias == 0 else [])


def cast(x: TensorSpec, dtype: object) -> Rule:
    """In a narrow dtype, parts may overflow or round away where their sum does not."""
    is_wide = dtype_name(dtype) in ("float32", "float64", "complex64", "complex128")
    return pointwise([x], linear=[[0]] if is_wide else [])
