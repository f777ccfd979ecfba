"""Random formulas with scans, against an evaluator of their text."""

import os

import pytest

from compiler.test_interpreted import SEED, check_all
from support.random_scans import RandomScans, ScansBesideProducts

FORMULAS, BATCH = int(os.environ.get("SWEEP_SCANS", "130")), 26


@pytest.mark.parametrize("first", range(0, FORMULAS, BATCH))
def test_on_the_interpreter(first, tmp_path):
    numbers = range(first, first + BATCH)
    check_all({n: RandomScans(f"{SEED} scans {n}", n) for n in numbers}, tmp_path)


@pytest.mark.slow
def test_beside_products(tmp_path):
    numbers = range(FORMULAS // 10)
    check_all({n: ScansBesideProducts(f"{SEED} scanned {n}", n) for n in numbers}, tmp_path)
