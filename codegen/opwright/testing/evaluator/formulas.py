"""Evaluates the text of a formula by torch's own ops. It shares no code with the compiler."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from opwright.axes.model import Pattern, Size
from opwright.base.names import KEY
from opwright.compiler.ir.expr import Kind
from opwright.spec.model import Op
from opwright.testing.evaluator import bits, random
from opwright.testing.evaluator.calls import Call, is_integral, listed_dtypes
from opwright.testing.evaluator.functions import as_tensor, kind_of
from opwright.testing.evaluator.named_axes import Space, Value
from opwright.testing.evaluator.observer import Observer
from opwright.testing.evaluator.walker import Walker
from opwright.testing.tensors import accumulator, is_inexact


@dataclass(frozen=True, slots=True)
class Evaluated:
    #: They have the precision of the arguments, whatever the op would round them to.
    outputs: list[Tensor]
    #: What the op must give. None where promotion alone decides, which is not modelled here.
    dtypes: list[torch.dtype | None]


def _promoted(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    kind = max(map(kind_of, dtypes))
    # torch refuses to promote its rarer dtypes, even with a mask.
    rivals = {each for each in dtypes if kind_of(each) >= min(kind, Kind.FLOATING)}
    return reduce(torch.promote_types, rivals)


def _unselected(op: Op, given: Sequence[torch.dtype]) -> torch.dtype:
    """Return the kernel's dtype for a call whose tensors are all listed in `infer_meta.dtypes`."""
    own = [getattr(torch, each.name) for every in op.kernel.dtypes.values() for each in every]
    wider = [d for d in own if torch.can_cast(given[0], d) and d.itemsize > given[0].itemsize]
    return next((d for d in (torch.get_default_dtype(), *given, *wider) if d in own), given[0])


def _space(op: Op, arguments: Mapping[str, Any]) -> Space | None:
    if op.is_elementwise:
        return None
    assert op.formula and op.infer_meta and op.infer_meta.axes
    axes = op.infer_meta.axes
    pairs = zip(axes.inputs, (arguments[each.name] for each in op.tensors), strict=False)
    counts = {each.name: arguments[each.name] for each in op.arguments if each.type.is_integer}
    counts = {name: count for name, count in counts.items() if count is not None}
    unplaced = (Pattern((Size((axis,)),)) for axis in op.formula.frame.unplaced)
    return Space(
        [*axes.inputs, *axes.outputs, *unplaced],
        [(pattern, x) for pattern, x in pairs if x is not None],
        counts,
        op.infer_meta.sizes,
    )


def _output_dtype(value: Value, call: Call) -> torch.dtype | None:
    if value.dtype not in (None, bits.FLOAT4) and not value.is_argument:
        return value.dtype
    kind = kind_of(value.data)
    if call.space is None or not isinstance(value.data, Tensor):
        return None
    if kind == Kind.BOOL:
        return torch.bool
    return call.dtype if kind == kind_of(call.dtype) >= Kind.FLOATING else None


def _with_tails(
    op: Op, fronts: Sequence[Tensor], tensors: Mapping[str, Tensor]
) -> Iterator[Tensor]:
    assert op.infer_meta and op.infer_meta.axes
    for output, pattern, front in zip(op.outputs, op.infer_meta.axes.outputs, fronts, strict=True):
        inputs = zip(op.tensors_by_name, op.infer_meta.axes.inputs, strict=False)
        alike = [tensors[name] for name, each in inputs if each == pattern and name in tensors]
        if not (pattern.tail and alike):
            yield front
            continue
        source = tensors.get(op.infer_meta.tails.get(output.name, ""), torch.zeros_like(alike[0]))
        tail = source[..., front.shape[-1] :].expand(*front.shape[:-1], -1)
        yield torch.cat([front, tail.to(front.dtype)], -1)


