"""What a library's wheel must be installed beside, whatever its author has listed."""

from importlib import metadata

from opwright import __version__
from opwright.errors import OpwrightError
from opwright.project import Project

NO_TORCH = (
    "a prebuilt wheel is for one build of torch, which must be installed. "
    "Run `opwright wheel --prebuilt`, or give pip `--no-build-isolation`."
)


def pins(project: Project) -> list[str]:
    """A minor version has one format. A compiled library fits only its own sources."""
    if not project.settings.wheel.prebuilt:
        major, minor = map(int, __version__.split(".")[:2])
        return [f"opwright>={__version__},<{major}.{minor + 1}"]
    try:
        # `torch.__version__` may have a suffix that pip does not know the package by.
        return [f"opwright=={__version__}", f"torch=={metadata.version('torch')}"]
    except metadata.PackageNotFoundError:
        raise OpwrightError(NO_TORCH) from None
