"""Tensor formulas on gloo, against one process. tests/spmd has many more on threads."""

import math
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

import opwright
from ranks.placing import R, compare, overwriting, place, sweep
from support.projects import ROOT
from support.random_sharding import NUMBERS, RandomCalls, load_formulas, preferring_stages
from support.tensors import leaf

staged = opwright.load(ROOT / "tests" / "fixtures" / "staged")


def rows_and_columns(whole, mesh):
    placements = {0: [R, R], 1: [R, R], 2: [Shard(0), Shard(1)]}[whole.dim()]
    return place(whole, mesh, placements[-mesh.ndim :])


def check_tensor_formulas(meshes):
    for function, make_inputs in (
        (staged.rms_norm, lambda: [leaf(3, 2, 41), leaf(41)]),
        (overwriting(staged.rms_norm_, 0), lambda: [leaf(3, 41), leaf(41)]),
        (staged.layer_norm, lambda: [leaf(3, 41)]),
        (staged.cross_entropy, lambda: [leaf(3, 41), torch.tensor([40, -100, 3])]),
        (staged.causal_softmax, lambda: [leaf(2, 5, 41)]),
        (staged.biased_mean, lambda: [leaf(3, 5), leaf(3)]),
        (staged.lookup, lambda: [leaf(5, 3), torch.randint(5, (2, 3))]),
        (partial(staged.group_shares, groups=4), lambda: [leaf(3, 12)]),
        (staged.extremes, lambda: [leaf(3, 41)]),
    ):
        sweep(function, make_inputs, meshes, rounds=4)


def check_random_formulas(meshes):
    library = load_formulas(Path(f"random{dist.get_rank()}"))
    for number in NUMBERS:
        for mesh in meshes:
            calls = RandomCalls(library, number, f"gloo {mesh.shape}", full=4, empty=1)
            with preferring_stages():
                calls.compare_on(mesh)


def check_a_maximum_keeps_a_nan_on_any_rank(meshes):
    x = torch.randn(2, 40, dtype=torch.float64)
    x[0, 0] = x[1, -1] = math.nan
    compare(staged.extremes, [x], meshes[0], rows_and_columns)


def loss(x, weight, label):
    return staged.cross_entropy(staged.layer_norm(staged.rms_norm(x, weight)), label)


def check_stages_under_compile_and_checkpointing(meshes):
    def on_dtensors(function):
        return lambda *given: (function if isinstance(given[0], DTensor) else loss)(*given)

    inputs = [leaf(4, 41), leaf(41), torch.tensor([40, -100, 3, 20])]
    compiled = torch.compile(loss, fullgraph=True)
    for function in (partial(checkpoint, loss, use_reentrant=False), compiled):
        compare(on_dtensors(function), inputs, meshes[1], rows_and_columns)
    inputs[2] = torch.full((4,), 41)
    with pytest.raises(IndexError, match="`label` is 41"):
        compiled(*(rows_and_columns(each, meshes[1]) for each in inputs))
