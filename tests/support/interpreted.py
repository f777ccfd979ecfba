"""Runs a tensor formula on the interpreter: whole, or in stages on two ranks.

A tensor has one dim for each axis here, and `...` is one axis.
"""

import math
import operator
from functools import cache, reduce
from itertools import product

import torch

from opwright.compiler.ir import ieee
from opwright.compiler.ir.expr import Kind
from opwright.compiler.loops.interpreter import Operands, interpret
from opwright.compiler.loops.nesting import nestings_of
from opwright.compiler.loops.schedule import schedule_of
from opwright.runtime.distributed.merging import carries
from opwright.spmd.stages import AllReduce, steps_of
from support import float4

MERGES = {"max": ieee.maximum, "min": ieee.minimum, "product": operator.mul}


def positions(axes, sizes):
    return product(*(range(sizes[axis]) for axis in axes))


def array_of(x, axes, sizes):
    return dict(zip(positions(axes, sizes), x.flatten().tolist(), strict=True))


def rounded(value, dtype):
    if dtype == "float4_e2m1fn":
        return _from_bits(_bits_of(value, dtype), dtype)
    own = torch.float64 if isinstance(value, float) else torch.int64
    return torch.tensor(value, dtype=own).to(getattr(torch, dtype)).item()


def _integers(dtype):
    return getattr(torch, f"int{8 * getattr(torch, dtype).itemsize}")


def _bits_of(value, dtype):
    x = torch.tensor(value, dtype=torch.float64)
    is_nibble = dtype == "float4_e2m1fn"
    return (
        float4.codes(x) if is_nibble else x.to(getattr(torch, dtype)).view(_integers(dtype))
    ).item()


def _from_bits(bits, dtype):
    if dtype == "float4_e2m1fn":
        return float4.values(torch.tensor(bits & 15)).item()
    return torch.tensor(bits).to(_integers(dtype)).view(getattr(torch, dtype)).item()


def operands(sizes, arguments, wanted):
    return Operands(sizes, arguments, wanted, rounded, _bits_of, _from_bits)


def _with_one_axis(planner, frame, sizes, arguments, wanted):
    """Run loops that walk the two factors of a dim as one axis."""
    factors = planner.schedule.nesting.factors
    sizes = {**sizes, factors.whole: sizes[factors.outer] * sizes[factors.inner]}

    def keys(axes):
        return dict(
            zip(positions(axes, sizes), positions(factors.merged(axes), sizes), strict=True)
        )

    given = {
        name: {whole: arguments[name][at] for at, whole in keys(axes).items()}
        for name, axes in frame.inputs.items()
        if arguments[name]
    }
    found = interpret(planner, operands(sizes, arguments | given, wanted))
    return {
        name: {at: found[name][whole] for at, whole in keys(frame.outputs[name]).items()}
        for name in wanted
    }


class Interpreted:
    """`planner` is that of a device. With `rng`, each op gets one of its nestings for the CPU."""

    def __init__(self, planner, rng=None):
        self._planner, self._rng, self._ops = planner, rng, {}
        self._planned = cache(self._plan)

    def _plan(self, name):
        op = self._ops[name]
        nestings = nestings_of(op.formula, "cpu" if self._rng else "cuda")
        nesting = self._rng.choice(nestings) if self._rng else nestings[0]
        schedule = schedule_of(op.formula, Kind.FLOATING, nesting)
        return self._planner(schedule, has_mask=bool(op.output_mask))

    def run(self, op, sizes, arguments, wanted):
        self._ops[op.name] = op
        planner = self._planned(op.name)
        nesting = planner.schedule.nesting
        if sizes.get(nesting.short, 0) < nesting.least:  # no call would pick it
            planner = self._planner(schedule_of(op.formula, Kind.FLOATING), has_mask=True)
        if planner.schedule.nesting.factors:
            return _with_one_axis(planner, op.formula.frame, sizes, arguments, wanted)
        return interpret(planner, operands(sizes, arguments, wanted))


def _carries(values, ranks, rank):
    keys, gathered = [sorted(ranks[0][value.name]) for value in values], []
    for value, own in zip(values, keys, strict=True):
        parts = [[each[value.name][at] for at in own] for each in ranks]
        gathered.append(torch.tensor(parts, dtype=torch.float64 if value.is_float else torch.int64))
    found = zip(values, keys, carries(values, gathered, rank), strict=True)
    return {value.name: dict(zip(own, x.tolist(), strict=True)) for value, own, x in found}


