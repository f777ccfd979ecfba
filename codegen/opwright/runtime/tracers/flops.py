"""Tells torch's `FlopCounterMode` about each `dot`, and each op that has a `flops` function."""

from collections.abc import Callable
from math import prod
from typing import Any

from torch.utils.flop_counter import flop_registry, register_flop_formula

from opwright.base.op_table import Formula
from opwright.runtime.adapters import torch_internals
from opwright.runtime.calling.python_modules import Function
from opwright.runtime.calling.values import tensors_in
from opwright.runtime.planning.tensor_rules import TensorRule, axis_sizes
from opwright.runtime.registry.loaded import LoadedOp, LoadedOps


def _counter(function: Callable[[], Function], overload: Any, has_mask: bool) -> Function:
    def count(*given: Any, out_val: object = None) -> Any:
        arguments = torch_internals.with_defaults(overload, given)
        return function()(*arguments[: len(arguments) - has_mask])

    return count


def _products(loaded: LoadedOps, entry: LoadedOp, overload: Any) -> Function:
    """Count a product and a sum for each term, as torch does, in the outputs that are wanted."""
    op, kernel = entry.op, entry.op.kernel
    assert isinstance(kernel, Formula)
    products = max((each.products for each in kernel.variants.values()), key=len)

    def count(*given: Any, out_val: object = None) -> Any:
        arguments = torch_internals.with_defaults(overload, given)
        rule = TensorRule(entry.label, op, entry.first, loaded.modules)
        sizes = axis_sizes(bound := rule.bind_sample(arguments), kernel.axes or ())
        samples = tensors_in(arguments)[0].shape[0] if kernel.batched else 1
        mask = arguments[-1] if op.output_mask else -1
        present = (each for each in products if all(map(bound.arguments.get, each.optional)))
        wanted = (each for each in present if any(mask >> at & 1 for at in each.outputs))
        return 2 * samples * sum(prod(sizes[axis] for axis in each.axes) for each in wanted)

    return count


def register_counts(loaded: LoadedOps) -> None:
    for entry in loaded.entries.values():
        op = entry.op
        variants = op.kernel.variants.values() if isinstance(op.kernel, Formula) else ()
        for overload in (*(each[0] for each in entry.forms.values()), *entry.deferred.values()):
            flop_registry.pop(overload.overloadpacket, None)  # that of an earlier load
            if op.flops:
                count = _counter(loaded.modules.lazy(op.flops), overload, bool(op.output_mask))
            elif any(each.products for each in variants):
                count = _products(loaded, entry, overload)
            else:
                continue
            register_flop_formula(overload.overloadpacket, get_raw=True)(count)
