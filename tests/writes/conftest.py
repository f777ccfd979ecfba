import pytest
import torch

import opwright
from opwright.runtime.library import build_all
from support.projects import ROOT


@pytest.fixture(scope="session")
def serving():
    """The library in tests/fixtures/serving, whose ops write to their arguments."""
    library = opwright.load(ROOT / "tests" / "fixtures" / "serving")
    build_all("serving", "cpu")
    return library


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()
