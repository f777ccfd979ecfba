"""Computes a formula by torch's own ops, from the functions in a package's `_inductor.py`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cmp_to_key, partial
from typing import Any

import torch
from torch import Tensor

from opwright.axes.binding import BoundAxes
from opwright.axes.model import Decided
from opwright.base.names import batched_name
from opwright.base.op_table import Formula, Variant
from opwright.base.types import Family
from opwright.runtime.adapters import compiler_internals, torch_internals
from opwright.runtime.building import native
from opwright.runtime.calling.attributes import is_huge
from opwright.runtime.calling.values import kind_of
from opwright.runtime.inductor.axes import BATCH, TracingAxes
from opwright.runtime.inductor.bits import PACKED
from opwright.runtime.inductor.losses import Extent
from opwright.runtime.inductor.numbers import Deferred, UntraceableError
from opwright.runtime.inductor.tracing import Tracing, Use
from opwright.runtime.planning.tensor_rules import TensorRule, axis_sizes
from opwright.runtime.registry.loaded import LoadedOp, LoadedOps
from opwright.shapes.symbolic import known

Form = Callable[..., list[Tensor]]

_FUSED_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


def _is_integer(value: Any) -> bool:
    """Whether an int64 holds it, as csrc/formula/mixed.cpp asks too."""
    value = value.tensor if isinstance(value, Deferred) else value
    if isinstance(value, Tensor):
        return kind_of(value.dtype) in ("bool", "integer") and value.dtype != torch.uint64
    return isinstance(value, int | torch.SymInt) and not is_huge(value)


def _operand(on: Tracing, kernel: Formula, variant: Variant, name: str, value: Any) -> Any:
    """Return a tensor argument in the dtype that the kernel computes in."""
    value = on.unfrozen(value)
    if value is None or name not in variant.reads:
        return value
    if getattr(value, "dtype", None) == PACKED:
        value = on.viewed(value, torch.uint8)
    dtype = getattr(value, "dtype", torch.int64) if name in kernel.unpromoted else on.dtype_of()
    if name in variant.masks or dtype == torch.bool:
        return on.mask(value)
    if dtype.is_complex:
        return on.complex(value)
    if not dtype.is_floating_point:
        if name in variant.exact and isinstance(value, Deferred):
            value = on.fitted(value)
        return on.integer(on.known(value) if name in variant.exact else value)
    if _is_integer(value) and (name in kernel.integers or kernel.axes is not None):
        return on.floating(value)
    # A number keeps the precision that the kernel computes in, except in a comparison.
    is_number = not isinstance(value, Tensor) or (value.dim() == 0 and value.is_cpu)
    values = value if isinstance(value, Tensor) else on.floating(value)
    return on.floating(values if is_number and name not in variant.compared else values.to(dtype))


def _lies_as(result: Tensor, expected: Tensor) -> bool:
    triples = zip(expected.shape, expected.stride(), result.stride(), strict=True)
    return all(known(size == 1) or known(wanted == found) for size, wanted, found in triples)


def _laid_out(on: Tracing, values: Tensor, expected: Tensor) -> Tensor:
    """A copy with the dtype of `expected`, and its order of dims. A later view may rely on that."""

    if expected.dtype == PACKED:
        return on.viewed(_laid_out(on, values, expected.view(torch.uint8)), PACKED)

    def ordering(a: int, b: int) -> int:
        return -known(expected.stride(a) > expected.stride(b))

    with compiler_internals.unrecorded():  # torch 2.11 cannot trace the strides of `expected`
        order = sorted(range(expected.dim()), key=cmp_to_key(ordering))
    copy = values.permute(order).clone(memory_format=torch.contiguous_format)
    view = copy.permute([order.index(dim) for dim in range(len(order))])
    if not on.use.is_inductor:
        return view.to(expected.dtype)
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
        results.append(result := None if fake is None else _laid_out(on, whole, fake))
        if result is not None and on.use.is_inductor and not _lies_as(result, fake):
            raise UntraceableError
    return results


def _may_freeze_tail(on: Tracing, whole: Tensor, front: int) -> bool:
    """Views and `cat` ask whether a tail is empty, and an export keeps the example's answer."""
    is_export = on.use in (Use.ONNX, Use.PACKAGED)
    return is_export and isinstance(whole.shape[-1] - front, torch.SymInt)


