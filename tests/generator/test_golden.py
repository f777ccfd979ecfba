"""Committed packages are what their specs generate. `make generate golden` refreshes them."""

import pytest

from opwright.testing import assert_fresh
from support.projects import ROOT, run_cli

GOLDEN = sorted(path.parent for path in (ROOT / "tests" / "golden").glob("*/specs"))


def test_the_bundled_package_is_fresh(capsys):
    assert run_cli(capsys, "check", ROOT) == (0, "", "")
    assert_fresh(ROOT)


@pytest.mark.parametrize("folder", GOLDEN, ids=lambda folder: folder.name)
def test_golden_packages_are_fresh(capsys, request, folder):
    if request.config.getoption("--update-golden"):
        run_cli(capsys, "generate", folder)
    assert run_cli(capsys, "check", folder) == (0, "", "")
    assert_fresh(folder)
