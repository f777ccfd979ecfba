"""What generated packages import. These names are not for other code."""

from opwright.base.build_options import BuildOptions
from opwright.runtime.library import register
from opwright.runtime.table import (
    Backward,
    Formula,
    Gradient,
    HandWritten,
    Invoke,
    Op,
    ProjectLayout,
    Ref,
    Requirement,
    Shapes,
    Source,
    Variant,
)

__all__ = [
    "Backward",
    "BuildOptions",
    "Formula",
    "Gradient",
    "HandWritten",
    "Invoke",
    "Op",
    "ProjectLayout",
    "Ref",
    "Requirement",
    "Shapes",
    "Source",
    "Variant",
    "register",
]
