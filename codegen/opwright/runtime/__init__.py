"""What generated packages import. These names stay compatible, but are not for other code."""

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

Call, Project = Invoke, ProjectLayout  # as packages of format 1 name them

__all__ = [
    "Backward",
    "BuildOptions",
    "Call",
    "Formula",
    "Gradient",
    "HandWritten",
    "Invoke",
    "Op",
    "Project",
    "ProjectLayout",
    "Ref",
    "Requirement",
    "Shapes",
    "Source",
    "Variant",
    "register",
]
