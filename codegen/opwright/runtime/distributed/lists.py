"""Runs a formula over lists on DTensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from opwright.runtime.distributed import adapter
from opwright.runtime.distributed.dispatch import Targets
from opwright.runtime.distributed.spreads import map_tensors
from opwright.runtime.python_modules import Function


def _model(values: Sequence[Any]) -> DTensor | None:
    """The tensor of one position whose placements its results get."""
    return next((each for each in values if isinstance(each, DTensor) and each.dim()), None)


def _lines_up(values: Sequence[Any]) -> bool:
    """Whether an elementwise formula can take each rank's parts of these as they are."""
    tensors = [each for each in values if isinstance(each, Tensor)]
    model = _model(tensors)
    if model is None:
        return not any(isinstance(each, DTensor) for each in tensors)

    def fits(tensor: Tensor) -> bool:
        if not isinstance(tensor, DTensor):
            return not tensor.dim()
        if tensor.dim() == 0:
            return all(each.is_replicate() for each in tensor.placements)
        own = tensor.device_mesh, tensor.placements, tensor.shape
        return own == (model.device_mesh, model.placements, model.shape)

    return not any(each.is_partial() for each in model.placements) and all(map(fits, tensors))


def _local(tensor: Tensor) -> Tensor:
    return adapter.local_of(tensor) if isinstance(tensor, DTensor) else tensor


def _wrapped_like(local: Tensor, values: Sequence[Any]) -> Tensor:
    model = _model(values)
    return local if model is None else adapter.wrap(local, adapter.layout_of(model))


@dataclass(frozen=True, slots=True)
class DistributedLists:
    """One form of the op. `item` is the form that it applies to each position."""

    function: Function
    item: Function
    #: Of the outputs that `function` returns, and of those that `item` does.
    targets: Targets
    item_targets: Targets
    is_elementwise: bool

    def run(self, arguments: Sequence[Any]) -> Any:
        lists = [each for each in arguments if isinstance(each, list) and each]
        positions = [
            [(each[at] if each else None) if isinstance(each, list) else each for each in arguments]
            for at in range(min(map(len, lists), default=0))
        ]
        is_ragged = any(len(each) != len(positions) for each in lists)  # which `function` reports
        if is_ragged or (self.is_elementwise and all(map(_lines_up, positions))):
            found = self.function(*map_tensors(_local, list(arguments)))
            given = zip(found if len(self.targets) > 1 else [found], self.targets, strict=False)
            new = [list(map(_wrapped_like, each, positions)) for each, at in given if at is None]
        else:
            rows = [self.item(*each) for each in positions]
            rows = rows if len(self.item_targets) > 1 else [[each] for each in rows]
            outputs = (i for i, at in enumerate(self.item_targets) if at is None)
            new = [[row[output] for row in rows] for output in outputs]
        results = tuple(new.pop(0) if at is None else arguments[at] for at in self.targets)
        return results if len(results) > 1 else next(iter(results), None)
