"""Shows Inductor a formula as torch's own ops, so that it fuses with its neighbours."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from opwright.base.op_table import Formula
from opwright.runtime.adapters import compiler_internals, torch_internals
from opwright.runtime.calling.values import tensors_in
from opwright.runtime.inductor.forms import TorchForm
from opwright.runtime.inductor.tracing import Use
from opwright.runtime.registry.loaded import LoadedOps


def in_torch(form: TorchForm, use: Use, overload: Any, *given: Any) -> Any:
    """Trace a call on fake tensors. NotImplemented leaves the op as it is."""
    arguments = torch_internals.with_defaults(overload, given)
    compiler_internals.update_views(tensors_in(arguments))
    with compiler_internals.unrecorded():
        fakes = overload(*arguments)
    results = form(arguments, list(fakes) if isinstance(fakes, tuple) else [fakes], use)
    if results is None:
        return NotImplemented
    return tuple(results) if isinstance(fakes, tuple) else results[0]


def _decomposed(form: Callable[[], TorchForm], overload: Any, *given: Any) -> Any:
    use = Use.PACKAGED if compiler_internals.is_packaging() else Use.FUSED
    return in_torch(form(), use, overload, *given)


def register_decompositions(loaded: LoadedOps) -> None:
    table: dict[Any, Callable[..., Any] | None] = {}
    for entry in loaded.entries.values():
        kernel, form = entry.op.kernel, cache(partial(TorchForm, loaded, entry))
        is_fused = isinstance(kernel, Formula) and not entry.op.side_effects
        for overload in entry.overloads(entry.name):
            table[overload] = partial(_decomposed, form, overload) if is_fused else None
    compiler_internals.set_decompositions(table)
