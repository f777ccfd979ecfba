"""Integers that stand for numbers while ranks take a maximum or a minimum.

gloo and NCCL may drop a NaN from an extreme of floats. The maximum of these keys keeps it.
"""

import torch
from torch import Tensor


def _mirrored(bits: Tensor) -> Tensor:
    """The bits of negative floats run the wrong way. This turns them round, and back."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _carriers(dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    return (dtype, torch.int64) if dtype == torch.float64 else (torch.float32, torch.int32)


def extreme_keys(values: Tensor, kind: str) -> Tensor:
    """Return integers of which the largest stands for the "max" or the "min" of real `values`."""
    if not values.is_floating_point():
        return (~values if kind == "min" else values).long()
    floats, integers = _carriers(values.dtype)
    wide = values.to(floats)
    bits = (-wide if kind == "min" else wide).view(integers)
    return torch.where(wide.isnan(), torch.iinfo(integers).max, _mirrored(bits))


def from_extreme_keys(keys: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """Return the values of this dtype that `extreme_keys` made these keys for."""
    if not dtype.is_floating_point:
        return ~keys.to(dtype) if kind == "min" else keys.to(dtype)
    floats, integers = _carriers(dtype)
    values = _mirrored(keys.to(integers)).view(floats)
    return (-values if kind == "min" else values).to(dtype)
