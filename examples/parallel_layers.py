"""Column- and row-parallel layers, both ways: by hand, and derived from DTensor placements.

    torchrun --standalone --nproc-per-node 2 examples/parallel_layers.py

The layers are written once. By hand, each rank has plain shards, and `Region` places the
collectives. With DTensors it places nothing, and the ops' sharding rules find the same ones.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

import opwright_ops as ops
from opwright.distributed import record_collectives, register_ring

Weights = Mapping[str, Tensor]

WIDTH, HEAD_DIM, RING = 16, 4, 1
COLUMNS, ROWS, WHOLE = Shard(1), Shard(0), Replicate()

#: The shape of each weight, and how the model-parallel ranks share it.
LAYOUTS: dict[str, tuple[tuple[int, ...], Placement]] = {
    **dict.fromkeys(("q", "k", "v"), ((WIDTH, WIDTH), COLUMNS)),
    "o": ((WIDTH, WIDTH), ROWS),
    "up": ((WIDTH, 4 * WIDTH), COLUMNS),
    "down": ((4 * WIDTH, WIDTH), ROWS),
    "up_bias": ((4 * WIDTH,), ROWS),
    **dict.fromkeys(("o_bias", "down_bias", "attention_norm", "mlp_norm"), ((WIDTH,), WHOLE)),
}


@dataclass(frozen=True)
class Region:
    """The two ends of a stretch in which the ranks of a ring do different work."""

    ring_id: int | None = None

    def enter(self, x: Tensor) -> Tensor:
        return x if self.ring_id is None else ops.c_identity(x, self.ring_id)

    def leave(self, x: Tensor) -> Tensor:
        return x if self.ring_id is None else ops.mp_allreduce_sum(x, self.ring_id)


def mlp(x: Tensor, weights: Weights, region: Region, dropout: float = 0.0) -> Tensor:
    hidden = ops.gelu(ops.add(ops.matmul(region.enter(x), weights["up"]), weights["up_bias"]))
    out = ops.add(region.leave(ops.matmul(hidden, weights["down"])), weights["down_bias"])
    return ops.dropout(out, p=dropout)


def attention(x: Tensor, weights: Weights, region: Region) -> Tensor:
    x = region.enter(x)
    q, k, v = (
        ops.transpose(ops.reshape(ops.matmul(x, weights[name]), [0, 0, -1, HEAD_DIM]), [0, 2, 1, 3])
        for name in "qkv"
    )
    scores = ops.softmax(ops.scale(ops.matmul(q, k, transpose_y=True), HEAD_DIM**-0.5))
    mixed = ops.reshape(ops.transpose(ops.matmul(scores, v), [0, 2, 1, 3]), [0, 0, -1])
    return ops.add(region.leave(ops.matmul(mixed, weights["o"])), weights["o_bias"])


def decoder_layer(x: Tensor, weights: Weights, region: Region) -> Tensor:
    x = ops.add(x, attention(ops.rms_norm(x, weights["attention_norm"]), weights, region))
    return ops.add(x, mlp(ops.rms_norm(x, weights["mlp_norm"]), weights, region))


Layer = Callable[[Tensor, Weights, Region], Tensor]


def random_weights() -> dict[str, Tensor]:
    return {name: torch.randn(shape) / 4 for name, (shape, _) in LAYOUTS.items()}


def distribute(weights: Weights, mesh: DeviceMesh) -> dict[str, DTensor]:
    """The last mesh dim is model parallel, and any before it are data parallel."""
    return {
        name: distribute_tensor(
            weight, mesh, [*[WHOLE] * (mesh.ndim - 1), LAYOUTS[name][1]], src_data_rank=None
        )
        for name, weight in weights.items()
    }


def derived(layer: Layer, x: Tensor, weights: Weights, mesh: DeviceMesh) -> Tensor:
    """Takes and gives this rank's batch, as the layers by hand do."""
    placements = [*[Shard(0)] * (mesh.ndim - 1), WHOLE]
    out = layer(DTensor.from_local(x, mesh, placements), weights, Region())
    assert isinstance(out, DTensor)
    return out.redistribute(mesh, placements).to_local()


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    register_ring(RING, mesh.get_group())
    torch.manual_seed(0)
    x, weights = torch.randn(2, 8, WIDTH, requires_grad=True), random_weights()
    spread = distribute(weights, mesh)
    shards = {name: weight.to_local() for name, weight in spread.items()}
    ways: dict[str, Callable[[], Tensor]] = {
        "by hand": lambda: decoder_layer(x, shards, Region(RING)),
        "derived": lambda: derived(decoder_layer, x, spread, mesh),
    }
    for name, run in ways.items():
        with record_collectives() as forward:
            out = run()
        with record_collectives() as backward:
            out.sum().backward()
        error = (out - decoder_layer(x, weights, Region())).abs().max()
        if dist.get_rank() == 0:
            kinds = [[each.kind for each in calls] for calls in (forward, backward)]
            print(f"{name}: off by {error:.1e}, forward {kinds[0]}, backward {kinds[1]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
