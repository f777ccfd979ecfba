"""Shows Inductor a formula as torch's own ops, so that it fuses with its neighbours."""

from collections.abc import Callable, Mapping
from functools import cmp_to_key, partial
from typing import Any

import torch
from torch import Tensor

from opwright.runtime import compiler_internals, native, torch_internals
from opwright.runtime.inductor.format1 import run_steps
from opwright.runtime.inductor.tracing import Tracing, UntraceableError
from opwright.runtime.loaded import LoadedOp, LoadedOps
from opwright.runtime.table import Formula, Variant
from opwright.shapes.symbolic import known

#: The traced form of an op for each class of dtypes.
Forms = Mapping[str, Callable[..., list[Tensor]]]

_KINDS = {
    torch.bool: "bool",
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), "integer"),
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), "floating"),
}


def _operand(on: Tracing, dtype: torch.dtype, variant: Variant, name: str, value: Any) -> Any:
    """Return a tensor argument in the dtype that the kernel computes in."""
    if value is None or name not in variant.reads:
        return value
    if name in variant.masks or dtype == torch.bool:
        return on.mask(value)
    if not dtype.is_floating_point:
        return on.integer(on.known(value) if name in variant.exact else value)
    # A number keeps the precision that the kernel computes in, except in a comparison.
    is_number = not isinstance(value, Tensor) or (value.dim() == 0 and value.is_cpu)
    values = value if isinstance(value, Tensor) else on.floating(value)
    return on.floating(values if is_number and name not in variant.compared else values.to(dtype))


def _lies_as(result: Tensor, expected: Tensor) -> bool:
    triples = zip(expected.shape, expected.stride(), result.stride(), strict=True)
    return all(known(size == 1) or known(wanted == found) for size, wanted, found in triples)


def _laid_out(values: Tensor, expected: Tensor) -> Tensor:
    """A copy with the dtype of `expected`, and its order of dims. A later view may rely on that."""

    def ordering(a: int, b: int) -> int:
        return -known(expected.stride(a) > expected.stride(b))

    order = sorted(range(expected.dim()), key=cmp_to_key(ordering))
    copy = values.permute(order).to(
        expected.dtype, copy=True, memory_format=torch.contiguous_format
    )
    return copy.permute([order.index(dim) for dim in range(len(order))])


def _decomposition(entry: LoadedOp, overload: Any, forms: Forms) -> Callable[..., Any]:
    names, kernel = torch_internals.argument_names(overload), entry.op.kernel
    assert isinstance(kernel, Formula)

    def decomposed(*given: Any) -> Any:
        """NotImplemented leaves the op as it is."""
        arguments = torch_internals.with_defaults(overload, given)
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if any(isinstance(each, torch.SymFloat | torch.SymBool | complex) for each in arguments):
            return NotImplemented
        plain = (1 if isinstance(each, torch.SymInt) else each for each in arguments)
        dtype = native.runtime().kernel_dtype(entry.handle, *plain)
        if _KINDS.get(dtype) not in forms or any(each.dtype not in _KINDS for each in tensors):
            return NotImplemented
        with compiler_internals.unrecorded():
            fakes = overload(*arguments)
        expected = list(fakes) if isinstance(fakes, tuple) else [fakes]
        device = next((each.device for each in expected if each is not None), tensors[0].device)
        on, variant = Tracing(dtype, device), kernel.variants[_KINDS[dtype]]
        own = len(names) - bool(entry.op.output_mask)
        try:
            operands = map(partial(_operand, on, dtype, variant), names[:own], arguments)
            values = forms[_KINDS[dtype]](on, *operands)
        except (UntraceableError, ArithmeticError, TypeError, ValueError):
            return NotImplemented  # Python has no value for what the attributes decide
        results = []
        for value, fake in zip(values, expected, strict=True):
            result = None
            if fake is not None:
                whole = torch.broadcast_tensors(value, *tensors)[0]
                if not _lies_as(result := _laid_out(whole, fake), fake):
                    return NotImplemented
            results.append(result)
        return tuple(results) if isinstance(fakes, tuple) else results[0]

    return decomposed


def register_decompositions(loaded: LoadedOps, module: Mapping[str, Any]) -> None:
    """`module` has the names of a package's `_inductor.py`, or in format 1 of its `_steps.py`."""
    forms: dict[str, dict[str, Callable[..., list[Tensor]]]] = {}
    for (op, kind), function in module.get("FORMULAS", {}).items():
        forms.setdefault(op, {})[kind] = function
    for (op, kind), steps in module.get("STEPS", {}).items():
        entry = loaded.entries[op]
        names = torch_internals.argument_names(entry.forms[entry.name][0])
        forms.setdefault(op, {})[kind] = partial(run_steps, names, steps)
    compiler_internals.set_decompositions(
        {
            overload: _decomposition(entry, overload, forms[op]) if op in forms else None
            for op, entry in loaded.entries.items()
            for overload in entry.forms[entry.name]
        }
    )
