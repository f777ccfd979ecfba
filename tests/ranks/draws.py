"""Random numbers on ranks whose seeds differ."""

from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from ranks.placing import R, place
from support.draws import library, seeded
from support.tensors import assert_same

draws = library()


def twice(x):
    return draws.dropout(draws.dropout(x) ** 2)


def assert_masks_of_first_rank(function, mesh, placements):
    x = torch.ones(3, 7, 21, requires_grad=True)
    expected = seeded(twice, x, seed=int(mesh.mesh.flatten()[0]))
    spread = place(x, mesh, placements)
    out = seeded(function, spread, seed=dist.get_rank())
    (gradient,) = torch.autograd.grad(out, spread, spread.detach())
    assert list(out.placements) == placements
    assert_same([out.full_tensor(), gradient.full_tensor()], [expected, 2 * expected])


def check_a_mesh_draws_what_its_first_rank_would(meshes):
    for function in (twice, partial(checkpoint, twice, use_reentrant=False)):
        assert_masks_of_first_rank(function, meshes[0], [Shard(2)])
        for placements in ([R, R], [Shard(1), R], [Shard(2), Shard(0)], [Shard(1), Shard(1)]):
            assert_masks_of_first_rank(function, meshes[1], placements)
    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    assert_masks_of_first_rank(compiled, meshes[1], [Shard(1), R])
