"""The exceptions that Opwright raises on purpose."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # every generated package imports this module, and few meet a SpecError
    from opwright.diagnostics import Diagnostic


class OpwrightError(Exception):
    """A problem that the user can fix. Its message says how."""


class BuildError(OpwrightError, RuntimeError):
    """Something could not be compiled or loaded."""


class RingError(OpwrightError, RuntimeError):
    """A `ring_id` names no process group that this rank can use."""


class LegacyError(OpwrightError, ValueError):
    """An op of an old program has a type, an input or an attribute that cannot be mapped."""


class SpecError(OpwrightError):
    """The specs have mistakes. The message shows them all."""

    def __init__(self, diagnostics: Sequence["Diagnostic"]) -> None:
        super().__init__(tuple(diagnostics))
        self.diagnostics = tuple(diagnostics)

    def __str__(self) -> str:
        from opwright.diagnostics.render import render_full

        return render_full(self.diagnostics)


class MissingToolError(BuildError):
    """Its message says what is missing, and how to get it."""
