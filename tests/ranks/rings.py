"""The rings of the 2x2 mesh, and what checks on them share."""

import torch
from torch.profiler import ProfilerActivity, profile

from opwright.distributed import ring

WORLD, PAIR, ACROSS = 0, 1, 2


def everyones(ring_id, *shape, dtype=torch.float64):
    """A tensor for each rank of the ring, and this rank's. Small integers keep sums exact."""
    group = ring(ring_id)
    values = torch.randint(0, 4, (group.size(), *shape)).to(dtype)
    return values, values[group.rank()].clone()


def gloo_calls(function):
    """What `function` returns, and how many collectives the backend ran for it."""
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        result = function()
    return result, sum(event.name.startswith("gloo:") for event in recorded.events())


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)
