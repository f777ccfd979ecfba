"""Random formulas with scatters, `put` and `topk`, against an evaluator of their text."""

import os

import pytest

from compiler.test_interpreted import SEED, check_all
from support.random_positions import PositionsBesideProducts, RandomPositions

FORMULAS, BATCH = int(os.environ.get("SWEEP_POSITIONS", "78")), 39


@pytest.mark.parametrize("first", range(0, FORMULAS, BATCH))
def test_on_the_interpreter(first, tmp_path):
    numbers = range(first, first + BATCH)
    check_all({n: RandomPositions(f"{SEED} positions {n}", n) for n in numbers}, tmp_path)


@pytest.mark.slow
def test_beside_products(tmp_path):
    numbers = range(FORMULAS // 6)
    check_all({n: PositionsBesideProducts(f"{SEED} placed {n}", n) for n in numbers}, tmp_path)
