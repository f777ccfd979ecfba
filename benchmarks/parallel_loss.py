"""A one-line cross entropy on a sharded vocabulary, beside torch's `loss_parallel`."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from formulas import library
from measure import Row, gained_bytes, in_turns, on_two_ranks

_TOKENS, _WORDS = 512, 49152


def parallel_loss(device: str) -> Iterator[Row]:
    if device != "cpu":
        return
    times, memory = on_two_ranks(__file__, device)
    title = "sharded cross entropy"
    yield Row(title, "both passes", "loss_parallel", "speed", 1.0, *times)
    yield Row(title, "peak memory", "loss_parallel", "cost", 1.0, memory[:1], memory[1:], "B")


def _rank(device: str) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import loss_parallel

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    mesh, cross_entropy = init_device_mesh(device, (2,)), library().cross_entropy
    logits: Any = distribute_tensor(torch.randn(_TOKENS, _WORDS), mesh, [Shard(1)]).requires_grad_()
    label = distribute_tensor(torch.randint(_WORDS, (_TOKENS,)), mesh, [Replicate()])

    def with_gradient(loss: Tensor) -> list[Tensor]:
        results: list[Any] = [loss, *torch.autograd.grad(loss, logits)]
        return [each.to_local() for each in results]

    def ours() -> list[Tensor]:
        return with_gradient(cross_entropy(logits, label).mean())

    def peer() -> list[Tensor]:
        with loss_parallel():
            return with_gradient(functional.cross_entropy(logits, label))

    torch.testing.assert_close(ours(), peer(), rtol=1e-4, atol=1e-10)
    memory = [gained_bytes(each) + logits.to_local().nbytes for each in (ours, peer)]
    # Both ranks must make as many calls, so the count cannot come from a timing.
    times = in_turns(ours, peer, calls=1, rounds=21)
    if dist.get_rank() == 0:
        print(json.dumps([times, memory]))
    dist.destroy_process_group()


if __name__ == "__main__":
    _rank(sys.argv[1])
