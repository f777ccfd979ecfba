"""Scattered extremes, `put` and `topk` in torch's own ops, for an export."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def _in_last_dim(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Move the elements along `dims` to a new last dim, in row-major order."""
    x = x.unsqueeze(-1)
    for dim in dims:
        x = x.unsqueeze(-1).transpose(dim, -1)
    return x.flatten(-1 - len(dims))


def _best(function: str, terms: Tensor, places: Tensor, size: int) -> Tensor:
    limits = None if terms.is_floating_point() else torch.iinfo(terms.dtype)
    ends = (limits.min, limits.max) if limits else (-math.inf, math.inf)
    start = terms.new_full([*terms.shape[:-1], size], ends[function == "amin"])
    return start.scatter_reduce(-1, places, terms, function)


def extremes_by(
    function: str, x: Tensor, position: Tensor, dims: Sequence[int], into: int, size: int
) -> Tensor:
    terms, places = _in_last_dim(x, dims), _in_last_dim(position, dims)
    best = _best(function, terms, places, size)
    if x.is_floating_point():  # onnxruntime would drop a NaN
        has_nan = _best("amax", terms.isnan().to(x.dtype), places, size) > 0
        best = best.masked_fill(has_nan, math.nan)
    return best.transpose(into, -1).squeeze(-1)


def overwritten(target: Tensor, parts: Sequence[Tensor], dims: Sequence[int], into: int) -> Tensor:
    """`parts` has the values, their positions, and whether each counts."""
    x, places, counts = (_in_last_dim(each, dims) for each in torch.broadcast_tensors(*parts))
    numbers = torch.where(counts, torch.arange(x.shape[-1], device=x.device), -1)
    last = _best("amax", numbers, places, target.shape[into])
    is_new, new = (
        each.transpose(into, -1).squeeze(-1) for each in (last >= 0, x.gather(-1, last.clamp(0)))
    )
    return torch.where(is_new, new, target)


def ranked(x: Tensor, dim: int, count: int, *, is_onnx: bool) -> Tensor:
    if not is_onnx:
        return x.sort(dim=dim, descending=True, stable=True).indices.narrow(dim, 0, count)
    # ONNX's TopK gives a tie to the lower position, but has no place for a NaN.
    if x.is_floating_point():
        # The exporter would round the largest double, as a plain number, to float32.
        one = x.new_ones([], dtype=torch.float64)
        largest = (one * 2.0 - 2.0**-52) * (one * 2.0**93) ** 11
        x = torch.where(x.isnan(), math.inf, x.double().minimum(largest))
    return x.topk(count, dim).indices
