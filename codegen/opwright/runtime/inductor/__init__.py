"""Shows Inductor a formula as torch's own ops. A generated `_inductor.py` imports this."""

from opwright.runtime.inductor.axes import TracingAxes
from opwright.runtime.inductor.losses import Loss
from opwright.runtime.inductor.tracing import Tracing

__all__ = ["Loss", "Tracing", "TracingAxes"]
