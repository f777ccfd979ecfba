"""Runs a formula over lists on DTensors."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from opwright.runtime.calling.python_modules import Function
from opwright.runtime.calling.values import map_tensors, tensors_in
from opwright.runtime.distributed import adapter
from opwright.runtime.distributed.spreads import check_writes, local_part
from opwright.runtime.registry.copying import Targets, as_results, new_outputs, positions_of
from opwright.runtime.registry.loaded import LoadedOp


def _model(values: Sequence[Any]) -> DTensor | None:
    """The tensor of one position whose placements its results get."""
    return next((each for each in values if isinstance(each, DTensor) and each.dim()), None)


def _lines_up(values: Sequence[Any]) -> bool:
    """Whether an elementwise formula can take each rank's parts of these as they are."""
    tensors = tensors_in(values)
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


def _wrapped_like(local: Tensor, values: Sequence[Any]) -> Tensor:
    model = _model(values)
    return local if model is None else adapter.wrap(local, adapter.layout_of(model))


@dataclass(frozen=True, slots=True)
class DistributedLists:
    """One form of the op. `item` is the form that it applies to each position."""

    entry: LoadedOp
    function: Function
    item: Function
    #: Of the outputs that `function` returns, and of those that `item` does.
    targets: Targets
    item_targets: Targets
    is_elementwise: bool
    #: The positions of the arguments that this form writes.
    written: Collection[int]

    def _separated(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Copy what is read from memory that is written, as an earlier position may change it."""
        if not self.written:
            return arguments
        check_writes(self.entry, arguments)
        targets = tensors_in([arguments[at] for at in self.written])
        memory = {adapter.memory_of(local_part(each)) for each in targets}

        def kept(tensor: Tensor) -> Tensor:
            return tensor.clone() if adapter.memory_of(local_part(tensor)) in memory else tensor

        return [x if at in self.written else map_tensors(kept, x) for at, x in enumerate(arguments)]

    def run(self, arguments: Sequence[Any]) -> Any:
        lists = [each for each in arguments if isinstance(each, list) and each]
        positions = positions_of(arguments)
        is_ragged = any(len(each) != len(positions) for each in lists)  # which `function` reports
        if is_ragged or (self.is_elementwise and all(map(_lines_up, positions))):
            found = self.function(*map_tensors(local_part, list(arguments)))
            new = [[*map(_wrapped_like, x, positions)] for x in new_outputs(found, self.targets)]
        else:
            separated = positions_of(self._separated(arguments))
            rows = [new_outputs(self.item(*each), self.item_targets) for each in separated]
            new = [[row[index] for row in rows] for index in range(self.item_targets.count(None))]
        return as_results(new, self.targets, arguments)
