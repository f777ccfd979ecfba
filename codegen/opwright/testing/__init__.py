"""For a library's own pytest suite: the diff test, and the tests that its specs imply."""

from collections.abc import Callable, Iterable
from functools import cache
from os import PathLike
from typing import Any

from opwright.project import open_project
from opwright.project.writer import plan_changes
from opwright.spec.link.selection import Selection
from opwright.testing.plan import Check, checks_of

__all__ = ["assert_fresh", "spec_tests"]


def assert_fresh(directory: str | PathLike[str] = ".") -> None:
    """Fails with a diff unless the committed package is what the specs generate."""
    __tracebackhide__ = True
    project = open_project(directory)
    if changes := plan_changes(project.folder, project.generate().files):
        diff = "\n".join(line for change in changes for line in change.diff())
        raise AssertionError(f"{project.folder} is stale; run `opwright generate`\n\n{diff}")


def spec_tests(
    directory: str | PathLike[str] = ".",
    *,
    ops: Iterable[str] = (),
    devices: Iterable[str] = (),
    dtypes: Iterable[str] = (),
) -> Any:
    """A pytest function with a case for each check of `opwright test`. Name it `test_...`.

    What cannot be tested is skipped, with the reason.
    """
    import pytest

    project = open_project(directory)
    checks = checks_of(project.read()[0], Selection(tuple(ops), tuple(devices), tuple(dtypes)))

    @cache
    def runner() -> Callable[[Check], Any]:
        from opwright.testing.session import Session

        return Session(project).run

    @pytest.mark.parametrize("check", checks, ids=lambda check: str(check).replace(" ", "-"))
    def test(check: Check) -> None:
        result = runner()(check)
        if result.status == "failed":
            pytest.fail(result.message, pytrace=False)
        if result.status == "untested":
            pytest.skip(result.message)

    return test
