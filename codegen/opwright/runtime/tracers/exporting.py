"""Replaces the ops in a program that is to run where Opwright is not: ONNX, or AOTInductor's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwright.runtime import compiler_internals, native, torch_internals
from opwright.runtime.calling.values import map_tensors, tensors_in
from opwright.runtime.inductor.decompositions import in_torch
from opwright.runtime.inductor.forms import TorchForm
from opwright.runtime.inductor.tracing import Use
from opwright.runtime.loaded import LoadedOp, LoadedOps
from opwright.runtime.table import Formula, HandWritten


def _listed(results: Any, count: int) -> list[Any]:
    return [results] if count == 1 else list(results or ())


def _returned(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def _as_promised(promised: Tensor, value: Tensor) -> Tensor:
    return (
        value.to(promised.dtype).expand(promised.shape).clone(memory_format=torch.contiguous_format)
    )


def _behind_a_call(x: Tensor) -> Tensor:
    """A copy that Inductor cannot fuse. Its CPU backend fails on a reduction with two writes."""
    if not x.is_cpu or x.element_size() == 1:
        return x
    return x.masked_scatter(x.new_zeros((), dtype=torch.bool), x.new_empty(1))


class _Exported:
    def __init__(self, loaded: LoadedOps, entry: LoadedOp) -> None:
        self._loaded, self._entry, self._op = loaded, entry, entry.op
        self._count = torch_internals.count_results(entry.forms[entry.name][0])

    def _by_position(self, arguments: Sequence[Any]) -> Any:
        item = self._loaded.entries[self._op.item]
        count = max(len(each) for each in arguments if isinstance(each, list | tuple))
        function, rows = self._loaded.eager[item.name], []
        for at in range(count):
            given = [
                (x[at] if x else None) if isinstance(x, list | tuple) else x for x in arguments
            ]
            rows.append(_listed(function(*given), self._count))
        return _returned([[row[output] for row in rows] for output in range(self._count)])

    def _through(self, function: Callable[..., Any], overload: Any, arguments: list[Any]) -> Any:
        """`function` may leave out the intermediates, and may write what is under `mutates`."""
        op, first = self._op, self._entry.forms[self._entry.name][0]
        written = [torch_internals.argument_names(first).index(name) for name in op.mutates]
        given = [
            map_tensors(Tensor.clone, x) if at in written else x for at, x in enumerate(arguments)
        ]
        declared = range(self._count - len(written))
        visible = [at for at in declared if at not in op.intermediates]
        returned = function(*given)
        is_one = self._count == 1 or not isinstance(returned, tuple | list)
        found = [] if returned is None else [returned] if is_one else list(returned)
        order = range(self._count) if len(found) > len(visible) else visible
        values = {declared.stop + i: given[at] for i, at in enumerate(written)}
        values.update(zip(order, found, strict=False))
        # The op's own results serve for the rest, and leave the program if nothing uses them.
        with compiler_internals.as_it_is(overload):
            own = _listed(overload(*arguments), self._count)
        return _returned(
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
            return NotImplemented  # Inductor has a table of its own for the formulas
        if isinstance(kernel, Formula):
            with compiler_internals.as_it_is(overload):
                return in_torch(TorchForm(self._loaded, self._entry), Use.PLAIN, overload, *given)
        assert isinstance(kernel, HandWritten)
        function = self._entry.invoke or self._loaded.modules.lazy(kernel.reference)()
        return self._through(function, overload, arguments)

    def _reduces_into_several(self) -> bool:
        kernel = self._loaded.entries[self._op.item or self._op.name].op.kernel
        targets = native.runtime().targets(self._entry.handle)
        has_axes = isinstance(kernel, Formula) and kernel.axes is not None
        return has_axes and sum(at is not None for at in targets) > 1

    def writing(self, functional: Any, overload: Any, *given: Any) -> Any:
        """For a form that overwrites arguments, which it may or may not return."""
        has_formula = self._op.item or isinstance(self._op.kernel, Formula)
        if not (_is_standalone() if has_formula else torch.onnx.is_in_onnx_export()):
            return NotImplemented
        arguments = torch_internals.with_defaults(overload, given)
        results = _listed(functional(*arguments), self._count)
        targets = native.runtime().targets(self._entry.handle)
        if compiler_internals.is_packaging() and self._reduces_into_several():
            results = map_tensors(_behind_a_call, results)
        pairs = list(zip(targets, results, strict=True))
        for at, result in pairs:
            if at is not None and tensors_in(arguments[at]):
                map_tensors(Tensor.copy_, arguments[at], result)
        if torch_internals.count_results(overload) < self._count:
            return _returned([result for at, result in pairs if at is None])
        return _returned([result if at is None else arguments[at] for at, result in pairs])


def _is_standalone() -> bool:
    return torch.onnx.is_in_onnx_export() or compiler_internals.is_packaging()


def register_replacements(loaded: LoadedOps) -> None:
    """A collective's reference speaks for one rank only, so that op stays as it is."""
    for entry in loaded.entries.values():
        op, exported = entry.op, _Exported(loaded, entry)
        has_way = op.item or isinstance(op.kernel, Formula) or entry.invoke or op.kernel.reference
        is_replaced = has_way and not (entry.is_composite or op.collective or op.side_effects)
        functional = entry.overloads(entry.name)
        for overload in functional:
            loaded.trace_as(
                overload, partial(exported.functional, overload) if is_replaced else None
            )
        # The last form, since one in place is traced as the writing form, if there is that too.
        for overload in entry.overloads([*entry.forms][-1]) if len(entry.forms) > 1 else ():
            twin = next(each for each in functional if torch_internals.takes_alike(each, overload))
            rule = partial(exported.writing, twin, overload)
            loaded.trace_as(overload, rule if is_replaced else None)
