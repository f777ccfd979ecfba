"""`mp_allreduce_sum_` beside `dist.all_reduce`, on two ranks that this file starts."""

import json
import os
import sys
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist

from measure import Row, in_turns, on_two_ranks

_SIZES = {"1 KB": 2**10, "16 KB": 2**14, "256 KB": 2**18, "4 MB": 2**22, "64 MB": 2**26}


def collectives(device: str) -> Iterator[Row]:
    if device == "cuda" and torch.cuda.device_count() < 2:
        print("collectives: skipped, since they need two GPUs")
        return
    for size, times in on_two_ranks(__file__, device).items():
        yield Row("mp_allreduce_sum_", size, "dist.all_reduce", "cost", 1.1, times[0], times[1])


def _rank(device: str) -> None:
    import opwright_ops as ops

    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    times = {}
    for label, size in _SIZES.items():
        x = torch.full([size // 4], dist.get_rank() + 1.0, device=device)
        assert bool((ops.mp_allreduce_sum_(x) == 3).all())
        ours, peer = partial(ops.mp_allreduce_sum_, x.zero_()), partial(dist.all_reduce, x)
        # Both ranks must make as many calls, so the count cannot come from a timing.
        times[label] = in_turns(ours, peer, calls=min(24, max(1, 2**25 // size)), rounds=151)
    if dist.get_rank() == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    _rank(sys.argv[1])
