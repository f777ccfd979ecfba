"""Simulates an op's sharding rule, with each input sharded or Partial in turn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from opwright.base.names import python_name
from opwright.spec.model import Op
from opwright.spmd.engine import propagate
from opwright.spmd.registration import Named
from opwright.spmd.specs import Plan, TensorSpec, specs_in
from opwright.spmd.traffic import placements
from opwright.testing.gradients import cotangents
from opwright.testing.plan import MismatchError, UntestedError
from opwright.testing.samples import Sample
from opwright.testing.simulation import simulate
from opwright.testing.subject import REFUSALS, Subject, mapped, tensors_of
from opwright.testing.tensors import map_tensors

_MESH = (2,)


def _arrangements(sample: Sample, dtype: torch.dtype) -> Iterator[Sample]:
    tensors = tensors_of(sample)
    whole = {id(x): TensorSpec(tuple(x.shape), (-1,) * x.dim()) for x in tensors}
    sums = {
        id(x): replace(whole[id(x)], partial=(0,))
        for x in tensors
        if x.dtype == dtype != torch.bool
    }
    changes = [sums, *({key: spec} for key, spec in sums.items())]
    for x in tensors:
        for dim in range(x.dim()):
            mapping = tuple(0 if at == dim else -1 for at in range(x.dim()))
            changes.append({id(x): replace(whole[id(x)], dims_mapping=mapping)})

    def described(specs: Mapping[int, TensorSpec]) -> Sample:
        return mapped(lambda x: specs[id(x)], sample)

    return (described(whole | change) for change in changes)


def _describe(op: Op, plan: Plan) -> str:
    def listed(parts: Sequence[Any], specs: Sequence[Any]) -> str:
        pairs = zip(parts, specs, strict=False)
        return ", ".join(
            f"{p.name} {placements(s, _MESH)[0]}" for p, each in pairs for s in specs_in(each)
        )

    inputs, outputs = listed(op.tensors, plan.inputs), listed(op.outputs, plan.outputs)
    return f"on {_MESH[0]} ranks, `{op.name}` from {inputs} to {outputs}"


def _simulate(subject: Subject, op: Op, sample: Sample) -> int:
    """Returns the number of plans."""
    sample = {python_name(name): value for name, value in sample.items()}
    names, plans = [python_name(each.name) for each in op.tensors], []
    attrs = {name: value for name, value in sample.items() if name not in names}

    def function(*tensors: Any, **given: Any) -> list[Any]:
        return subject.call({**sample, **dict(zip(names, tensors, strict=True)), **given}, op=op)

    for arranged in _arrangements(sample, subject.dtype):
        mask = {op.output_mask: -1} if op.output_mask else {}
        rule = subject.book.rule(op.forms[0].torch_name, arranged | mask, names)
        if (
            rule
            and (plan := propagate(rule, _MESH, [arranged[each] for each in names])) not in plans
        ):
            plans.append(plan)
            try:
                pairs = list(
                    simulate(plan, _MESH, function, [sample[each] for each in names], attrs)
                )
            except REFUSALS as error:
                raise MismatchError(f"{_describe(op, plan)}: {error}") from None
            for found, expected in pairs:
                subject.assert_close(
                    _describe(op, plan), found.to(expected.dtype), expected, factor=8
                )
    return len(plans)


def _backward_sample(subject: Subject, sample: Sample) -> Sample:
    assert subject.op.backward
    backward, results = subject.op.backward, subject.call(sample)
    sources = {
        "input": list(sample.values()),
        "output": results,
        "output_grad": map_tensors(lambda x: cotangents([x])[0], results),
    }
    return {
        each.name: sources[origin.of][origin.index] if origin.of in sources else each.default
        for each, origin in zip(backward.op.arguments, backward.origins, strict=True)
    }


def check(subject: Subject) -> None:
    """A backward op's rule follows from the forward's, unless it names one."""
    backward, count = subject.op.backward, 0
    for sample in subject.samples:
        subject.current = sample
        count += _simulate(subject, subject.op, sample)
        if backward and isinstance(subject.book.lines[backward.op.forms[0].torch_name], Named):
            _simulate(subject, backward.op, _backward_sample(subject, sample))
    if not count:
        raise UntestedError("its rule gives no plan")
