"""Opwright: PyTorch operators from YAML."""

import importlib
from os import PathLike
from types import ModuleType

from opwright.errors import BuildError, LegacyError, OpwrightError, RingError, SpecError

__all__ = ["BuildError", "LegacyError", "OpwrightError", "RingError", "SpecError", "load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    """Imports a public module at its first use, since some need torch."""
    if name not in ("cost", "distributed", "legacy", "spmd", "testing"):
        raise AttributeError(f"module 'opwright' has no attribute {name!r}")
    return importlib.import_module(f"opwright.{name}")


def load(
    directory: str | PathLike[str] = ".",
    package: str | None = None,
    *,
    specs: str | PathLike[str] | None = None,
    allow_missing: bool = False,
) -> ModuleType:
    """Generates the library in `directory` into the cache, and imports it.

    Its ops are also under `torch.ops.<namespace>`. Call it again after an edit to get the new
    behaviour. Raises `SpecError` if the specs have mistakes.
    """
    # A generated package imports this module, and should not pay for the generator.
    from opwright.project import open_project
    from opwright.project.loading import load_project

    project = open_project(directory, package=package, specs=specs, allow_missing=allow_missing)
    return load_project(project)
