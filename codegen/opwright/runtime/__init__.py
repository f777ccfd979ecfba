"""What generated packages import. These names stay compatible, but are not for other code."""

from opwright.runtime.library import register
from opwright.runtime.table import Backward, Formula, Gradient, Op, Source, Variant

__all__ = ["Backward", "Formula", "Gradient", "Op", "Source", "Variant", "register"]