class TwoRanks:
    """Rank 0 has the positions before `cut` along `axis`, and rank 1 the others."""

    def __init__(self, interpreted, sizes, axis, cut):
        self._interpreted, self._sizes, self._axis = interpreted, sizes, axis
        self._ranges = range(cut), range(cut, sizes[axis])

    def _shard(self, array, axes, own):
        if array is None or self._axis not in axes:
            return array
        dim = axes.index(self._axis)
        return {
            (*at[:dim], at[dim] - own.start, *at[dim + 1 :]): value
            for at, value in array.items()
            if at[dim] in own
        }

    def _fact(self, fact, axis, rank):
        is_sharded = axis == self._axis
        start = self._ranges[rank].start * is_sharded
        facts = {"start": start, "size": self._sizes[axis], "is_first": not (is_sharded and rank)}
        return (facts | {"run": 1, "gap": 0, "inner_run": 1, "inner_gap": 0})[fact]

    def _merged(self, value, parts):
        if value.merge == "mean":
            whole = self._sizes[self._axis]
            parts = [
                {at: x * len(own) / whole if own else 0.0 for at, x in part.items()}
                for part, own in zip(parts, self._ranges, strict=True)
            ]
        merge = MERGES.get(value.merge, operator.add)
        return {at: reduce(merge, (part[at] for part in parts)) for at in parts[0]}

    def _best(self, value, ranks):
        name, along = value.ranked
        dim, found = value.axes.index(along), {value.name: {}, name: {}}
        for at in ranks[0][name]:
            row = [(*at[:dim], n, *at[dim + 1 :]) for n in range(self._sizes[along])]
            offers = [(own[name][each], own[value.name][each]) for own in ranks for each in row]
            offers.sort(key=lambda offer: (-offer[0], offer[1]))
            found[name][at], found[value.name][at] = offers[at[dim]]
        return found

    def _joined(self, parts, axes, *, is_partial):
        if is_partial:
            return {at: sum(part[at] for part in parts) for at in parts[0]}
        if self._axis not in axes:
            assert repr(sorted(parts[0].items())) == repr(sorted(parts[1].items()))
            return parts[0]
        dim = axes.index(self._axis)
        return {
            (*at[:dim], at[dim] + own.start, *at[dim + 1 :]): value
            for part, own in zip(parts, self._ranges, strict=True)
            for at, value in part.items()
        }

    def _on_each(self, op, ranks, wanted):
        return [
            self._interpreted.run(op, {**self._sizes, self._axis: len(own)}, given, wanted)
            for given, own in zip(ranks, self._ranges, strict=True)
        ]

    def run(self, op, staging, stage_ops, arguments):
        frame = op.formula.frame
        ranks = [
            arguments
            | {name: self._shard(arguments[name], axes, own) for name, axes in frame.inputs.items()}
            | ({self._axis: len(own)} if self._axis in arguments else {})
            for own in self._ranges
        ]
        results = [] if staging.stages else self._on_each(op, ranks, frame.outputs)
        for step in steps_of(staging, {self._axis: (0,)}, -1, ()):
            if isinstance(step, AllReduce) and step.reduction == "carry":
                ranks = [each | _carries(step.values, ranks, at) for at, each in enumerate(ranks)]
                continue
            if isinstance(step, AllReduce):
                for value in step.values:
                    parts = [each[value.name] for each in ranks]
                    merged = (
                        self._best(value, ranks)
                        if value.ranked
                        else {value.name: self._merged(value, parts)}
                    )
                    ranks = [each | merged for each in ranks]
                continue
            stage = stage_ops[step.stage.op]
            facts = stage.arguments[len(stage.arguments) - len(staging.facts) :]
            for rank, given in enumerate(ranks):
                given.update((name, given.get(name)) for name in step.takes)
                for argument, fact in zip(facts, staging.facts, strict=True):
                    given[argument.name] = self._fact(*fact, rank)
            wanted = [each.name for at, each in enumerate(stage.outputs) if step.mask >> at & 1]
            results = self._on_each(stage, ranks, wanted)
            for given, own in zip(ranks, results, strict=True):
                given.update((name, own[name]) for name in wanted)
        return {
            name: self._joined(
                [each[name] for each in results], axes, is_partial=self._axis in result.partial
            )
            for (name, axes), result in zip(frame.outputs.items(), staging.results, strict=True)
        }


def assert_agree(found, expected):
    """Both map the names of outputs to arrays."""
    for name, array in expected.items():
        assert found[name].keys() == array.keys(), name
        tolerance = 1e-10 * (1 + max(map(abs, array.values()), default=0))
        for at, value in array.items():
            assert math.isclose(found[name][at], value, rel_tol=0, abs_tol=tolerance), (name, at)
