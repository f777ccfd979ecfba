"""Replaces the ops in a program that is to run where Opwright is not: ONNX, or AOTInductor's.

They are replaced while torch functionalizes the program. Both routes share that step, and it also
sees a program that was exported earlier.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwright.base.op_table import Formula, HandWritten
from opwright.runtime.adapters import compiler_internals, torch_internals
from opwright.runtime.calling.values import map_tensors, tensors_in
from opwright.runtime.inductor.decompositions import in_torch
from opwright.runtime.inductor.forms import TorchForm
from opwright.runtime.inductor.tracing import Use
from opwright.runtime.registry.copying import listed, positions_of, returned, write_by_copies
from opwright.runtime.registry.loaded import LoadedOp, LoadedOps
from opwright.runtime.tracers.onnx_forms import exact_in_onnx
from opwright.runtime.tracers.size_checks import size_check


def _as_promised(promised: Tensor, value: Tensor) -> Tensor:
    """A dynamic size that is read from `promised` would keep the op itself in the program."""
    own = [1] * (promised.dim() - value.dim()) + list(value.shape)
    shape = [
        wanted if isinstance(size, int) else -1
        for size, wanted in zip(own, promised.shape, strict=False)
    ]
    return value.to(promised.dtype).expand(shape).clone(memory_format=torch.contiguous_format)


def _behind_a_call(x: Tensor) -> Tensor:
    """A copy that Inductor cannot fuse. Its CPU backend fails on a reduction with two writes."""
    if not x.is_cpu or x.element_size() == 1:
        return x
    return x.masked_scatter(x.new_zeros((), dtype=torch.bool), x.new_empty(1))


class _Exported:
    def __init__(self, loaded: LoadedOps, entry: LoadedOp) -> None:
        self._loaded, self._entry, self._op = loaded, entry, entry.op
        self._count = len(entry.targets)

    def _by_position(self, arguments: Sequence[Any]) -> Any:
        function = self._loaded.eager[self._loaded.entries[self._op.item].name]
        rows = [listed(function(*given), self._count) for given in positions_of(arguments)]
        return returned([[row[output] for row in rows] for output in range(self._count)])

    def _through(self, function: Callable[..., Any], overload: Any, arguments: list[Any]) -> Any:
        """`function` may leave out the intermediates, and may write what is under `mutates`."""
        op, names = self._op, torch_internals.argument_names(self._entry.first)
        written = [names.index(name) for name in op.mutates]
        given = [
            map_tensors(Tensor.clone, x) if at in written else x for at, x in enumerate(arguments)
        ]
        declared = range(self._count - len(written))
        visible = [at for at in declared if at not in op.intermediates]
        with exact_in_onnx():
            made = function(*given)
        is_one = self._count == 1 or not isinstance(made, tuple | list)
        found = [] if made is None else [made] if is_one else list(made)
        order = range(self._count) if len(found) > len(visible) else visible
        values = {declared.stop + i: given[at] for i, at in enumerate(written)}
        values.update(zip(order, found, strict=False))
        # The op's own results serve for the rest, and leave the program if nothing uses them.
        with compiler_internals.as_it_is(overload):
            own = listed(overload(*arguments), self._count)
        return returned(
            [
                map_tensors(_as_promised, x, values[at]) if at in values else x
                for at, x in enumerate(own)
            ]
        )

    def functional(self, overload: Any, *given: Any) -> Any:
        kernel, arguments = self._op.kernel, list(torch_internals.with_defaults(overload, given))
        if self._op.item and _is_standalone():
            return self._by_position(arguments)
        if not torch.onnx.is_in_onnx_export():
            if isinstance(kernel, Formula) and compiler_internals.is_packaging():
                size_check(self._loaded, self._entry, arguments)(tensors_in(arguments)[:1])
            return NotImplemented  # Inductor has a table of its own for the formulas
        with exact_in_onnx():
            checked = size_check(self._loaded, self._entry, arguments)
        if isinstance(kernel, Formula):
            form = TorchForm(self._loaded, self._entry)
            with compiler_internals.as_it_is(overload), exact_in_onnx():
                return checked(in_torch(form, Use.ONNX, overload, *given))
        assert isinstance(kernel, HandWritten)
        function = self._entry.invoke or self._loaded.modules.lazy(kernel.reference)()
        results = self._through(function, overload, arguments)
        with exact_in_onnx():
            return checked(results)

    def _reduces_into_several(self) -> bool:
        kernel = self._loaded.entries[self._op.item or self._op.name].op.kernel
        has_axes = isinstance(kernel, Formula) and kernel.axes is not None
        return has_axes and sum(at is not None for at in self._entry.targets) > 1

    def writing(self, overload: Any, *given: Any) -> Any:
        """For a form that overwrites arguments, which it may or may not return."""
        has_formula = self._op.item or isinstance(self._op.kernel, Formula)
        if not (_is_standalone() if has_formula else torch.onnx.is_in_onnx_export()):
            return NotImplemented
        is_split = compiler_internals.is_packaging() and self._reduces_into_several()

        def results(*arguments: Any) -> Any:
            found = self._entry.functional(overload)(*arguments)
            return map_tensors(_behind_a_call, found) if is_split else found

        return write_by_copies(results, self._entry.targets, overload, *given)


def _exact_if_for_onnx() -> AbstractContextManager[object]:
    return exact_in_onnx() if torch.onnx.is_in_onnx_export() else nullcontext()


def _is_standalone() -> bool:
    return torch.onnx.is_in_onnx_export() or compiler_internals.is_packaging()


def register_replacements(loaded: LoadedOps) -> None:
    """A collective's reference speaks for one rank only, so that op stays as it is."""
    for entry in loaded.entries.values():
        op, exported = entry.op, _Exported(loaded, entry)
        has_way = op.item or isinstance(op.kernel, Formula) or entry.invoke or op.kernel.reference
        is_replaced = has_way and not (entry.is_composite or op.collective or op.side_effects)
        around = _exact_if_for_onnx if entry.is_composite and not op.views else None
        for form in entry.forms:
            for overload in entry.overloads(form):
                is_wrapped = op.keyed or form == entry.name
                compiler_internals.around_composite(overload, around if is_wrapped else None)
        for overload in entry.overloads(entry.name):
            compiler_internals.trace_as(
                overload, partial(exported.functional, overload) if is_replaced else None
            )
        # The last form, since one in place is traced as the writing form, if there is that too.
        for overload in entry.overloads([*entry.forms][-1]) if len(entry.forms) > 1 else ():
            rule = partial(exported.writing, overload)
            compiler_internals.trace_as(overload, rule if is_replaced else None)
