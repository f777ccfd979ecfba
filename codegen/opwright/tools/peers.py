"""An op, and the same maths in plain torch, as functions of one call's tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.adapters.plain_graphs import plain_graph
from opwright.runtime.calling.values import tensors_in
from opwright.runtime.inductor.axes import TracingAxes
from opwright.runtime.inductor.forms import TorchForm
from opwright.runtime.inductor.tracing import Use
from opwright.spec.model import Op
from opwright.testing.evaluator import bits
from opwright.testing.plan import UntestedError
from opwright.testing.samples import Sample
from opwright.testing.subject import Subject, mapped, tensors_of


def with_tensors(sample: Sample, tensors: Sequence[Tensor]) -> Sample:
    remaining = iter(tensors)
    return mapped(lambda _: next(remaining), sample)


def _taking_tensors(function: Callable[..., Any], sample: Sample) -> Callable[..., Any]:
    """Most ops take their tensors first, and a small call would show the cost of placing them."""
    values, count = [*sample.values()], len(tensors_of(sample))
    if all(isinstance(each, Tensor) for each in values[:count]):
        return lambda *tensors: function(*tensors, *values[count:])
    return lambda *tensors: function(*with_tensors(sample, tensors).values())


def _on_bytes(op: Op, function: Callable[..., Any], names: Iterable[str]) -> Callable[..., Any]:
    """A sample holds 4-bit floats as bytes, which torch can copy and compare."""
    if not bits.packed_names(op):
        return function
    return lambda *values: bits.with_bytes(
        function(*bits.as_declared(op, dict(zip(names, values, strict=True))))
    )


def visible(op: Op, results: Any) -> list[Tensor]:
    """Return the tensors among the results, without the intermediates if those are there."""
    count = len(op.declared_outputs)
    if count > 1 and isinstance(results, tuple | list) and len(results) >= count:
        return tensors_in([results[at] for at in op.visible_outputs])
    return tensors_in(results) if count else []


def own_function(subject: Subject, sample: Sample) -> Callable[..., Any]:
    op = subject.op
    sample = sample | ({op.output_mask: -1} if op.output_mask else {})
    function = subject.loaded.eager[op.invoked_form.torch_name]
    return _taking_tensors(_on_bytes(op, function, sample), sample)


def _writing(op: Op, sample: Sample, results: Any) -> Any:
    """Copy the new values of the written arguments, if `results` ends in those."""
    found = [results] if len(op.outputs) == 1 and results is not None else results
    if not (op.mutates and isinstance(found, tuple | list) and len(found) == len(op.outputs)):
        return results
    count = len(op.declared_outputs)
    with torch.no_grad():
        for name, new in zip(op.mutates, found[count:], strict=True):
            for target, value in zip(tensors_in(sample[name]), tensors_in(new), strict=False):
                target.copy_(value)
    return found[:count]


def _by_formula(subject: Subject, sample: Sample, axes: type[TracingAxes]) -> Callable[..., Any]:
    op = subject.op.kernel_owner
    entry = subject.loaded.entries[op.name]
    form, mask = TorchForm(subject.loaded, entry, axes), [-1] * bool(op.output_mask)
    metas = mapped(lambda x: torch.empty_like(x, device="meta"), sample)
    like = subject.loaded.eager[entry.name](*bits.as_declared(op, metas), *mask)
    likes = list(like) if len(op.outputs) > 1 else [like]

    def run(given: Sample) -> Any:
        found = bits.with_bytes(form(bits.as_declared(op, given), likes, Use.PLAIN))
        if found is None:
            raise UntestedError("torch's own ops cannot compute its formula for these arguments")
        return _writing(op, given, found if len(op.outputs) > 1 else found[0])

    return run


def _positions(op: Op, sample: Sample) -> list[Sample]:
    lists = [each.name for each in op.tensors if isinstance(sample[each.name], list)]
    rows = zip(*(sample[name] for name in lists), strict=True)
    return [sample | dict(zip(lists, row, strict=True)) for row in rows]


def plain_function(
    subject: Subject, sample: Sample, axes: type[TracingAxes] = TracingAxes
) -> Callable[..., Any]:
    """Return the op's `reference`, or else its formula. Raise `UntestedError` if it has neither."""
    op = subject.op
    if op.testing.reference:
        reference = _on_bytes(op, subject.loaded.modules.lazy(op.testing.reference)(), sample)

        def writing(*values: Any) -> Any:
            return _writing(op, dict(zip(sample, values, strict=True)), reference(*values))

        return _taking_tensors(writing if op.mutates else reference, sample)
    if not op.kernel_owner.formula:
        raise UntestedError("it has neither a formula nor a `reference`")
    parts = _positions(op, sample) if op.item else [sample]
    forms = [_by_formula(subject, each, axes) for each in parts]

    def run(*tensors: Tensor) -> Any:
        given = with_tensors(sample, tensors)
        if not op.item:
            return forms[0](given)
        rows = [form(each) for form, each in zip(forms, _positions(op, given), strict=True)]
        return rows if len(op.declared_outputs) <= 1 else list(zip(*rows, strict=True))

    return plain_graph(run, *(x.detach().clone() for x in tensors_of(sample))).forward
