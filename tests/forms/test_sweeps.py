"""Random formulas with scans, scatters, `put` and `topk`, against an evaluator of their text.

`SWEEP_FORMS` sets how many of each family run on the interpreter, and `SWEEP_FORMULAS` how many
are compiled.
"""

import os
import random

import pytest

import opwright
from compiler.test_interpreted import SEED, check_all
from formulas import test_random_tensors as compiled
from opwright.runtime.building.ahead import compile_kernels
from support.projects import write_project
from support.random_positions import PositionsBesideProducts, RandomPositions
from support.random_scans import RandomScans, ScansBesidePositions, ScansBesideProducts, WideScans
from support.random_sharding import RandomCalls, preferring_stages
from support.threaded_mesh import on_threads

FORMULAS, BATCH = int(os.environ.get("SWEEP_FORMS", "130")), 26
COMPILED = range(int(os.environ.get("SWEEP_FORMULAS", "3")))
FAMILIES = {"scans": RandomScans, "positions": RandomPositions}
WITH_PRODUCTS = {"scans": ScansBesideProducts, "positions": PositionsBesideProducts}

pytestmark = pytest.mark.parametrize("family", FAMILIES)
long = pytest.mark.long


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=long) for n in range(BATCH, FORMULAS, BATCH))]
)
def test_on_the_interpreter(tmp_path, family, first):
    numbers = range(first, first + BATCH)
    check_all({n: FAMILIES[family](f"{SEED} {family} {n}", n) for n in numbers}, tmp_path)


@long
def test_wide_scans_and_scans_beside_positions(tmp_path, family):
    formula = {"scans": WideScans, "positions": ScansBesidePositions}[family]
    check_all({n: formula(f"{SEED} mixed {family} {n}", n) for n in range(FORMULAS // 4)}, tmp_path)


@pytest.mark.slow
def test_beside_products(tmp_path, family):
    numbers = range(FORMULAS // 20)
    check_all({n: WITH_PRODUCTS[family](f"{SEED} dot {family} {n}", n) for n in numbers}, tmp_path)


@long
@pytest.mark.parametrize("is_emulated", [False, True], ids=["cpu", "emulator"])
@pytest.mark.parametrize("number", COMPILED)
def test_compiled(tmp_path, device, family, number, is_emulated):
    formula = FAMILIES[family](f"{SEED} compiled {family} {number}", 4 * number)
    case = compiled.Case(f"_{family}{number}", tmp_path, is_emulated, device, formula)
    case.rng = random.Random(f"{SEED} {number} arguments")
    print(case.spec)  # pytest shows it if the test fails
    compile_kernels(case.sources())
    compiled.test_values(lambda _: case, number)
    compiled.assert_gradients(case, 1)


@long
@pytest.mark.parametrize("number", COMPILED)
def test_on_shards(tmp_path, family, number):
    formula = FAMILIES[family](f"{SEED} sharded {family} {number}", 4 * number + 1, most=2)
    folder = write_project(tmp_path, formula.entry(f"f{number}", "float64", "backward : auto"))
    library = opwright.load(folder, package=f"sharded_{family}{number}")
    for shape in ((3,), (2, 2)):
        calls = RandomCalls(library, number, shape, full=12, empty=2, formula=formula)
        with preferring_stages():
            on_threads(shape, calls.compare_on)
