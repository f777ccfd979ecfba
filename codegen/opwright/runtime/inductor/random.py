"""The random forms by torch's own ops. They give the numbers that the kernels give."""

import torch
from torch import Tensor

from opwright.base.random import GRIDS, philox


def random_uniform(key: Tensor, stream: Tensor, position: Tensor, dtype: torch.dtype) -> Tensor:
    block, word = position >> 2, position & 3
    a, b, c, d = philox((block & 0xFFFFFFFF, block >> 32, stream, 0), key)
    bits = torch.where(word < 2, torch.where(word == 0, a, b), torch.where(word == 2, c, d))
    return (bits >> 8).to(dtype) * 2.0**-24


def rounded_at_random(x: Tensor, number: Tensor, dtype: torch.dtype | str) -> Tensor:
    """The `cast` that follows takes away what the last addition rounds."""
    if not (grid := GRIDS.get(str(dtype).removeprefix("torch."))):
        return x
    given = x.detach()
    size = torch.maximum(given.abs(), torch.full_like(given, grid.least_normal))
    power = (size.log2().floor().clamp(max=127)).exp2()  # it may be off by one
    power = torch.where(power > size, power / 2, torch.where(power * 2 <= size, power * 2, power))
    steps = given.abs() / power * 2.0**grid.bits
    below = steps.floor()
    rounded = torch.where(number < steps - below, below + 1, below) * 2.0**-grid.bits * power
    return torch.where(given.abs() <= grid.largest, rounded.copysign(given) - (given - x), x)
