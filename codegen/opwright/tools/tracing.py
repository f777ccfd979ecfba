"""`opwright.trace`: evaluates a formula step by step, and compares that with the op's kernel."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwright.axes.model import ELLIPSIS
from opwright.base.names import KEY, python_name
from opwright.diagnostics.render import render_place
from opwright.errors import OpwrightError
from opwright.project.imported import library_of
from opwright.runtime.adapters import torch_internals
from opwright.runtime.calling.values import tensors_in
from opwright.runtime.registry.loaded import LoadedOps, loaded_ops
from opwright.spec.model import Op
from opwright.testing.evaluator import bits
from opwright.testing.evaluator.formulas import evaluate
from opwright.testing.samples import Sample, plain_value, with_key
from opwright.testing.subject import mapped
from opwright.testing.tensors import accumulator, is_inexact, widest
from opwright.tools.recording import Assignment, Recording
from opwright.tools.traces import Row, Trace, has_nan, has_nonfinite


def _package_and_name(function: Any) -> tuple[str, str]:
    """`function` is a wrapper, or an op or an overload under `torch.ops`."""
    package = getattr(function, "__globals__", {}).get("__name__")
    if package in loaded_ops:
        return package, function.__name__
    namespace, name = torch_internals.qualified_name(function) or ("", "")
    for package, loaded in loaded_ops.items():
        if loaded.namespace == namespace and name in loaded.eager:
            return package, name
    raise OpwrightError(
        f"{function!r} is not an op of an Opwright library. Pass the op and then its arguments, "
        "as in `opwright.trace(ops.rms_norm, x, weight)`."
    )


def _formula_op(ops: Mapping[str, Op], name: str) -> Op:
    forms = {n: op for op in ops.values() for f in op.forms for n in (f.torch_name, f.wrapper)}
    op = forms.get(name)
    if not op or op.derived_from:
        raise OpwrightError(
            f"`{name}` was derived, so it has no text. Trace its forward op, on arguments that "
            "require a gradient."
        )
    if not op.kernel_owner.formula:
        raise OpwrightError(f"`{name}` has no formula, so there are no steps to trace")
    return op


def _bound(op: Op, label: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sample:
    names = {python_name(each.name): each for each in op.declared_arguments}
    parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
    named = {python_name(n): x for n, x in kwargs.items() if n != "out" or n in op.passable}
    given = inspect.Signature(parameters).bind_partial(*args, **named).arguments
    sample = {}
    for name, argument in names.items():
        if name not in given and argument.default is None and not argument.optional:
            raise TypeError(f"`{label}` is missing the argument `{name}`")
        value = given.get(name, plain_value(argument.default))
        if argument.is_tensor and isinstance(value, list | tuple):
            raise OpwrightError(
                f"`{name}` is a list; trace one position, with a tensor of each list"
            )
        if hasattr(value, "device_mesh") or getattr(value, "is_meta", False):
            raise OpwrightError(
                f"`{name}` must hold all its values; of a DTensor, pass `full_tensor()`"
            )
        is_boxed = not argument.is_tensor and hasattr(value, "item")
        sample[argument.name] = value.item() if is_boxed else bits.with_bytes(value)
    return sample


def _with_next_key(op: Op, sample: Sample) -> Sample:
    """Add the key that the caller's next call draws, and leave torch's generator as it is."""
    devices = [x.device for x in tensors_in([*sample.values()]) if not x.is_cpu]
    for name in op.tensors_by_name:  # a keyed op takes no number for a tensor
        if isinstance(number := sample.get(name), int | float):
            dtype = torch.float64 if isinstance(number, float) else None
            sample = sample | {name: torch.tensor(number, dtype=dtype)}
    with torch.random.fork_rng(devices[:1]):
        return with_key(sample, str(devices[0]) if devices else "cpu")


def _leaf(x: Tensor) -> Tensor:
    return x.detach().clone().requires_grad_(x.requires_grad)


def _computable(x: Tensor) -> Tensor:
    """Return a copy on the CPU, in the dtype that a kernel computes in."""
    is_rare = x.dtype in (torch.uint16, torch.uint32, torch.uint64)
    return _leaf(x.cpu().to(widest(x.dtype) if is_rare else accumulator(x.dtype)))


class _Call:
    """One call of a formula, by its kernel and by the evaluator."""

    def __init__(self, declared: Op, ops: Mapping[str, Op], loaded: LoadedOps, sample: Sample):
        self._name, self._ops, self._loaded = declared.name, ops, loaded
        self._op = op = declared.kernel_owner
        #: Its axes count the values of a tensor of 4-bit floats, and not the bytes.
        self._written, self._packed = op.unpacked or op, bits.packed_names(op)
        self._sample, self._wide = mapped(_leaf, sample), mapped(_computable, sample)
        self._recording = Recording(self._written)
        function = loaded.eager[op.forms[0].torch_name]
        found = function(*bits.as_declared(op, self._sample), *[-1] * bool(op.output_mask))
        self._results = bits.with_bytes(list(found) if len(op.outputs) > 1 else [found])
        self._outputs = evaluate(op, self._wide, ops, like=sample, observer=self._recording).outputs
        #: For each output, the last assignment of its name.
        last = {each.name: each for each in self._recording.assignments}
        names = [*(each.name for each in op.declared_outputs), *op.mutates]
        self._stores = {id(last[name]): at for at, name in enumerate(names) if name in last}

    def _axes(self, at: int) -> str:
        """Return the axes of a tensor. `at` counts the arguments, and then the outputs."""
        axes = self._written.infer_meta and self._written.infer_meta.axes
        if self._op.is_elementwise or not axes:
            return ELLIPSIS
        return str([*axes.inputs, *axes.outputs][at])

    def _shown(self, name: str, x: Tensor) -> Tensor:
        return bits.unpacked(x.cpu()).float() if name in self._packed else x

    def _tensors(self) -> Iterator[tuple[str, Tensor, str]]:
        for at, name in enumerate(self._op.tensors_by_name):
            if isinstance(x := self._sample[name], Tensor) and name != KEY:
                yield name, self._shown(name, x), self._axes(at)

    def _narrowed(self, x: Tensor) -> Tensor:
        """The evaluator computes some values in float64, for which a kernel has no room."""
        every = tensors_in([*self._wide.values(), *self._results])
        is_double = any(is_inexact(y.dtype) and y.dtype == widest(y.dtype) for y in every)
        return x.float() if x.dtype == torch.float64 and not is_double else x

    def _row(self, assignment: Assignment) -> Row:
        cause, at = partial(self._recording.cause, assignment), self._stores.get(id(assignment))
        if at is None or self._results[at] is None:
            value, axes = self._recording.named_axes(assignment, assignment.data)
            return Row(assignment.name, self._narrowed(value), axes, cause=cause)
        stored = self._outputs[at].detach().to(self._results[at].dtype)
        value = self._shown(assignment.name, stored)
        return Row(assignment.name, value, self._axes(at - len(self._results)), cause=cause)

    def _packed_nans(self) -> Iterator[str]:
        for each in self._recording.assignments:
            if each.name in self._packed and has_nan(torch.as_tensor(each.data)):
                place = render_place(self._recording.cause(each, has_nan))
                yield f"`{each.name}` would have a NaN, which no 4-bit float stands for:\n{place}"

    def forward(self, unwanted: Collection[str] = ()) -> Trace:
        rows = [Row(name, x.detach(), axes, is_argument=True) for name, x, axes in self._tensors()]
        steps = [each for each in self._recording.assignments if not isinstance(each.data, str)]
        rows += (self._row(each) for each in steps if each.name not in unwanted)
        stored = {each.name: self._stores[id(each)] for each in steps if id(each) in self._stores}
        notes = _differences(rows, {name: self._results[at] for name, at in stored.items()})
        notes += self._recording.lost_values(has_nonfinite)
        notes += self._packed_nans()
        title = f"`{self._name}`"
        visible = tensors_in([self._results[at] for at in self._op.visible_outputs])
        if not (self._op.backward and any(x.requires_grad for x in visible)):
            return Trace(title, rows, notes=notes)
        return Trace(title, rows, self.backward(()), self.backward, notes)

    def _seeds(self, given: Sequence[Tensor | None]) -> dict[int, Tensor]:
        visible = self._op.visible_outputs
        if given and len(given) != len(visible):
            raise TypeError(
                f"`{self._name}` has {len(visible)} result(s), so give as many gradients"
            )
        seeds = given or [torch.ones_like(self._results[at]) for at in visible]
        pairs = ((at, x, self._results[at]) for at, x in zip(visible, seeds, strict=True))
        return {at: x.detach().to(y) for at, x, y in pairs if x is not None and y.requires_grad}

    def _by_entry(self, seeds: Mapping[int, Tensor]) -> Trace:
        """Trace the formula of the op's backward entry."""
        assert self._op.backward
        values = {
            "input": [*self._sample.values()],
            "output": self._results,
            "output_grad": [
                seeds.get(at, torch.zeros_like(y)) for at, y in enumerate(self._results)
            ],
        }
        sample = {
            each.name: values[to.of][to.index] if to.of in values else plain_value(each.default)
            for each, to in self._op.backward.sources
        }
        op, given = self._op.backward.op, values["input"]
        pairs = zip(op.outputs, self._op.backward.gradients, strict=True)
        unwanted = [
            x.name for x, of in pairs if not getattr(given[of.input], "requires_grad", False)
        ]
        return _Call(op, self._ops, self._loaded, mapped(Tensor.detach, sample)).forward(unwanted)

    def _gradient_rows(self, seeds: Mapping[int, Tensor], *, drops_unchosen: bool) -> list[Row]:
        recording, outputs = self._recording, self._outputs
        wide = {
            outputs[at]: x.to(outputs[at]) for at, x in seeds.items() if outputs[at].requires_grad
        }
        inputs = tensors_in([*self._wide.values()])
        found = recording.differentiate(wide, inputs, drops_unchosen=drops_unchosen) if wide else {}
        rows, cause = [], recording.cause_in_backward
        for each in reversed(recording.assignments):
            if self._stores.get(id(each)) not in seeds and any(each.data is x for x in found):
                value, axes = recording.named_axes(each, found[each.data])
                rows.append(Row(f"{each.name}_grad", self._narrowed(value), axes, cause=cause))
        for name, x, axes in self._tensors():
            if self._wide[name] in found:
                rows.append(
                    Row(f"{name}_grad", found[self._wide[name]].to(x.dtype), axes, cause=cause)
                )
        return rows

    def backward(self, given: Sequence[Tensor | None]) -> Trace:
        op, seeds = self._op, self._seeds(given)
        if op.backward and op.backward.op.formula and not op.backward.op.derived_from:
            return self._by_entry(seeds)
        inputs = {f"{name}_grad": (x, axes) for name, x, axes in self._tensors() if x.requires_grad}
        results, leaves = [self._results[at] for at in seeds], [x for x, _ in inputs.values()]
        found = torch.autograd.grad(
            results, leaves, [*seeds.values()], retain_graph=True, materialize_grads=True
        )
        real = dict(zip(inputs, found, strict=True))
        rows = [
            Row(
                f"{op.outputs[at].name}_grad", x, self._axes(at - len(op.outputs)), is_argument=True
            )
            for at, x in seeds.items()
        ]
        title = f"The backward of `{self._name}`" + ("" if given else ", for gradients of 1")
        if op.backward and not op.backward.op.derived_from:  # it is hand-written, and has no steps
            entry = op.backward.op.span
            rows += (Row(n, x, inputs[n][1], cause=lambda _: entry) for n, x in real.items())
            return Trace(title, rows)
        steps = self._gradient_rows(seeds, drops_unchosen=True)
        if any(map(has_nonfinite, found)) and not any(has_nonfinite(row.value) for row in steps):
            steps = self._gradient_rows(seeds, drops_unchosen=False)  # a factor was 0 by chance
        return Trace(title, [*rows, *steps], notes=_differences(steps, real))


def _differences(rows: Sequence[Row], real: Mapping[str, Tensor | None]) -> list[str]:
    """Say where the kernel is finite and the steps are not, or the reverse."""
    traced, notes = {row.name: row.value for row in rows}, []
    for name, x in real.items():
        if x is not None and name in traced and has_nonfinite(x) != has_nonfinite(traced[name]):
            state = "is not finite" if has_nonfinite(x) else "is finite"
            notes.append(f"The kernel computes `{name}` in another way, and there it {state}.")
    return notes


def trace_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
    package, name = _package_and_name(function)
    ops = {op.name: op for op in library_of(package).ops}
    op = _formula_op(ops, name)
    sample = _bound(op.kernel_owner, op.name, args, kwargs)
    sample = _with_next_key(op.kernel_owner, sample) if op.keyed else sample
    return _Call(op, ops, loaded_ops[package], sample).forward()
