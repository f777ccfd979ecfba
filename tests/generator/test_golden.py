"""Committed packages are what their specs generate."""

import pytest

from support.projects import ROOT, run_cli

GOLDEN = sorted(path.parent for path in (ROOT / "tests" / "golden").glob("*/specs"))


def assert_fresh(capsys, folder, remedy):
    status, diff, warnings = run_cli(capsys, "generate", folder, "--check")
    if status or warnings:
        pytest.fail(f"{diff}{warnings}\nIf the change is right, run `{remedy}`.", pytrace=False)


def test_the_bundled_package_is_fresh(capsys):
    assert_fresh(capsys, ROOT, "make generate")


@pytest.mark.parametrize("folder", GOLDEN, ids=lambda folder: folder.name)
def test_golden_packages_are_fresh(capsys, request, folder):
    if request.config.getoption("--update-golden"):
        run_cli(capsys, "generate", folder)
    assert_fresh(capsys, folder, "make golden")
