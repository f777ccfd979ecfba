"""Tells torch's `FlopCounterMode` about the ops that have a `flops` function."""

from collections.abc import Callable
from typing import Any

from torch.utils.flop_counter import flop_registry, register_flop_formula

from opwright.runtime.adapters import torch_internals
from opwright.runtime.calling.python_modules import Function
from opwright.runtime.registry.loaded import LoadedOps


def _counter(function: Callable[[], Function], overload: Any, has_mask: bool) -> Function:
    def count(*given: Any, out_val: object = None) -> Any:
        arguments = torch_internals.with_defaults(overload, given)
        return function()(*arguments[: len(arguments) - has_mask])

    return count


def register_counts(loaded: LoadedOps) -> None:
    for entry in loaded.entries.values():
        op = entry.op
        for overload in (*(each[0] for each in entry.forms.values()), *entry.deferred.values()):
            flop_registry.pop(overload.overloadpacket, None)  # that of an earlier load
            if op.flops:
                count = _counter(loaded.modules.lazy(op.flops), overload, bool(op.output_mask))
                register_flop_formula(overload.overloadpacket, get_raw=True)(count)
