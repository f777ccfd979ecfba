"""The write to the cache in plain torch: the reference, and the kernel for a GPU."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor


def write(
    key_cache: Tensor,
    value_cache: Tensor,
    key: Tensor,
    value: Tensor,
    slot: Tensor,
    key_scale: float,
    value_scale: float,
) -> None:
    kept = slot >= 0
    for cache, rows, scale in ((key_cache, key, key_scale), (value_cache, value, value_scale)):
        is_fp8 = cache.dtype == torch.float8_e4m3fn
        stored = (rows.float() / scale).clamp(-448, 448) if is_fp8 else rows
        cache[slot[kept]] = stored[kept].to(cache.dtype)


def samples(make: Callable[..., Tensor]) -> Iterator[tuple[Tensor, ...]]:
    key, value = make(3, 2, 5), make(3, 2, 5)
    slot = torch.tensor([4, -1, 0], device=key.device)
    for dtype in (key.dtype, torch.float8_e4m3fn):
        yield make(6, 2, 5, dtype=dtype), make(6, 2, 5, dtype=dtype), key, value, slot
