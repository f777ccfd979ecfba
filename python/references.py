"""The hand-written ops in plain torch, for `opwright test`. None of it is fast."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    left = x.mT if transpose_x and x.dim() > 1 else x
    return left @ (y.mT if transpose_y and y.dim() > 1 else y)


def gemm_epilogue(
    x: Tensor, y: Tensor, bias: Tensor, trans_x: bool, trans_y: bool, activation: str
) -> tuple[Tensor, Tensor | None]:
    biased = matmul(x, y, trans_x, trans_y) + (bias if y.dim() > 1 else bias[0])
    if activation == "none":
        return biased, None
    return getattr(functional, activation)(biased), biased


def rms_norm(x: Tensor, scale: Tensor, epsilon: float = 1e-6) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon) * scale


def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    begin: int = 1,
) -> Tensor:
    shape = x.shape[begin:]
    scale, bias = (each if each is None else each.reshape(shape) for each in (scale, bias))
    return functional.layer_norm(x, shape, scale, bias, epsilon)


def softmax(x: Tensor, axis: int) -> Tensor:
    return x.softmax(axis)


def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    gate, value = (x, y) if y is not None else x.split([x.shape[-1] // 2] * 2, -1)
    return functional.silu(gate) * value


def rotary(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    sin: Tensor | None,
    cos: Tensor | None,
    ids: Tensor | None,
    pairs: bool = True,
    time_major: bool = False,
    base: float = 10000.0,
) -> tuple[Tensor | None, ...]:
    size = q.shape[-1]
    ids = torch.arange(q.shape[0 if time_major else 1])[None] if ids is None else ids.long()
    if sin is None or cos is None:
        angles = ids[..., None] * base ** (-torch.arange(0, size, 2, dtype=torch.float64) / size)
        angles = angles.repeat_interleave(2, -1) if pairs else torch.cat([angles, angles], -1)
        tables = [angles.sin(), angles.cos()]
    else:
        tables = [each.flatten(0, -2)[ids] for each in (sin, cos)]
    sines, cosines = (
        (t.transpose(0, 1) if time_major else t)[:, :, None].to(q.dtype) for t in tables
    )

    def turned(x: Tensor) -> Tensor:
        if pairs:
            return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        return torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1)

    return tuple(x if x is None else x * cosines + turned(x) * sines for x in (q, k, v))


def embedding(x: Tensor, weight: Tensor, padding: int = -1, _: bool = False) -> Tensor:
    return weight[x.long()] * (x != padding)[..., None]


def c_embedding(weight: Tensor, x: Tensor, start_index: int, _: int) -> Tensor:
    rows = torch.arange(start_index, start_index + len(weight))
    return (x[..., None] == rows).to(weight.dtype) @ weight


def cross_entropy(
    x: Tensor,
    label: Tensor,
    soft: bool = False,
    use_softmax: bool = True,
    _: bool = True,
    ignore: int = -100,
    axis: int = -1,
) -> tuple[Tensor, Tensor]:
    logs = x.log_softmax(axis) if use_softmax else x.log()
    if not soft:
        classes = torch.arange(x.shape[axis])
        label = ((label.movedim(axis, -1) == classes) & (classes != ignore)).movedim(-1, axis)
    return logs.exp(), -(label * logs).sum(axis, keepdim=True)


def cross_entropy_on_one_rank(
    x: Tensor, label: Tensor, ignore: int, *_: int
) -> tuple[Tensor, Tensor]:
    return cross_entropy(x, label, ignore=ignore)


def on_one_rank(x: Tensor, *_: object) -> Tensor:
    """A collective has nothing to add."""
    return x


def dropout_at_inference(x: Tensor, _: None, p: float, __: bool, mode: str, *___: object) -> Tensor:
    return x if mode == "upscale_in_train" else x * (1 - p)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def sum_(x: Tensor, axis: Sequence[int], dtype: torch.dtype | None, keepdim: bool) -> Tensor:
    return x.sum(list(axis or range(x.dim())), keepdim, dtype=dtype)


def mean(x: Tensor, axis: Sequence[int], keepdim: bool) -> Tensor:
    return x.mean(list(axis or range(x.dim())), keepdim)


def max_(x: Tensor, axis: Sequence[int], keepdim: bool) -> Tensor:
    return x.amax(list(axis or range(x.dim())), keepdim)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape([size or x.shape[dim] for dim, size in enumerate(shape)])


def transpose(x: Tensor, perm: Sequence[int]) -> Tensor:
    return x.permute(list(perm))


def concat(x: list[Tensor], axis: int) -> Tensor:
    return torch.cat(x, axis)


def split(x: Tensor, sections: Sequence[int], axis: int) -> Sequence[Tensor]:
    rest = x.shape[axis] - sum(size for size in sections if size >= 0)
    parts: Sequence[Tensor] = x.split([rest if size < 0 else size for size in sections], axis)
    return parts


def split_with_num(x: Tensor, num: int, axis: int) -> Sequence[Tensor]:
    return x.tensor_split(num, axis)


def slice_(
    x: Tensor,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    _: object,
    dropped: Sequence[int],
) -> Tensor:
    parts = dict(zip(axes, map(slice, starts, ends), strict=True))
    return x[tuple(parts.get(dim, slice(None)) for dim in range(x.dim()))].squeeze(list(dropped))
