"""Built-in shape rules for ops that work along rows: softmax, norms and rotary embeddings."""

import math
from typing import Any

from opwright.shapes.plan import (
    Input,
    Meta,
    Shape,
    ShapeError,
    ShapePlan,
    accumulator,
    check_axis,
    same_shape,
    wrap_axis,
)
from opwright.shapes.symbolic import expect, known


def _check_shape(tensor: Input, shape: Shape, model: Input) -> None:
    if not same_shape(tensor.shape, shape):
        raise ShapeError(f"{tensor} must have shape {list(shape)}, to fit {model}")


def softmax(dtype: str, x: Input, axis: int) -> ShapePlan:
    axis = wrap_axis("axis", axis, x)
    return ShapePlan([Meta(x.shape, dtype, batched=bool(x.shape))], {x.name: None}, {1: axis + 1})


def softmax_grad(dtype: str, out: Input, out_grad: Input, axis: int) -> ShapePlan:
    _check_shape(out_grad, out.shape, out)
    plan, leading = softmax(dtype, out, axis), {out.name: None, out_grad.name: None}
    return ShapePlan(plan.outputs, leading, {2: plan.batched_attributes[1]})


def _first_normalised(x: Input, begin_norm_axis: int, *weights: Input | None) -> int:
    if not x.shape:
        raise ShapeError(f"{x} must have at least 1 dim")
    begin = wrap_axis("begin_norm_axis", begin_norm_axis, x)
    for weight in filter(None, weights):
        if len(weight.shape) == 1:
            check_axis("normalised", (math.prod(x.shape[begin:]), x), (weight.shape[0], weight))
        else:
            _check_shape(weight, x.shape[begin:], x)
    return begin


def layer_norm(
    dtype: str, x: Input, scale: Input | None, bias: Input | None, _: float, begin_norm_axis: int
) -> ShapePlan:
    begin = _first_normalised(x, begin_norm_axis, scale, bias)
    statistic = Meta(x.shape[:begin], accumulator(dtype), batched=True)
    outputs = [Meta(x.shape, dtype, batched=True), statistic, statistic]
    return ShapePlan(outputs, {x.name: None}, {4: begin + 1})


def layer_norm_grad(
    dtype: str,
    x: Input,
    scale: Input | None,
    bias: Input | None,
    mean: Input,
    variance: Input,
    out_grad: Input,
    _: float,
    begin_norm_axis: int,
) -> ShapePlan:
    begin = _first_normalised(x, begin_norm_axis, scale, bias)
    _check_shape(out_grad, x.shape, x)
    for statistic in (mean, variance):
        _check_shape(statistic, x.shape[:begin], x)
    weights = [Meta(each.shape, each.dtype) if each else None for each in (scale, bias)]
    leading = dict.fromkeys(each.name for each in (x, mean, variance, out_grad))
    return ShapePlan([Meta(x.shape, dtype, batched=True), *weights], leading, {7: begin + 1})


def _check_rotary_table(sin: Input, cos: Input, q: Input, length: int | None) -> None:
    _check_shape(cos, sin.shape, sin)
    shape = sin.shape
    if len(shape) == 4 and known(shape[0] == 1) and known(shape[2] == 1):
        shape = shape[1::2]
    if len(shape) != 2:
        raise ShapeError(f"{sin} must be [positions, head_dim] or [1, positions, 1, head_dim]")
    check_axis("head_dim", (q.shape[-1], q), (shape[1], sin))
    if length is not None:
        check_axis("seq", (length, q), (shape[0], sin))


def rotary(
    dtype: str,
    q: Input,
    k: Input | None,
    v: Input | None,
    sin: Input | None,
    cos: Input | None,
    position_ids: Input | None,
    _: bool,
    time_major: bool,
) -> ShapePlan:
    """Dims before the usual four are more batches, which is what lets vmap make one call."""
    names = ("seq", "batch") if time_major else ("batch", "seq")
    rotated = [each for each in (q, k, v) if each]
    for each in rotated:
        if len(each.shape) < 4 or len(each.shape) != len(q.shape):
            raise ShapeError(f"{each} must have the dims `{' '.join(names)} heads head_dim`")
        _check_shape(each, q.shape[:-4] + each.shape[-4:], q)
        for dim, axis in ((-4, names[0]), (-3, names[1]), (-1, "head_dim")):
            check_axis(axis, (q.shape[dim], q), (each.shape[dim], each))
    if not expect(q.shape[-1] % 2 == 0):
        raise ShapeError(f"axis `head_dim` must be even, but has size {q.shape[-1]} in {q}")
    sizes = dict(zip(names, q.shape[-4:-2], strict=True))
    if sin and cos:
        _check_rotary_table(sin, cos, q, None if position_ids else sizes["seq"])
    elif sin or cos:
        raise ShapeError("give both `sin` and `cos`, or neither")
    if position_ids:
        if len(position_ids.shape) != 2:
            raise ShapeError(f"{position_ids} must have the dims `batch seq`")
        if not known(position_ids.shape[0] == 1):
            check_axis("batch", (sizes["batch"], q), (position_ids.shape[0], position_ids))
        check_axis("seq", (sizes["seq"], q), (position_ids.shape[1], position_ids))
    outputs = [Meta(each.shape, dtype, batched=True) if each else None for each in (q, k, v)]
    return ShapePlan(outputs, dict.fromkeys(each.name for each in rotated))


def rotary_grad(dtype: str, *given: Any) -> ShapePlan:
    sin, cos, position_ids, q_grad, k_grad, v_grad, pairs, time_major = given
    return rotary(dtype, q_grad, k_grad, v_grad, sin, cos, position_ids, pairs, time_major)
