"""The layers of examples/parallel_layers.py: their numbers, and the ops that they run."""

from functools import partial

import torch
from torch.distributed.tensor import DTensor

import opwright_ops as ops
from opwright.distributed import record_collectives, ring
from opwright.runtime.adapters.torch_internals import Watching
from ranks.rings import ACROSS, PAIR
from support.projects import example
from support.tensors import assert_same

layers = example("parallel_layers")

MLP = "matmul add gelu matmul all_reduce add dropout"
ATTENTION = "matmul matmul matmul matmul scale softmax matmul matmul all_reduce add"
TRACES = {
    layers.mlp: MLP,
    layers.attention: ATTENTION,
    layers.decoder_layer: f"rms_norm {ATTENTION} add rms_norm {MLP} add",
}
NAMES = {"mp_allreduce_sum": "all_reduce", "native_dropout": "dropout"}


def traced(function):
    """Its result, and its ops on local tensors, but for views and those that only copy."""
    names = []

    def note(overload, arguments):
        name = NAMES.get(overload.overloadpacket.__name__, overload.overloadpacket.__name__)
        is_real = not any(getattr(each, "is_meta", False) for each in arguments.values())
        is_ours = overload.namespace == "opwright_ops" and name != "c_identity"
        if is_real and (is_ours or name.startswith(("all_", "reduce_", "dropout"))):
            names.append(name)

    function()  # DTensor works out its plans on fake tensors, once
    with Watching(note):
        return function(), " ".join(names)


def step(layer, mesh, by_hand):
    """Checks the numbers, and gives the forward's and the backward's ops."""
    whole = {name: each.double().requires_grad_() for name, each in layers.random_weights().items()}
    batch, cotangents = torch.randn(2, 4, 3, layers.WIDTH).double()
    expected = layer(batch.requires_grad_(), whole, layers.Region())
    expected.backward(cotangents)
    whole = {name: each for name, each in whole.items() if each.grad is not None}

    def mine(tensor):
        return tensor.chunk(2)[ring(ACROSS).rank()] if mesh.ndim == 2 else tensor

    x, weights = mine(batch).detach().requires_grad_(), layers.distribute(whole, mesh)
    if by_hand:
        weights = {
            name: each.to_local().detach().requires_grad_() for name, each in weights.items()
        }
        run = partial(layer, x, weights, layers.Region(PAIR))
    else:
        run = partial(layers.derived, layer, x, weights, mesh)
    out, forward = traced(run)
    differentiate = partial(
        torch.autograd.grad, out, [x, *weights.values()], mine(cotangents), retain_graph=True
    )
    (x_grad, *grads), backward = traced(differentiate)
    with record_collectives() as made:
        differentiate()
    assert {(each.kind, each.bytes, each.ranks) for each in made} == {
        ("all_reduce", x.numel() * 8, tuple(mesh.mesh[ring(ACROSS).rank()].tolist()))
        if mesh.ndim == 2
        else ("all_reduce", x.numel() * 8, tuple(mesh.mesh.tolist()))
    }
    assert_same((out, x_grad), (mine(expected), mine(batch.grad)))

    shards = layers.distribute({name: each.grad for name, each in whole.items()}, mesh)
    for grad, shard in zip(grads, shards.values(), strict=True):
        if isinstance(grad, DTensor):
            found = grad.redistribute(mesh, shard.placements).to_local()
        else:
            found = ops.all_reduce(grad, ACROSS) if mesh.ndim == 2 else grad
        assert_same(found, shard.to_local())
    return forward, backward.split()


def assert_layers(meshes, by_hand):
    for mesh in meshes:
        for layer, expected in TRACES.items():
            forward, backward = step(layer, mesh, by_hand)
            assert forward == expected, (layer, mesh, forward)
            assert backward.count("all_reduce") == expected.count("all_reduce"), backward
            if layer is layers.mlp:
                assert backward[-3:] == ["matmul", "matmul", "all_reduce"], backward


def check_layers_by_hand(meshes):
    assert_layers(meshes, by_hand=True)


def check_layers_from_placements(meshes):
    assert_layers(meshes, by_hand=False)
