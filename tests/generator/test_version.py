"""A wheel pins one minor version of Opwright, so that must stand for one format."""

from opwright import __version__
from opwright.compatibility import FORMAT
from support.projects import ROOT

#: The format of each minor version. The row of a released version never changes.
FORMATS = {"0.2": 3}


def test_a_new_format_comes_with_a_new_version():
    minor = ".".join(__version__.split(".")[:2])
    assert FORMATS.get(minor) == FORMAT, (
        f"Version {minor} does not stand for format {FORMAT}. Raise the minor part of "
        "`opwright.__version__`, and add a row for it to FORMATS."
    )


def test_the_changelog_has_this_version():
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
