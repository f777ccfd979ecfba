"""Division and shifts as the kernel computes them, from ops that exports get right.

The two operands of each function have one dtype. include/opwright/math.h has the kernel's versions.
"""

import math

import torch
from torch import Tensor


def _divisor(y: Tensor) -> Tensor:
    """The lowest integer over -1 traps, and 1 leaves the same remainder."""
    return torch.where(y == -1, 1, y) if y.dtype.is_signed else y


def fmod(x: Tensor, y: Tensor) -> Tensor:
    if not x.is_floating_point():
        rest = remainder(x, y)
        return torch.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)
    # torch's vector version is NaN where the quotient overflows, so multiples of `y` go first.
    # A Python number stays within the range of float32, which is all that ONNX's exporter keeps.
    step = math.prod([torch.full_like(y, 2.0**100)] * (1 if x.dtype == torch.float32 else 7))
    for divisor in (y * step * step, y * step, y):
        x = torch.where(x.abs() < divisor.abs(), x, torch.fmod(x, divisor))
    return x


def _rounded_up(rest: Tensor, y: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (y < 0))


def remainder(x: Tensor, y: Tensor) -> Tensor:
    if not x.is_floating_point():
        return torch.remainder(x, _divisor(y))
    rest = fmod(x, y)
    return torch.where(_rounded_up(rest, y), rest + y, rest)


def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    if not x.is_floating_point():
        quotient = torch.floor_divide(x, _divisor(y))
        return torch.where(y == -1, -x, quotient) if y.dtype.is_signed else quotient
    # floor(x / y) is one too high where the quotient rounds up to an integer, as for 1 // 0.1.
    rest, plain = fmod(x, y), x / y
    quotient = (x - rest) / y - _rounded_up(rest, y).to(x.dtype)
    low = quotient.floor()
    nearest = torch.where(quotient - low > 0.5, low + 1, low)
    signed_zero = plain.clamp(-0.5, 0.5).round()
    return torch.where(y == 0, plain, torch.where(quotient == 0, signed_zero, nearest))


def shift_left(x: Tensor, count: Tensor) -> Tensor:
    """A count that is negative, or the width or more, shifts every bit out."""
    count = count.long()
    shifted = torch.bitwise_left_shift(x.long(), count & 63)
    return torch.where((count >= 0) & (count < 64), shifted, 0).to(x.dtype)


def shift_right(x: Tensor, count: Tensor) -> Tensor:
    count = count.long()
    count = torch.where((count >= 0) & (count < 64), count, 63)
    return torch.bitwise_right_shift(x.long(), count).to(x.dtype)