def _along_axes(form: Form, on: TracingAxes, operands: list[Any], bound: BoundAxes) -> list[Tensor]:
    """Return each result, without its tail."""

    def aligned(name: str, x: Tensor) -> Tensor:
        front = bound.front(items := bound.inputs[name])
        if front is not None and _may_freeze_tail(on, x, front):
            return on.aligned(x.index_select(-1, torch.arange(front, device=x.device)), items)
        return on.aligned(x if front is None else x.narrow(-1, 0, front), items)

    def arranged(x: Tensor, items: Decided) -> Tensor:
        shape, front = bound.shape(items) or (), bound.front(items)
        return on.arranged(x, items, shape if front is None else (*shape[:-1], front))

    pairs = zip(bound.arguments, operands, strict=True)
    given = (aligned(name, x) if isinstance(x, Tensor) else x for name, x in pairs)
    return list(map(arranged, form(on, *given), bound.outputs))


def _with_tail(on: Tracing, front: Tensor, source: Tensor | None, like: Tensor) -> Tensor:
    start, count = front.shape[-1], like.shape[-1] - front.shape[-1]
    if _may_freeze_tail(on, like, start):
        whole = (front.new_zeros(()) if source is None else source).to(like.dtype)
        places = torch.arange(start, device=front.device)
        return whole.expand(like.shape).index_copy(-1, places, front.to(like.dtype))
    tail = front.new_zeros(()) if source is None else source.narrow(-1, start, count)
    parts = [front, tail.expand(*like.shape[:-1], count)]
    if compiler_internals.always_holds(count == 0):
        return front
    return torch.cat([each.to(like.dtype) for each in parts], -1)


