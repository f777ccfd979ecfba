"""Shapes the arguments of the norms and activations for the formulas in specs/row_ops.yaml."""

from collections.abc import Sequence
from math import prod

from torch import Tensor

from .library import ops, shaped


def _as_rows(x: Tensor, begin: int) -> Tensor:
    return shaped(x, (*x.shape[:begin], prod(x.shape[begin:])))


def _flat(*weights: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else _as_rows(each, 0) for each in weights]


def layer_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float, begin: int
) -> tuple[Tensor, Tensor, Tensor]:
    out, mean, variance = ops.normalise_rows(_as_rows(x, begin), *_flat(scale, bias), epsilon)
    return shaped(out, x.shape), mean, variance


def layer_norm_grad(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    out_grad: Tensor,
    epsilon: float,
    begin: int,
    wanted: int,
) -> list[Tensor | None]:
    inputs = (x, scale, bias)
    wanted &= sum(1 << position for position, each in enumerate(inputs) if each is not None)
    rows, rows_grad = _as_rows(x, begin), _as_rows(out_grad, begin)
    grads = ops.normalise_rows_grad(
        rows, *_flat(scale, bias), mean, variance, rows_grad, epsilon, wanted
    )
    return [
        None if grad is None or each is None else shaped(grad, each.shape)
        for grad, each in zip(grads, inputs, strict=True)
    ]


def _lines(x: Tensor, axis: int) -> tuple[bool, Sequence[int]]:
    """Return whether the lines along `axis` are rows, and the shape that a formula gets."""
    if x.numel() == 0:
        return True, (0, 1)  # an empty line has no maximum
    last = axis % max(x.dim(), 1) + 1
    columns = prod(x.shape[last:])
    return (True, x.shape[:last] or (1,)) if columns == 1 else (False, (*x.shape[:last], columns))


def softmax(x: Tensor, axis: int) -> Tensor:
    are_rows, shape = _lines(x, axis)
    formula = ops.softmax_rows if are_rows else ops.softmax_columns
    return shaped(formula(shaped(x, shape)), x.shape)


def softmax_(x: Tensor, axis: int) -> Tensor:
    are_rows, shape = _lines(x, axis)
    (ops.softmax_rows_ if are_rows else ops.softmax_columns_)(shaped(x, shape))
    return x


def softmax_grad(out: Tensor, out_grad: Tensor, axis: int) -> Tensor:
    are_rows, shape = _lines(out, axis)
    formula = ops.softmax_rows_grad if are_rows else ops.softmax_columns_grad
    return shaped(formula(shaped(out, shape), shaped(out_grad, shape)), out.shape)


def swiglu(x: Tensor, y: Tensor | None) -> Tensor:
    out: Tensor = ops.gate_halves(x) if y is None else ops.gate(x, y)
    return out


def swiglu_grad(
    x: Tensor, y: Tensor | None, out_grad: Tensor, wanted: int
) -> tuple[Tensor, Tensor | None]:
    if y is None:
        return ops.gate_halves_grad(x, out_grad), None
    x_grad, y_grad = ops.gate_grad(x, y, out_grad, wanted | 1)  # `x_grad` is not optional
    return x_grad, y_grad
