import pytest

import opwright
from support.projects import ROOT


@pytest.fixture(scope="session")
def by_hand():
    """The library in tests/fixtures/handwritten."""
    return opwright.load(ROOT / "tests" / "fixtures" / "handwritten")
