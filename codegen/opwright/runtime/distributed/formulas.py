"""Runs a tensor formula on DTensors, in stages if an axis that it reduces or indexes is sharded."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from opwright.runtime.adapters import torch_internals
from opwright.runtime.calling.python_modules import Function
from opwright.runtime.distributed.dispatch import DistributedOp
from opwright.runtime.distributed.merging import merge_best, merged, weighted
from opwright.runtime.distributed.spreads import Spread, SpreadPlanner
from opwright.runtime.own_ops.index_check import check_now
from opwright.spmd.call import Forward
from opwright.spmd.from_formula import Split
from opwright.spmd.stages import AllReduce


@dataclass(frozen=True, slots=True)
class _Handover:
    """What a call leaves on its autograd node, so that its backward need not merge it again."""

    forward: Forward = field(default_factory=Forward)
    values: Mapping[str, Tensor] = field(default_factory=dict)


class _State(threading.local):
    is_recording = False
    handover: _Handover | None = None


_state = _State()


class DistributedFormula(DistributedOp):
    """`ops` has the package's ops, and `name` is the one under which a backward finds its node."""

    def __init__(
        self, planner: SpreadPlanner, ops: Mapping[str, Function], name: str, backward: str
    ) -> None:
        super().__init__(planner, ops[name], None, is_view=False)
        self._ops, self._name, self._backward = ops, name, backward

    def _check_indices(self, split: Split, outputs: Sequence[Tensor]) -> None:
        pairs = zip(split.staging.checks, outputs[::2], outputs[1::2], strict=True)
        for check, is_wrong, position in pairs:
            subject = f"{self._planner.label}: {check.subject}"
            check_now(is_wrong, position, subject, check.axis, split.size(check.axis))

    def _run_stages(
        self, split: Split, spread: Spread, arguments: Sequence[Any], values: dict[str, Tensor]
    ) -> Any:
        """`values` starts with what the forward has left, and gains what each stage gives."""
        staging, place = split.staging, spread.mesh.get_coordinate() or [0] * spread.mesh.ndim
        facts = [split.fact(*each, place) for each in staging.facts]
        count = len(staging.results)
        for step in split.steps:
            if isinstance(step, AllReduce) and step.reduction == "best":
                merge_best(step, values, spread.mesh)
                continue
            if isinstance(step, AllReduce):
                names = [value.name for value in step.values]
                parts = merged(step, [values[name] for name in names], spread.mesh)
                values.update(zip(names, parts, strict=True))
                continue
            has_mask = (len(step.stage.gives) or count + 2 * len(staging.checks)) > 1
            given = (*arguments, *map(values.get, step.takes), *facts, *[step.mask] * has_mask)
            returned = self._ops[step.stage.op](*given)
            outputs = returned if has_mask else (returned,)
            for index, value in enumerate(step.stage.gives):
                if step.mask >> index & 1:
                    part, is_mean = outputs[index], value.merge == "mean"
                    values[value.name] = (
                        weighted(part, split.share(value, place)) if is_mean else part
                    )
        self._check_indices(split, outputs[count:])
        return tuple(outputs[:count]) if count > 1 else outputs[0]

    def run(self, arguments: Sequence[Any]) -> Any:
        node = torch_internals.running_node()
        given = (node and node.metadata.get(("opwright", self._name))) or _Handover()
        spread = self._planner.spread(arguments, forward=given.forward)
        split, local = spread.split, self._locals(arguments, spread)
        assert split
        values = {name: given.values[name] for name in split.known}
        if split.staging.stages:
            results = self._run_stages(split, spread, local[: split.argument_count], values)
        else:
            results = self._function(*local)
        if _state.handover:
            forward = Forward(tuple(split.sharding.items()), frozenset(values))
            _state.handover = _Handover(forward, values)
        return self._wrapped(results, spread)

    def run_and_hand_over(self, *arguments: Any) -> Any:
        """Above autograd. NotImplemented lets the call that this makes go on to be recorded."""
        if _state.is_recording or not any(isinstance(each, DTensor) for each in arguments):
            _state.is_recording = False
            return NotImplemented
        _state.is_recording, _state.handover = True, _Handover()
        try:
            results = self._function(*arguments)
            handover = _state.handover
        finally:
            _state.is_recording, _state.handover = False, None
        for result in results if isinstance(results, tuple) else [results]:
            if result is not None and result.grad_fn:
                result.grad_fn.metadata["opwright", self._backward] = handover
        return results
