"""Matrix products on ATen's GEMM."""

from math import prod

import torch
from torch import Tensor

from .library import ops

_Gradients = tuple[Tensor | None, Tensor | None]

_MATVEC_DTYPES = (torch.float32, torch.bfloat16)


def _oriented(x: Tensor, transposed: bool) -> Tensor:
    return x.mT if transposed and x.dim() > 1 else x


def _suits_matvec(x: Tensor, y: Tensor) -> bool:
    """ATen's GEMM reads a large matrix at a fraction of the speed of memory, for a row or two."""
    is_large = y.dim() == 2 and y.numel() >= 2**16 and y.is_contiguous()
    return is_large and x.is_cpu and x.dtype in _MATVEC_DTYPES and x.numel() <= 2 * y.shape[1]


def matmul(x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor:
    if transpose_y and not transpose_x and _suits_matvec(x, y):
        product: Tensor = ops.matvec.default(x, y)
        return product
    return torch.matmul(_oriented(x, transpose_x), _oriented(y, transpose_y))


def matmul_flops(x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> int:
    """As torch counts: a product and a sum for each term."""
    columns = y.shape[-2 if transpose_y else -1] if y.dim() > 1 else 1
    return (
        2 * prod(torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])) * prod(x.shape[-2:]) * columns
    )


def gemm_epilogue_flops(
    x: Tensor, y: Tensor, _: Tensor, trans_x: bool, trans_y: bool, __: str
) -> int:
    return matmul_flops(x, y, trans_x, trans_y)


def _product_like(operand: Tensor, transposed: bool, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, as the gradient of `operand`: in its orientation, and summed over batches."""
    if transposed:
        left, right = right.mT, left.mT
    if operand.dim() == 2 and left.dim() > 2:
        # One GEMM over all batches needs no product for each one.
        left, right = left.mT.flatten(0, -2).mT, right.flatten(0, -2)
    product: Tensor = ops.matmul(left, right)
    return product.sum_to_size(operand.shape)


def matmul_grad(
    x: Tensor, y: Tensor, out_grad: Tensor, transpose_x: bool, transpose_y: bool, wanted: int
) -> _Gradients:
    x_shape, y_shape = x.shape, y.shape
    if y.dim() == 1:
        y, out_grad, transpose_y = y.unsqueeze(-1), out_grad.unsqueeze(-1), False
    if x.dim() == 1:
        x, out_grad, transpose_x = x.unsqueeze(0), out_grad.unsqueeze(-2), False

    def adjoint(operand: Tensor, transposed: bool) -> Tensor:
        return _oriented(operand, not transposed).conj()

    x_grad = y_grad = None
    if wanted & 1:
        x_grad = _product_like(x, transpose_x, out_grad, adjoint(y, transpose_y)).view(x_shape)
    if wanted & 2:
        y_grad = _product_like(y, transpose_y, adjoint(x, transpose_x), out_grad).view(y_shape)
    return x_grad, y_grad


def gemm_epilogue(
    x: Tensor, y: Tensor, bias: Tensor, trans_x: bool, trans_y: bool, activation: str
) -> tuple[Tensor, Tensor | None]:
    if y.dim() == 1:
        bias = bias[0]
    elif activation == "none":
        return torch.nn.functional.linear(
            _oriented(x, trans_x), _oriented(y, not trans_y), bias
        ), None
    product = matmul(x, y, trans_x, trans_y)
    if activation == "none":
        return product.add_(bias), None
    out, biased = ops.bias_activation_(product, bias, activation == "gelu")
    return out, biased


def gemm_epilogue_grad(
    x: Tensor,
    y: Tensor,
    biased: Tensor | None,
    out_grad: Tensor,
    biased_grad: Tensor | None,
    trans_x: bool,
    trans_y: bool,
    activation: str,
    wanted: int,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    grad = out_grad
    if activation != "none":
        grad = (
            ops.relu_grad(biased, grad)
            if activation == "relu"
            else ops.gelu_grad(biased, grad, False)
        )
    if biased_grad is not None:
        grad = grad + biased_grad
    bias_grad = None
    if wanted & 4:
        bias_grad = grad.sum().view(1) if y.dim() == 1 else grad.sum_to_size(grad.shape[-1:])
    return (*matmul_grad(x, y, grad, trans_x, trans_y, wanted), bias_grad)