def evaluate(
    op: Op,
    arguments: Mapping[str, Any],
    library: Mapping[str, Op],
    *,
    like: Mapping[str, Any] | None = None,
    nudge: int = 0,
    observer: Observer | None = None,
) -> Evaluated:
    """Compute in the dtypes of `arguments`, which may be wider copies of those of `like`.

    Casts follow the dtypes of `like`. A `nudge` of 1 or -1 rounds up or down each computed value
    that is so near a boundary that a right kernel might land on either side.
    """
    if op.unpacked:
        names, given = bits.packed_names(op), dict(arguments)
        own = {name: x for name, x in given.items() if name in names and x is not None}
        given |= {name: bits.unpacked(x) for name, x in own.items()}
        like = {**(like or arguments), **dict.fromkeys(own, torch.empty(0, dtype=bits.FLOAT4))}
        found = evaluate(op.unpacked, given, library, like=like, nudge=nudge, observer=observer)
        for at in (at for at, name in enumerate(op.outputs_by_name) if name in names):
            found.outputs[at], found.dtypes[at] = bits.packed(found.outputs[at]), torch.uint8
        return found
    kernel = op.formula
    assert kernel
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    dtypes = {name: (like or arguments)[name].dtype for name in tensors}
    promoted = [name for name in tensors if name not in listed_dtypes(op)]
    selecting = [dtypes[name] for name in promoted] or [_unselected(op, list(dtypes.values()))]
    dtype = _promoted(selecting)
    numbers = [arguments[name] for name, kind in kernel.attributes.items() if kind is None]
    kind = max(kind_of(each) for each in (dtype, *numbers) if each is not None)
    while kind not in kernel.programs:
        kind = kernel.promotes_to[kind]
    if kind == Kind.FLOATING > kind_of(dtype):
        dtype = torch.get_default_dtype()
    chosen = [arguments.get(each.name) for each in kernel.programs[kind].casts]
    if kind == Kind.FLOATING and any(each is torch.float64 for each in chosen):
        dtype = torch.float64
    given_dtypes = (tensors[name].dtype for name in promoted)
    zero = torch.zeros((), dtype=max(given_dtypes, key=kind_of, default=dtype))
    call = Call(library, kind, dtype, zero, space := _space(op, arguments), nudge, bool(space))
    if op.takes_key:
        real = accumulator(zero.dtype) if is_inexact(zero.dtype) else torch.float64
        draws = random.Draws(int(arguments[KEY]), kernel.frame.order, real)
        call = replace(call, draws=draws.of(op, library, kind))
    if observer:
        observer.start(kind, space)
        call = replace(call, observer=observer)

    axes = op.infer_meta.axes if op.infer_meta else None
    given = {name: call.absent if x is None else Value(x) for name, x in arguments.items()}
    for at, name in enumerate(op.tensors_by_name):
        if (x := arguments[name]) is not None:
            x = space.spread(x, axes.inputs[at]) if space and axes else as_tensor(x)
            given[name] = Value(x, dtype=dtypes.get(name), is_argument=True)
    values = Walker(op, call, given).outputs()

    if space and axes:
        if any(value.mask.any() for value in values):
            raise IndexError("an index of `take` is out of range")
        pairs = zip(values, axes.outputs, strict=True)
        outputs = [space.gathered(value.data, pattern, op.is_backward) for value, pattern in pairs]
        if any(map(is_integral, outputs)):  # each then gets the dtype that torch would give it
            # An integer that `infer_meta.dtypes` lists, like an index, counts as an int64.
            listed = {
                n: given[n] for n in listed_dtypes(op) if n in tensors and is_integral(tensors[n])
            }
            longs = {n: replace(each, data=each.data.long()) for n, each in listed.items()}
            narrow = Walker(op, replace(call, widens=False), given | longs).outputs()
            outputs = [
                x.to(as_tensor(own.data).dtype) if is_integral(x) else x
                for x, own in zip(outputs, narrow, strict=True)
            ]
        outputs = list(_with_tails(op, outputs, tensors))
    else:
        shape = torch.broadcast_shapes(*(each.shape for each in tensors.values()))
        outputs = [as_tensor(value.data).expand(shape) for value in values]
    return Evaluated(outputs, [_output_dtype(value, call) for value in values])
