"""Opwright: PyTorch operators from YAML."""

import importlib
from collections.abc import Callable
from os import PathLike
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opwright.errors import BuildError, LegacyError, OpwrightError, RingError, SpecError

if TYPE_CHECKING:
    from opwright.tools.traces import Trace

__all__ = ["BuildError", "LegacyError", "OpwrightError", "RingError", "SpecError", "load", "trace"]
__version__ = "0.2.0"


def __getattr__(name: str) -> ModuleType:
    """Imports a public module at its first use, since some need torch."""
    if name not in ("cost", "distributed", "legacy", "spmd", "testing"):
        raise AttributeError(f"module 'opwright' has no attribute {name!r}")
    return importlib.import_module(f"opwright.{name}")


def load(
    directory: str | PathLike[str] | None = None,
    package: str | None = None,
    *,
    specs: str | PathLike[str] | None = None,
    text: str | None = None,
    allow_missing: bool = False,
) -> ModuleType:
    """Generates the library in `directory`, by default the current one, and imports it.

    With `text`, the specs are that YAML and not files. The ops are also under
    `torch.ops.<namespace>`. Call it again after an edit to get the new behaviour. Raises
    `SpecError` if the specs have mistakes.
    """
    # A generated package imports this module, and should not pay for the generator.
    from opwright.project.loaded import Request

    return Request(directory, package, specs, text, allow_missing).load()


def trace(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Trace":
    """Returns a mapping from each name that the formula of `op` assigns to its value in this call.

    Printed, it shows axes, shapes and ranges, and points to the part of the spec that gives the
    first value that is not finite. If an argument requires a gradient, it shows the backward too.
    No argument is written to.
    """
    from opwright.tools.tracing import trace_call

    return trace_call(op, args, kwargs)
