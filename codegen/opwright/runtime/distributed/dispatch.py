"""Runs one op on DTensors: reshards its inputs, calls it on this rank's parts, and wraps those."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from opwright.runtime.calling.python_modules import Function
from opwright.runtime.calling.values import map_tensors, tensors_in
from opwright.runtime.distributed import adapter, gathered
from opwright.runtime.distributed.adapter import Layout
from opwright.runtime.distributed.boundary import Boundary, enter, leave
from opwright.runtime.distributed.moving import local_in, reshard
from opwright.runtime.distributed.spreads import Spread, SpreadPlanner, leaves, map_with
from opwright.runtime.registry.copying import Targets, as_results, listed, new_outputs

_state = threading.local()


def _replicated(tensor: Tensor, spread: Spread) -> Layout:
    return adapter.make_layout(spread.mesh, [Replicate()] * spread.mesh.ndim, tensor)


def _split_dims(*layouts: Layout) -> set[int]:
    return {
        i
        for each in layouts
        for i, placement in enumerate(each.placements)
        if not placement.is_replicate()
    }


class DistributedOp:
    """An op with `invoke` passes its DTensors to that function as they are."""

    def __init__(
        self, planner: SpreadPlanner, function: Function, invoke: Function | None, *, is_view: bool
    ) -> None:
        self._invoke = invoke
        self._planner = planner
        self._function = function
        self._is_view = is_view

    def _as_dtensor(self, tensor: Tensor, spread: Spread) -> DTensor:
        if isinstance(tensor, DTensor):
            return tensor
        if tensor.dim() and not adapter.plain_tensors_are_replicated():
            raise RuntimeError(
                f"{self._planner.label} got mixed Tensor and DTensor arguments; distribute them all"
            )
        return leave(tensor, Boundary(_replicated(tensor, spread), ()))

    def _with_attributes(self, local: Sequence[Any], spread: Spread) -> Sequence[Any]:
        if not spread.attributes:
            return local
        return [spread.attributes.get(index, value) for index, value in enumerate(local)]

    def _locals(self, arguments: Sequence[Any], spread: Spread) -> Sequence[Any]:
        def moved(tensor: Tensor, target: Layout) -> Tensor:
            return local_in(self._as_dtensor(tensor, spread), target.placements)

        if spread.moves:
            return self._with_attributes(map_with(moved, arguments, spread.inputs), spread)
        local = [
            adapter.local_of(x) if isinstance(x, DTensor) else map_tensors(adapter.local_of, x)
            for x in arguments
        ]
        return self._with_attributes(local, spread)

    def _output_layouts(self, results: Any, spread: Spread) -> Sequence[Layout]:
        if spread.outputs is not None:
            return spread.outputs
        return [_replicated(each, spread) for each in tensors_in(results)]

    def _wrapped(self, results: Any, spread: Spread) -> Any:
        def moved(local: Tensor, pair: tuple[Layout, Layout]) -> Tensor:
            return reshard(local, pair[0], pair[1].placements).contiguous()

        layouts = self._output_layouts(results, spread)
        if spread.final:
            results = map_with(moved, results, zip(layouts, spread.final, strict=True))
            layouts = spread.final
        if isinstance(results, Tensor):
            return adapter.wrap(results, layouts[0])
        return map_with(adapter.wrap, results, layouts)

    def _moved(self, tensor: Tensor, layout: Layout, spread: Spread) -> Any:
        """Reshard a tensor, in a way that autograd records."""
        whole, boundary = self._as_dtensor(tensor, spread), Boundary(layout, _split_dims(layout))
        stays = whole.placements == layout.placements
        return whole if stays else leave(enter(whole, boundary), boundary)

    def _makes_view(self, arguments: Sequence[Any]) -> bool:
        """An empty view has nothing to alias, and torch's rule for reshaping it never ends."""
        return self._is_view and all(x.numel() for x in tensors_in(arguments))

    def run(self, arguments: Sequence[Any]) -> Any:
        """Below autograd."""
        if self._invoke:
            return self._invoke(*arguments)
        spread = self._planner.spread(arguments)
        if spread.moves and self._makes_view(arguments):  # inference mode has no autograd
            return self._run_view(arguments, spread)
        return self._wrapped(self._function(*self._locals(arguments, spread)), spread)

    def _writes_locally(self, spread: Spread, arguments: Sequence[Any], targets: Targets) -> bool:
        """Whether each target is already where the op reads it, and where its new value will be."""
        if spread.final or (spread.split and spread.split.staging.stages):
            return False
        read = map_with(lambda _, layout: layout, arguments, spread.inputs)
        for output, at in enumerate(targets):
            if at is None or arguments[at] is None:
                continue
            own = [(each.placements, each.shape) for each in leaves([arguments[at]])]
            for layouts in ([read[at]], *([spread.grouped[output]] if spread.grouped else [])):
                if own != [(each.placements, each.shape) for each in leaves(layouts)]:
                    return False
        return True

    def run_in_place(
        self, form: Function, targets: Targets, returned: Targets, arguments: Sequence[Any]
    ) -> Any:
        """Below autograd. `targets` covers all outputs, and `returned` those of this `form`."""
        written = [at for at in targets if at is not None and arguments[at] is not None]
        tensors = list(leaves([arguments[at] for at in written]))
        if not all(isinstance(each, DTensor) for each in tensors):
            raise RuntimeError(
                f"{self._planner.label} in place cannot write a DTensor to a plain tensor"
            )
        others = [output for output, at in enumerate(targets) if at is None]
        spread = None if self._invoke else self._planner.spread(arguments)
        if spread and self._writes_locally(spread, arguments, targets):
            local, new = new_outputs(form(*self._locals(arguments, spread)), returned), []
            for output, part in zip(others, local, strict=True):
                layouts = spread.grouped[output] if spread.grouped else None
                new.append(self._wrapped(part, replace(spread, outputs=layouts)))
        else:
            self._planner.check_writes(arguments)
            found = self.run(arguments)
            pairs = zip(listed(found, len(targets)), targets, strict=True)
            self._copy(tensors, [*leaves([value for value, at in pairs if at in written])])
            new = new_outputs(found, targets)
        return as_results(new, returned, arguments)

    def _copy(self, targets: Sequence[DTensor], values: Sequence[DTensor]) -> None:
        for target, value in zip(targets, values, strict=True):
            if target.shape != value.shape or not torch.can_cast(value.dtype, target.dtype):
                raise RuntimeError(
                    f"{self._planner.label} in place: a {value.dtype} result of shape "
                    f"{list(value.shape)} does not fit {target.dtype} of {list(target.shape)}"
                )
        for target, value in zip(targets, values, strict=True):
            adapter.local_of(target).copy_(local_in(value, target.placements))

    def _run_view(self, arguments: Sequence[Any], spread: Spread) -> Any:
        """torch tracks aliases only for its own view ops, so they get the resharded DTensors."""
        moved = partial(self._moved, spread=spread)

        def expect_like(result: Any) -> None:
            """The backward of torch's view ops may refuse a gradient that is sharded otherwise."""
            if result.requires_grad:
                layout = adapter.layout_of(result)
                dual = Boundary(layout, _split_dims(layout)).dual
                result.register_hook(
                    lambda grad: grad if grad is None else moved(grad, dual.layout)
                )

        def conforming_to(tensor: Tensor, pair: tuple[Layout, bool]) -> Any:
            layout, is_aliased = pair
            copy = moved(tensor, layout)
            if is_aliased and copy is not tensor and isinstance(tensor, DTensor):
                return gathered.linked(self._planner.label, tensor, copy)
            return copy

        aliased = self._planner.aliased(arguments) if spread.moves else repeat(False)
        conforming = map_with(conforming_to, arguments, zip(spread.inputs, aliased, strict=False))
        _state.passes = True
        try:
            results = self._function(*conforming)
        finally:
            _state.passes = False
        map_tensors(expect_like, results)
        return results

    def run_above_autograd(self, *arguments: Any) -> Any:
        """NotImplemented if the op is to run as it would without DTensors."""
        tensors, passes = tensors_in(arguments), getattr(_state, "passes", False)
        if passes or not any(isinstance(each, DTensor) for each in tensors):
            _state.passes = False
            return NotImplemented
        gathered.refresh(tensors)
        results = self._run_recorded(arguments, tensors)
        adapter.guard_whole_shapes()
        return results

    def _run_recorded(self, arguments: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
        records = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if not (records or self._makes_view(arguments)):
            with torch.no_grad():
                return self.run(arguments)
        spread = self._planner.spread(arguments, differentiable=records)
        if self._makes_view(arguments):
            return self._run_view(arguments, spread)
        split = _split_dims(*spread.inputs, *(spread.outputs or ()))

        def entered(tensor: Tensor, layout: Layout) -> Any:
            return enter(self._as_dtensor(tensor, spread), Boundary(layout, split))

        results = self._function(
            *self._with_attributes(map_with(entered, arguments, spread.inputs), spread)
        )
        layouts = self._output_layouts(results, spread)
        results = map_with(
            lambda local, layout: leave(local, Boundary(layout, split)), results, layouts
        )
        if spread.final:
            return map_with(partial(self._moved, spread=spread), results, spread.final)
        return results
