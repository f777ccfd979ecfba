"""Opwright: PyTorch operators from YAML."""

from os import PathLike
from types import ModuleType

from opwright.errors import BuildError, LegacyError, OpwrightError, SpecError

__all__ = ["BuildError", "LegacyError", "OpwrightError", "SpecError", "load"]
__version__ = "0.1.0"


def load(
    directory: str | PathLike[str] = ".",
    package: str | None = None,
    *,
    specs: str | PathLike[str] | None = None,
    allow_missing: bool = False,
) -> ModuleType:
    """Generates the library in `directory` into the cache, and imports it.

    Its ops are also under `torch.ops.<package>`. Call it again after an edit to get the new
    behaviour. Raises `SpecError` if the specs have mistakes.
    """
    # A generated package imports this module, and should not pay for the generator.
    from opwright.loading import load_project
    from opwright.project import open_project

    project = open_project(directory, package=package, specs=specs, allow_missing=allow_missing)
    return load_project(project)
