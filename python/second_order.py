"""The backward of each layer's backward, in ops that autograd can differentiate in turn."""

from typing import Any

import torch
from torch import Tensor

from .library import ops

_Gradients = tuple[Tensor | None, ...]


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _mean(x: Tensor) -> Tensor:
    return x.mean(-1, keepdim=True)


def _of_norm(
    unit: Tensor,
    inverse: Tensor,
    scale: Tensor | None,
    grad: Tensor,
    through_x: Tensor | None,
    through_scale: Tensor | None,
    *,
    centres: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """For `unit * scale`, where `unit` is a row, less its mean if it `centres`, times `inverse`.

    Return the gradients of the row, of `scale` before its sum over the rows, and of `grad`.
    """

    def slope(v: Tensor) -> Tensor:
        """The Jacobian of `unit`, which is symmetric, times `v`."""
        return ((v - _mean(v) if centres else v) - unit * _mean(v * unit)) * inverse

    scaled = grad if scale is None else grad * scale
    through_x = torch.zeros_like(unit) if through_x is None else _wide(through_x)
    moved, pulled = slope(through_x), slope(scaled)
    bent = moved * _mean(scaled * unit) + pulled * _mean(through_x * unit)
    x_grad = -(bent + unit * _mean(pulled * through_x)) * inverse
    grad_grad = moved if scale is None else moved * scale
    if through_scale is not None:
        x_grad, grad_grad = x_grad + slope(grad * through_scale), grad_grad + unit * through_scale
    return x_grad, grad * moved, grad_grad


def rms_norm(
    x: Tensor,
    scale: Tensor,
    inv_var: Tensor,
    grad: Tensor,
    through_x: Tensor | None,
    through_scale: Tensor | None,
) -> _Gradients:
    # The saved value, made a function of `x` again for the orders beyond this one.
    squares = _mean(_wide(x).square())
    inverse = inv_var.detach().unsqueeze(-1)
    inverse = inverse * torch.rsqrt(1 + (squares - squares.detach()) * inverse * inverse)
    x_grad, scale_grad, grad_grad = _of_norm(
        x * inverse, inverse, scale, _wide(grad), through_x, through_scale, centres=False
    )
    return x_grad, scale_grad.sum_to_size(scale.shape), None, grad_grad


def layer_norm(
    x: Tensor,
    scale: Tensor | None,
    grad: Tensor,
    through_x: Tensor | None,
    through_scale: Tensor | None,
    through_bias: Tensor | None,
    epsilon: float,
    begin: int,
) -> _Gradients:
    def flat(values: Tensor | None, start: int = 0) -> Any:
        return None if values is None else _wide(values).flatten(start)

    centred = (rows := flat(x, begin)) - _mean(rows)
    inverse = torch.rsqrt(_mean(centred.square()) + epsilon)
    given = flat(scale), flat(grad, begin), flat(through_x, begin), flat(through_scale)
    x_grad, scale_grad, grad_grad = _of_norm(centred * inverse, inverse, *given, centres=True)
    if through_bias is not None:
        grad_grad = grad_grad + flat(through_bias)
    summed = None if scale is None else scale_grad.sum_to_size(scale.numel()).reshape(scale.shape)
    return x_grad.reshape(x.shape), summed, None, None, None, grad_grad.reshape(x.shape)


def softmax(out: Tensor, grad_out: Tensor, grad_x_grad: Tensor, axis: int) -> _Gradients:
    first, second = ((each * out).sum(axis, keepdim=True) for each in (grad_out, grad_x_grad))
    return grad_x_grad * (grad_out - first) - grad_out * second, out * (grad_x_grad - second)


def swiglu(
    x: Tensor, y: Tensor | None, grad: Tensor, through_x: Tensor, through_y: Tensor | None
) -> _Gradients:
    if y is None:
        x_grad, grad_grad = ops.gate_halves_double_grad(x, grad, through_x)
        return x_grad, None, grad_grad
    return tuple(ops.gate_double_grad(x, y, grad, through_x, through_y))


def rotary(q: Tensor | None, k: Tensor | None, v: Tensor | None, *rest: Any) -> _Gradients:
    """The backward is linear, so its own backward is the forward."""
    rotate = ops.fused_rotary_position_embedding
    return tuple(None if x is None else rotate(x, None, None, *rest)[0] for x in (q, k, v))
