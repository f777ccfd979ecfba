"""Random tensor formulas under random placements, against one device.

`SWEEP_FORMULAS` sets how many there are, and `SWEEP_SEED` picks others.
"""

import os
import random

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

import opwright
from opwright.runtime.building import compile_kernels
from opwright.runtime.library import kernel_sources
from opwright.spmd import from_formula
from support.nested import tensors_in
from support.projects import write_project
from support.random_formulas import FORMS, Operand, RandomFormula
from support.threaded_mesh import on_threads, spread

pytestmark = pytest.mark.xdist_group("random_sharded")

SEED = os.environ.get("SWEEP_SEED", "0")
NUMBERS = range(int(os.environ.get("SWEEP_FORMULAS", "2")))
CALLS, EMPTY_CALLS = 12, 2


def formula_of(number):
    return RandomFormula(f"{SEED} sharded {number}", FORMS[3 * number % len(FORMS)])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    entries = (formula_of(n).entry(f"f{n}", "float64", "backward : auto") for n in NUMBERS)
    folder = write_project(tmp_path_factory.mktemp("sharded"), "".join(entries))
    loaded = opwright.load(folder, package="random_sharded")
    sources = kernel_sources("random_sharded", "cpu")
    compile_kernels([each for each in sources if not each.op.endswith("_double_grad")])
    return loaded


def as_tensor(value):
    if not isinstance(value, Operand):
        return value
    x = value.view(value.storage).contiguous()
    return x.double().requires_grad_() if x.is_floating_point() else x


def anywhere(x, count, rng):
    shards = [Shard(dim) for dim in range(x.dim())]
    choices = [Replicate(), *[Partial()] * x.is_floating_point(), *shards, *shards]
    return [rng.choice(choices) for _ in range(count)]


def results_and_gradients(function, arguments, put, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    given = [put(each) if torch.is_tensor(each) else each for each in arguments]
    results = tensors_in(function(*given))
    floats = [each for each in results if each.requires_grad]
    used = rng.sample(floats, rng.randint(1, len(floats)))
    leaves = [each for each in tensors_in(given) if each.requires_grad]
    wanted = rng.choice([leaves, rng.sample(leaves, 1)])
    grads = [put(torch.randn(each.shape, generator=generator).double()) for each in used]
    return [*results, *torch.autograd.grad(used, wanted, grads, materialize_grads=True)]


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
@pytest.mark.parametrize("number", NUMBERS)
def test_values_and_gradients(library, monkeypatch, number, shape):
    # Tensors as small as these are often cheapest to gather, which would test no stage.
    monkeypatch.setattr(from_formula.Split, "bytes_sent", lambda split: -len(split.sharding))
    formula, function = formula_of(number), getattr(library, f"f{number}")
    print(formula.entry("f", "float64"))
    rng, calls = random.Random(f"{SEED} {number} {shape}"), []
    for at in range(CALLS + EMPTY_CALLS):
        given = formula.arguments(rng, formula.sizes(rng, empty=at >= CALLS))
        arguments = list(map(as_tensor, given.values()))
        try:
            calls.append(
                (at, arguments, results_and_gradients(function, arguments, lambda x: x, at))
            )
        except RuntimeError as error:
            assert at >= CALLS and "is empty" in str(error)

    def on_rank(mesh):
        own = random.Random(f"{SEED} {number} placements")

        def put(x):
            placed = spread(x, mesh, anywhere(x, mesh.ndim, own))
            places.append((list(x.shape), placed.placements))
            return placed

        for at, arguments, expected in calls:
            places = []
            found = results_and_gradients(function, arguments, put, at)
            for ours, theirs in zip(found, expected, strict=True):
                # An empty mean is NaN, and a Partial of no terms need not be.
                known = theirs.isfinite() | (at < CALLS)
                torch.testing.assert_close(
                    ours.full_tensor()[known],
                    theirs[known],
                    rtol=1e-9,
                    atol=1e-9,
                    msg=lambda text, places=places: f"{places}: {text}",
                )

    on_threads(shape, on_rank)
