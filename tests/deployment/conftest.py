import pytest
import torch

import opwright
from opwright.runtime.library import build_all
from support.projects import ROOT


@torch.library.custom_op("routes_test::add_reversed", mutates_args=["x"])
def _add_reversed(x: torch.Tensor, y: torch.Tensor) -> None:
    """It reads `y` after it has begun to write `x`."""
    for at in range(len(x)):
        x[at] += y[-1 - at]


@pytest.fixture(scope="session")
def hard():
    """The library in tests/fixtures/routes."""
    library = opwright.load(ROOT / "tests" / "fixtures" / "routes", package="hard_ops")
    build_all("hard_ops", "cpu")
    return library
