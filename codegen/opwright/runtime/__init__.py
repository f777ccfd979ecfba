"""What generated packages import. These names stay compatible, but are not for other code."""

from opwright.base.build_options import BuildOptions
from opwright.runtime.library import register
from opwright.runtime.table import (
    Backward,
    Call,
    Formula,
    Gradient,
    HandWritten,
    Op,
    Project,
    Ref,
    Shapes,
    Source,
    Variant,
)

__all__ = [
    "Backward",
    "BuildOptions",
    "Call",
    "Formula",
    "Gradient",
    "HandWritten",
    "Op",
    "Project",
    "Ref",
    "Shapes",
    "Source",
    "Variant",
    "register",
]
