"""Applies an op's line of `_spmd.py` to the layouts of one call."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from opwright.runtime.building import native
from opwright.runtime.registry.loaded import LoadedOp
from opwright.spmd.engine import propagate
from opwright.spmd.from_formula import FormulaCall, Forward, FromFormula, Split, cheapest_split
from opwright.spmd.registration import FromAxes, GradientOf, Replicated, RuleBook
from opwright.spmd.specs import MeshDims, Plan, TensorSpec

#: A call's arguments by name, with a TensorSpec for each tensor.
Described = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Plans:
    #: None if the op runs replicated.
    running: Plan | None = None
    #: Another by which the results are then placed.
    final: Plan | None = None
    split: Split | None = None


class PlanChooser:
    """`tensors` has the names of the op's tensor arguments."""

    def __init__(self, label: str, entry: LoadedOp, book: RuleBook, tensors: Sequence[str]) -> None:
        self._label, self._entry, self._book, self._tensors = label, entry, book, tensors
        self._warned: set[str] = set()

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"{self._label} {message}", stacklevel=3)

    def without_rule(self) -> Plans:
        if self._book.lines[self._entry.name] != Replicated(asked=True):
            cause = "has no sharding rule, so every rank runs it on the whole tensors"
            self._warn_once(f"{cause}. Give its `infer_meta` an `spmd_rule`.")
        return Plans()

    def _propagate(
        self, named: Described, mesh: MeshDims, *, differentiable: bool, trusting: bool
    ) -> Plan | None:
        tensors = self._tensors
        numbers = [
            i
            for i, name in enumerate(tensors)
            if not isinstance(named[name], TensorSpec | list | None)
        ]
        named = {**named, **{tensors[index]: TensorSpec((), ()) for index in numbers}}
        try:
            if not (rule := self._book.rule(self._entry.name, named, tensors, trusting=trusting)):
                return None
            linear = [each for each in rule.linear if set(each).isdisjoint(numbers)]
            inputs = [named[name] for name in tensors]
            plan = propagate(
                replace(rule, linear=linear), mesh, inputs, differentiable=differentiable
            )
        except ValueError as error:
            raise RuntimeError(
                f"the sharding rule of {self._label} does not fit: {error}"
            ) from None
        return replace(plan, inputs=[x for i, x in enumerate(plan.inputs) if i not in numbers])

    def by_rule(
        self, named: Described, results: Sequence[Any], mesh: MeshDims, *, differentiable: bool
    ) -> Plans:
        """`results` are those of the call on meta tensors."""
        line = self._book.lines[self._entry.name]
        plan_for = partial(self._propagate, named, mesh, differentiable=differentiable)
        # torch's own view ops make a view, and they are right on any shards.
        if not (plan := plan_for(trusting=bool(self._entry.op.views))):
            return self.without_rule()
        may_differ = isinstance(line, FromAxes | GradientOf)
        trusting = plan_for(trusting=True) if may_differ else None
        plans = Plans(plan) if trusting in (plan, None) else Plans(plan, trusting)
        if plans.final:
            for message in self._book.advice(self._entry.name, named, self._tensors, plans.final):
                self._warn_once(message)
        if isinstance(line, GradientOf) and self._book.is_formula(line.op):
            # The gradient of a broadcast input may have the result's shape. Autograd sums it.
            pairs = zip(plan.outputs, results, strict=True)
            if any(spec and x is not None and spec.shape != x.shape for spec, x in pairs):
                return Plans()
        return plans

    def by_formula(
        self,
        line: FromFormula,
        named: Described,
        metas: Sequence[Any],
        mesh: MeshDims,
        forward: Forward,
    ) -> Plans:
        """`metas` has the arguments, with a meta tensor for each tensor."""
        dtype = native.runtime().kernel_dtype(self._entry.handle, *metas)
        given = dict(zip(named, metas, strict=True))
        call = FormulaCall(
            line,
            line.bind(named, self._tensors),
            mesh,
            [named[name] for name in self._tensors],
            [getattr(given[name], "itemsize", 0) for name in self._tensors],
            "floating" if dtype.is_floating_point else "bool" if dtype == torch.bool else "integer",
            metas[-1] if self._entry.op.output_mask else -1,
            forward,
        )
        split = cheapest_split(call)
        return Plans(split.plan, split=split)
