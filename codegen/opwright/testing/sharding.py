"""Simulates an op's sharding rule, with each input sharded or Partial in turn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from opwright.axes.binding import BoundAxes
from opwright.base.names import python_name
from opwright.spec.model import Op
from opwright.spmd.engine import propagate
from opwright.spmd.from_axes import FromAxes, declarations, doubts
from opwright.spmd.registration import GradientOf, Named, RuleBook
from opwright.spmd.specs import Plan, TensorSpec, specs_in
from opwright.spmd.traffic import placements
from opwright.testing.cases import Case
from opwright.testing.gradients import cotangents
from opwright.testing.plan import MismatchError, UntestedError
from opwright.testing.samples import Sample
from opwright.testing.simulation import simulate
from opwright.testing.subject import REFUSALS, Subject, mapped, tensors_of

# The last gives the samples' short axes one element a rank, or none.
_RANKS, _RANKS_FOR_ADVICE = 2, (2, 3, 6)
_KEYS = ("split", "addends", "multipliers")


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


def _describe(op: Op, plan: Plan, ranks: int) -> str:
    def listed(parts: Sequence[Any], specs: Sequence[Any]) -> str:
        pairs = zip(parts, specs, strict=False)
        return ", ".join(
            f"{p.name} {placements(s, [ranks])[0]}" for p, each in pairs for s in specs_in(each)
        )

    inputs, outputs = listed(op.tensors, plan.inputs), listed(op.outputs, plan.outputs)
    return f"on {ranks} ranks, `{op.name}` from {inputs} to {outputs}"


def _by_schema(op: Op, sample: Sample) -> tuple[Sample, list[str]]:
    """Return the arguments by their names in the schema, and the names of the tensors."""
    renamed = {python_name(name): value for name, value in sample.items()}
    return renamed, [python_name(each.name) for each in op.tensors]


def _simulate(subject: Subject, op: Op, sample: Sample, book: RuleBook, ranks: int) -> list[Plan]:
    sample, names = _by_schema(op, sample)
    attrs, plans = {name: value for name, value in sample.items() if name not in names}, []

    def function(*tensors: Any, **given: Any) -> list[Any]:
        return subject.call({**sample, **dict(zip(names, tensors, strict=True)), **given}, op=op)

    for arranged in _arrangements(sample, subject.dtype):
        mask = {op.output_mask: -1} if op.output_mask else {}
        rule = book.rule(op.forms[0].torch_name, arranged | mask, names)
        if not rule or (plan := propagate(rule, (ranks,), [arranged[n] for n in names])) in plans:
            continue
        plans.append(plan)
        what = _describe(op, plan, ranks)
        try:
            pairs = list(simulate(plan, (ranks,), function, [sample[n] for n in names], attrs))
        except REFUSALS as error:
            raise MismatchError(f"{what}: {error}") from None
        for found, expected in pairs:
            subject.assert_close(what, ["the result"], found.to(expected.dtype), expected, factor=8)
    return plans


def _simulate_backward(subject: Subject, sample: Sample, book: RuleBook, ranks: int) -> None:
    assert subject.op.backward
    backward, results = subject.op.backward, subject.call(sample)
    sources = {"input": [*sample.values()], "output": results, "output_grad": cotangents(results)}
    given = {
        each.name: sources[origin.of][origin.index] if origin.of in sources else each.default
        for each, origin in backward.sources
    }
    _simulate(subject, backward.op, given, book, ranks)


def _holds(subject: Subject, line: FromAxes) -> bool | None:
    """Return whether the op and its backward are right by this line. None if nothing was split."""
    op, book = subject.op, subject.book
    book = replace(book, lines={**book.lines, op.forms[0].torch_name: line})
    below = op.backward and book.lines[op.backward.op.forms[0].torch_name]
    plans: list[Plan] = []
    try:
        for sample, ranks in product(subject.samples, _RANKS_FOR_ADVICE):
            plans += _simulate(subject, op, sample, book, ranks)
            if isinstance(below, GradientOf):
                _simulate_backward(subject, sample, book, ranks)
    except MismatchError:
        return False
    specs = (spec for plan in plans for each in plan.inputs for spec in specs_in(each))
    dims = (pair for spec in specs for pair in zip(spec.shape, spec.sharding, strict=True))
    return any(size > 1 and mesh_dims for size, mesh_dims in dims) or None


def _advice(subject: Subject, line: FromAxes) -> Iterator[str]:
    """Try each axis that the spec leaves in doubt."""
    bindings: dict[str, BoundAxes] = {}
    for sample in subject.samples:
        specs, names = _by_schema(subject.op, next(_arrangements(sample, subject.dtype)))
        bound = line.bind(specs, names)
        bindings = dict.fromkeys((axis for axis, _ in doubts(line, bound)), bound) | bindings
    for axis, bound in sorted(bindings.items()):
        trials = {each: _holds(subject, each) for each in declarations(line, bound, axis)}
        if found := next(filter(trials.get, trials), None):
            added = {key: getattr(found, key)[len(getattr(line, key)) :] for key in _KEYS}
            keys = " and ".join(
                f"`{k} : {', '.join(names)}`" for k, names in added.items() if names
            )
            yield f"axis `{axis}` was safe to split in every sample: add {keys}"
        elif False in trials.values():
            yield f"axis `{axis}` is not safe to split: add `replicate : {axis}`"


def check(subject: Subject) -> str:
    """Return advice. A backward op is tried too if it names a rule, or `split` speaks for it."""
    op, book, count = subject.op, subject.book, 0
    line = book.lines[op.forms[0].torch_name]
    below = op.backward and book.lines[op.backward.op.forms[0].torch_name]
    has_split = any(isinstance(each, FromAxes) and each.split for each in (line, below))
    for sample in subject.samples:
        subject.case = Case(sample)
        count += len(_simulate(subject, op, sample, book, _RANKS))
        if isinstance(below, Named) or (has_split and isinstance(below, FromAxes | GradientOf)):
            _simulate_backward(subject, sample, book, _RANKS)
    if not count:
        raise UntestedError("its rule gives no plan")
    return "\n".join(_advice(subject, line)) if isinstance(line, FromAxes) and not op.views else ""