class TorchForm:
    """One formula op. `results` has a tensor like each of the op's, or None for one not wanted."""

    def __init__(
        self, loaded: LoadedOps, entry: LoadedOp, axes: type[TracingAxes] = TracingAxes
    ) -> None:
        assert isinstance(entry.op.kernel, Formula)
        self._axes = axes
        self._entry, self._kernel, self._module = entry, entry.op.kernel, loaded.torch_forms()
        first = entry.first
        self._types = torch_internals.argument_types(first)
        self._names = [name for name in self._types if name != entry.op.output_mask]
        self._name = entry.op.name.removeprefix(batched_name("") if self._kernel.batched else "")
        self._rule = entry.op.shapes and TensorRule(entry.label, entry.op, first, loaded.modules)
        exact = self._kernel.exact
        self._exact = TorchForm(loaded, loaded.entries[exact], axes) if exact else None

    def _function(self, kind: str, use: Use) -> Form:
        key, module = (self._name, kind), self._module
        functions: Mapping[object, Form] = module["FORMULAS"]
        if use is Use.FUSED and (self._kernel.batched or key in module["UNFUSED"]):
            raise UntraceableError
        return functions[key]

    def _deferred(self, name: str, value: Any) -> Any:
        if name not in self._entry.op.deferrable or not isinstance(value, Tensor):
            return value
        if not (value.is_floating_point() or self._types[name].family is Family.FLOAT):
            raise UntraceableError  # a kernel computes with integers of any size
        return Deferred(value.to("cpu", torch.float64))

    def _checks_deferred(self, arguments: Sequence[Any]) -> bool:
        """Whether a requirement tests a number that only the kernel will see."""
        op, named = self._entry.op, dict(zip(self._names, arguments, strict=False))
        tested = (name for each in op.requirements for name in each.arguments)
        return any(name in op.deferrable and isinstance(named[name], Tensor) for name in tested)

    def _traced(self, arguments: Sequence[Any], results: list[Any], use: Use) -> list[Any]:
        if use is Use.FUSED and self._checks_deferred(arguments):
            raise UntraceableError
        arguments = list(map(self._deferred, self._names, arguments))
        stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True, Deferred: 1.0}
        plain = [stand_ins.get(type(each), each) for each in arguments]
        mask = [-1] * bool(self._entry.op.output_mask)
        dtype = native.runtime().kernel_dtype(self._entry.handle, (*plain, *mask))
        named = dict(zip(self._names, arguments, strict=True))
        integers = {name: named[name] for name in self._kernel.integers if _is_integer(named[name])}
        is_inexact = kind_of(dtype) in ("floating", "complex")
        if not (is_inexact and any(integers.keys() >= set(s) for s in self._kernel.exact_sets)):
            return self._in_dtype(dtype, arguments, results, use)
        if not self._exact:
            raise UntraceableError
        again = map(integers.get, self._kernel.integers)
        return self._exact._in_dtype(dtype, [*arguments, *again], results, use)

    def _in_dtype(
        self, dtype: torch.dtype, arguments: Sequence[Any], results: list[Any], use: Use
    ) -> list[Any]:
        kernel, names = self._kernel, self._names
        tensors = {n: x for n, x in zip(names, arguments, strict=True) if isinstance(x, Tensor)}
        dtypes = {n: x for n, x in zip(names, arguments, strict=True) if isinstance(x, torch.dtype)}
        dtypes |= {name: each.dtype for name, each in tensors.items()}
        if use is Use.FUSED and not {dtype, *dtypes.values()}.issubset(_FUSED_DTYPES):
            raise UntraceableError
        devices = [each.device for each in tensors.values()]
        device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        variant, form = kernel.variants[kind_of(dtype)], self._function(kind_of(dtype), use)
        on = Tracing(dtype, device, dtypes, in_double=variant.in_double, use=use)
        is_weighed = use is Use.FUSED and device.type == "cpu"
        losses = self._module["LOSSES"].get((self._name, kind_of(dtype))) if is_weighed else None
        if self._rule:
            bound = self._rule.bind_sample(arguments)
            sizes = axis_sizes(bound, kernel.axes or ())
            if kernel.batched:
                sizes = {BATCH: next(iter(tensors.values())).shape[0], **sizes}
            if use is Use.FUSED and any(known(size == 0) for size in sizes.values()):
                raise UntraceableError
            read = {name: x for name, x in tensors.items() if name in variant.reads}
            if losses and Extent.along_axes(bound, sizes, read, results).loses_by_fusing(losses):
                raise UntraceableError
            on = self._axes(on, sizes, bound.leading, self._entry.label)
        elif losses and Extent.elementwise(results).loses_by_fusing(losses):
            raise UntraceableError
        operands = list(map(partial(_operand, on, kernel, variant), names, arguments))
        if not (self._rule and isinstance(on, TracingAxes)):
            return _elementwise(form, on, operands, results, list(tensors.values()))
        values = _along_axes(form, on, operands, bound)
        for at, _, source in self._rule.tails(bound):
            if results[at] is not None:
                values[at] = _with_tail(
                    on, values[at], arguments[source] if source >= 0 else None, results[at]
                )
        pairs = zip(values, results, strict=True)
        return [None if like is None else _laid_out(on, x, like) for x, like in pairs]

    def __call__(self, arguments: Sequence[Any], results: list[Any], use: Use) -> list[Any] | None:
        """Return None if the kernel must compute this call, or is faster than fusing it."""
        if use is Use.FUSED and any(
            isinstance(each, torch.SymFloat | torch.SymBool | complex) for each in arguments
        ):
            return None
        try:
            return self._traced(arguments, results, use)
        except (UntraceableError, ArithmeticError, TypeError, ValueError):
            return None  # Python has no value for what the attributes decide
