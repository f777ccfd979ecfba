"""Spreads tensors over a mesh, and compares what ops make of them with one process."""

import random
from functools import partial

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from opwright.runtime.calling.values import map_tensors
from support.nested import tensors_in
from support.tensors import assert_same

R, P = Replicate(), Partial()


def place(whole, mesh, placements):
    """The parts of a Partial are far from equal shares of the value."""
    plain = [R if each.is_partial() else each for each in placements]
    value, coordinate = whole.detach(), mesh.get_coordinate()
    for dim in (dim for dim, each in enumerate(placements) if each.is_partial()):
        noise = torch.randint(1, 3, whole.shape).to(whole.dtype)
        value = noise if coordinate[dim] else value - noise
    local = distribute_tensor(value.clone(), mesh, plain, src_data_rank=None).to_local()
    placed = DTensor.from_local(
        local.contiguous(), mesh, placements, shape=whole.shape, stride=whole.contiguous().stride()
    )
    return placed.requires_grad_(whole.requires_grad)


def anywhere(whole, mesh):
    choices = [
        R,
        *[P] * (whole.dtype != torch.bool),
        *[Shard(dim) for dim in range(whole.dim())] * 2,
    ]
    return place(whole, mesh, [random.choice(choices) for _ in range(mesh.ndim)])


def gathered(values):
    return [each.full_tensor() for each in values]


def compare(function, inputs, mesh, put=anywhere):
    """Outputs and gradients against one process. The cotangents lie anywhere too."""
    spread = map_tensors(partial(put, mesh=mesh), inputs)
    found = [tensors_in(function(*each)) for each in (inputs, spread)]
    cotangents = [torch.randn_like(each) for each in found[0] if each.requires_grad]
    if cotangents:
        spread_cotangents = [put(each, mesh=mesh) for each in cotangents]
        for results, given, grads in zip(
            found, (inputs, spread), (cotangents, spread_cotangents), strict=True
        ):
            wanted = [each for each in tensors_in(given) if each.requires_grad]
            results.extend(
                torch.autograd.grad([each for each in results if each.requires_grad], wanted, grads)
            )
    try:
        assert_same(gathered(found[1]), found[0])
    except AssertionError as error:
        raise AssertionError(
            f"{[each.placements for each in tensors_in(spread)]}: {error}"
        ) from None


def sweep(function, make_inputs, meshes, rounds=3):
    for mesh in meshes:
        for _ in range(rounds):
            compare(function, make_inputs(), mesh)
        compare(function, map_tensors(torch.Tensor.detach, make_inputs()), mesh)


def _writable(x):
    """torch 2.11 cannot copy shards into a Partial tensor, as a recorded write may have to."""
    if isinstance(x, DTensor) and x.requires_grad and torch.__version__ < "2.13":
        x = x.redistribute(placements=[R if each.is_partial() else each for each in x.placements])
    return x.clone()


def overwriting(function, target):
    def call(*inputs):
        inputs = [_writable(x) if index == target else x for index, x in enumerate(inputs)]
        function(*inputs)
        return inputs[target]

    return call
