"""What the hand-written Python of this library shares."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

#: This library's own ops, under whatever name the package has.
ops = getattr(torch.ops, __name__.partition(".")[0])


def require(condition: bool, message: Callable[[], str]) -> None:
    """Raises RuntimeError. On a size that depends on data, it becomes a check in the trace."""
    torch._check(condition, message)


def shaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x.reshape(shape)`, without the cost of a call if it has that shape."""
    return x if x.shape == tuple(shape) else x.reshape(shape)


def wrap_axis(op: str, axis: int, x: Tensor) -> int:
    """`axis` counted from the front."""
    if isinstance(axis, float | complex):
        raise TypeError(f"{op}: an axis must be an integer, but it is {axis}")
    if not -x.dim() <= axis < x.dim():
        raise IndexError(f"{op}: axis {axis} is out of range for a tensor of shape {list(x.shape)}")
    return int(axis) % x.dim()
