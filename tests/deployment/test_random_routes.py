"""Random formulas on hard values, through every route, against their kernels.

`SWEEP_FORMULAS` sets how many there are, and `SWEEP_SEED` picks others.
"""

import os
import random

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import opwright
from opwright.runtime.library import build_all
from support.hard_formulas import HardFormula, hard_arguments
from support.hard_values import assert_within_ulps
from support.projects import write_project
from support.random_sharding import preferring_stages
from support.routes import by_inductor, by_onnx, by_package
from support.threaded_mesh import on_threads, spread

pytestmark = [
    pytest.mark.xdist_group("onnx"),
    pytest.mark.usefixtures("on_device"),
    pytest.mark.slow,
]

SEED = os.environ.get("SWEEP_SEED", "0")
NUMBERS = range(int(os.environ.get("SWEEP_FORMULAS", "1")))
SHAPES = [(6, 3, 4), (9, 5, 37), (2, 19, 2)]


def spec_of(number):
    return HardFormula(f"{SEED} routes {number}", divides=number % 3 == 1).entry(f"f{number}")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("routes"), "".join(map(spec_of, NUMBERS)))
    loaded = opwright.load(folder, package="random_routes")
    build_all("random_routes", "cpu")
    return loaded


@pytest.fixture(params=NUMBERS)
def function(request, library):
    print(spec_of(request.param))  # pytest shows it if the test fails
    return getattr(library, f"f{request.param}")


@pytest.fixture
def calls():
    rng = random.Random(f"{SEED} arguments")
    return [hard_arguments(shape, rng.getrandbits(32)) for shape in SHAPES * 3]


@pytest.mark.parametrize(
    "route", [by_inductor, by_onnx, pytest.param(by_package, marks=pytest.mark.long)]
)
def test_a_trace_serves_every_size(function, calls, route):
    run = route(function, calls[0], dynamic=[[0, 1, 2], [0], [0, 1, 2]])
    for given in calls:
        assert_within_ulps(run(*given), function(*given))


def test_vmap(function, calls):
    for start in range(len(SHAPES)):
        samples = calls[start :: len(SHAPES)]
        found = torch.vmap(function)(*map(torch.stack, zip(*samples, strict=True)))
        for at, given in enumerate(samples):
            assert_within_ulps([each[at] for each in found], function(*given))


def test_shards(function, calls):
    """Some shards are uneven, and some are empty."""
    expected = [function(*given) for given in calls]

    def on_rank(mesh):
        for at, (x, y, k) in enumerate(calls):
            dim = at // len(SHAPES)
            places = Shard(dim), Shard(0) if dim == 2 else Replicate(), Shard(dim)
            given = (spread(t, mesh, [p]) for t, p in zip((x, y, k), places, strict=True))
            assert_within_ulps([each.full_tensor() for each in function(*given)], expected[at])

    with preferring_stages():
        on_threads((3,), on_rank)
