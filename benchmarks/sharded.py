"""The cost of a repeated call on DTensors. It moves no data, so one rank stands for all."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist

from measure import Row, in_turns


def sharded(device: str) -> Iterator[Row]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    import opwright_ops as ops

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        dist.init_process_group(init_method=f"file://{folder}/store", rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        mesh = init_device_mesh(device, (1,))
        for label, requires_grad in (("no gradient", False), ("recording a gradient", True)):
            x, y = (
                distribute_tensor(torch.randn(8, requires_grad=requires_grad), mesh, [Shard(0)])
                for _ in range(2)
            )
            ours, peer = partial(ops.multiply, x, y), partial(torch.mul, x, y)
            torch.testing.assert_close(ours(), peer())
            mine, theirs = in_turns(ours, peer)
            yield Row("call on DTensors", label, "torch.mul", "cost", 1.2, mine, theirs)
