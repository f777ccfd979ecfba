"""Ops that rearrange tensors, with Paddle's arguments."""

import torch
from torch import Tensor

from .library import require, wrap_axis


def _is(size: int, marker: int) -> bool:
    """A symbolic size stands for itself."""
    return isinstance(size, int) and size == marker


def reshape(x: Tensor, shape: list[int]) -> Tensor:
    if any(_is(size, 0) for size in shape[x.dim() :]) and x.numel() != 0:
        raise RuntimeError(
            f"reshape: a 0 in {shape} keeps a dim that the shape {list(x.shape)} lacks"
        )
    kept = [
        x.shape[dim] if dim < x.dim() and _is(size, 0) else size for dim, size in enumerate(shape)
    ]
    return x.reshape(kept)


def concat(x: list[Tensor], axis: int) -> Tensor:
    if not x:
        raise RuntimeError("concat: `x` must hold at least one tensor")
    return torch.cat(x, wrap_axis("concat", axis, max(x, key=Tensor.dim)))


def split(x: Tensor, sections: list[int], axis: int) -> tuple[Tensor, ...]:
    axis = wrap_axis("split", axis, x)
    given = [size for size in sections if not _is(size, -1)]
    if len(sections) - len(given) > 1:
        raise RuntimeError(f"split: only one of the sections {sections} can be -1")
    rest = x.shape[axis] - sum(given)
    require(
        rest == 0 if len(given) == len(sections) else rest >= 0,
        lambda: (
            f"split: the sections {sections} do not add up to size {x.shape[axis]} of axis {axis}"
        ),
    )
    return x.split_with_sizes([rest if _is(size, -1) else size for size in sections], axis)


def split_with_num(x: Tensor, num: int, axis: int) -> tuple[Tensor, ...]:
    axis = wrap_axis("split_with_num", axis, x)
    size = x.shape[axis]
    require(
        num > 0 and size % num == 0,
        lambda: f"split_with_num: size {size} of axis {axis} has no {num} equal parts",
    )
    return x.split_with_sizes([size // num] * num, axis)


def slice_(
    x: Tensor, axes: list[int], starts: list[int], ends: list[int], dropped: list[int]
) -> Tensor:
    dims = [wrap_axis("slice", axis, x) for axis in axes]
    if not len(set(dims)) == len(axes) == len(starts) == len(ends):
        raise RuntimeError(
            f"slice: axes {axes} must be distinct, and as many as starts {starts} and ends {ends}"
        )
    dropped = [wrap_axis("slice", axis, x) for axis in dropped]
    for dim, start, end in zip(dims, starts, ends, strict=True):
        # Paddle writes `x[-1]` as the range from -1 to 0.
        is_last = dim in dropped and _is(start, -1) and _is(end, 0)
        x = torch.ops.aten.slice.Tensor(x, dim, start, None if is_last else end)
    for dim in sorted(set(dropped), reverse=True):
        _require_single(x, dim)
        x = x.squeeze(dim)  # one at a time, which is all that DTensor has in torch 2.11
    return x


def _require_single(x: Tensor, dim: int) -> None:
    size = x.shape[dim]
    require(
        size == 1, lambda: f"slice: `decrease_axis` has axis {dim}, whose size is {size}, not 1"
    )
