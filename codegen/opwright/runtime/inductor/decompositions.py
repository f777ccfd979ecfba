"""Shows Inductor a formula as torch's own ops, so that it fuses with its neighbours."""

from collections.abc import Callable, Mapping, Sequence
from functools import cmp_to_key, partial
from typing import Any

import torch
from torch import Tensor

from opwright.axes.binding import BoundAxes
from opwright.runtime import compiler_internals, native, torch_internals
from opwright.runtime.inductor.axes import TracingAxes
from opwright.runtime.inductor.format1 import run_steps
from opwright.runtime.inductor.tracing import Tracing, UntraceableError
from opwright.runtime.loaded import LoadedOp, LoadedOps
from opwright.runtime.python_modules import PythonModules
from opwright.runtime.table import Formula, Variant
from opwright.runtime.tensor_rules import TensorRule, axis_sizes
from opwright.shapes.symbolic import known

Form = Callable[..., list[Tensor]]
#: The traced form of an op for each class of dtypes.
Forms = Mapping[str, Form]

_KINDS = {
    torch.bool: "bool",
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), "integer"),
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), "floating"),
}


def _operand(on: Tracing, kernel: Formula, variant: Variant, name: str, value: Any) -> Any:
    """Return a tensor argument in the dtype that the kernel computes in."""
    if value is None or name not in variant.reads:
        return value
    dtype = value.dtype if name in kernel.unpromoted else on.dtype_of()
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
    copy = values.permute(order).clone(memory_format=torch.contiguous_format)
    view = copy.permute([order.index(dim) for dim in range(len(order))])
    # If `y` is a view of a fused result, Inductor writes `x.copy_(y)` while it still reads `x`.
    # So the last step must be arithmetic, of a kind that it does not remove.
    result: Tensor = torch.ops.aten.mul.Scalar(view, True if view.dtype == torch.bool else 1)
    return result.to(expected.dtype)


def _elementwise(
    form: Form, on: Tracing, operands: list[Any], expected: list[Any], tensors: list[Tensor]
) -> list[Any]:
    results = []
    for value, fake in zip(form(on, *operands), expected, strict=True):
        whole = torch.broadcast_tensors(value, *tensors)[0]
        results.append(result := None if fake is None else _laid_out(whole, fake))
        if result is not None and not _lies_as(result, fake):
            raise UntraceableError
    return results


def _along_axes(
    form: Form, on: TracingAxes, operands: list[Any], expected: list[Any], bound: BoundAxes
) -> list[Any]:
    aligned = [
        on.aligned(value, bound.inputs[name]) if isinstance(value, Tensor) else value
        for name, value in zip(bound.arguments, operands, strict=True)
    ]
    return [
        None if fake is None else _laid_out(on.arranged(value, items, fake.shape), fake)
        for value, items, fake in zip(form(on, *aligned), bound.outputs, expected, strict=True)
    ]


def _decomposition(
    entry: LoadedOp, overload: Any, forms: Forms, modules: PythonModules
) -> Callable[..., Any]:
    types, kernel = torch_internals.argument_types(overload), entry.op.kernel
    names, label = (
        list(types)[: len(types) - bool(entry.op.output_mask)],
        "::".join(torch_internals.name_of(overload)),
    )
    assert isinstance(kernel, Formula)
    rule = TensorRule(label, entry.op, overload, modules) if entry.op.shapes else None

    def traced(arguments: Sequence[Any], dtype: torch.dtype, expected: list[Any]) -> list[Any]:
        tensors = {
            n: each for n, each in zip(names, arguments, strict=False) if isinstance(each, Tensor)
        }
        device = next(each for each in (*expected, *tensors.values()) if each is not None).device
        variant, form = kernel.variants[_KINDS[dtype]], forms[_KINDS[dtype]]
        dtypes = {name: each.dtype for name, each in tensors.items()}
        on = Tracing(dtype, device, dtypes, in_double=variant.in_double)
        if rule:
            bound = rule.bind(rule.described(arguments))
            sizes = axis_sizes(bound, kernel.axes or ())
            if any(known(size == 0) for size in sizes.values()):
                raise UntraceableError
            on = TracingAxes(on, sizes, bound.leading, label)
        operands = list(map(partial(_operand, on, kernel, variant), names, arguments))
        if isinstance(on, TracingAxes):
            return _along_axes(form, on, operands, expected, bound)
        return _elementwise(form, on, operands, expected, list(tensors.values()))

    def decomposed(*given: Any) -> Any:
        """NotImplemented leaves the op as it is."""
        arguments = torch_internals.with_defaults(overload, given)
        if any(isinstance(each, torch.SymFloat | torch.SymBool | complex) for each in arguments):
            return NotImplemented
        plain = (1 if isinstance(each, torch.SymInt) else each for each in arguments)
        dtype = native.runtime().kernel_dtype(entry.handle, *plain)
        dtypes = [each.dtype for each in arguments if isinstance(each, Tensor)]
        if _KINDS.get(dtype) not in forms or any(each not in _KINDS for each in dtypes):
            return NotImplemented
        with compiler_internals.unrecorded():
            fakes = overload(*arguments)
        try:
            results = traced(arguments, dtype, list(fakes) if isinstance(fakes, tuple) else [fakes])
        except (UntraceableError, ArithmeticError, TypeError, ValueError):
            return NotImplemented  # Python has no value for what the attributes decide
        return tuple(results) if isinstance(fakes, tuple) else results[0]

    return decomposed


def register_decompositions(loaded: LoadedOps, module: Mapping[str, Any]) -> None:
    """`module` has the names of a package's `_inductor.py`, or in format 1 of its `_steps.py`."""
    forms: dict[str, dict[str, Form]] = {}
    for (op, kind), function in module.get("FORMULAS", {}).items():
        forms.setdefault(op, {})[kind] = function
    for (op, kind), steps in module.get("STEPS", {}).items():
        entry = loaded.entries[op]
        names = torch_internals.argument_names(entry.forms[entry.name][0])
        forms.setdefault(op, {})[kind] = partial(run_steps, names, steps)
    compiler_internals.set_decompositions(
        {
            overload: _decomposition(entry, overload, forms[op], loaded.modules)
            if op in forms
            else None
            for op, entry in loaded.entries.items()
            for overload in entry.forms[entry.name]
        }
    )
