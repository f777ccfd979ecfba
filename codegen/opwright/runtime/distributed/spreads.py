"""Works out, once for each combination of layouts and attributes, how a call is spread."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from opwright.base.types import Family
from opwright.runtime.adapters import torch_internals
from opwright.runtime.adapters.compiler_internals import tag_compile_caches_by_rank
from opwright.runtime.building import native
from opwright.runtime.calling.values import map_tensors
from opwright.runtime.distributed import adapter
from opwright.runtime.distributed.adapter import Layout
from opwright.runtime.distributed.moving import may_lose_nan, placements_of, spec_of
from opwright.runtime.distributed.plans import Described, PlanChooser, Plans
from opwright.runtime.registry.loaded import LoadedOp
from opwright.spmd.from_formula import Forward, FromFormula, Split
from opwright.spmd.registration import LocalOnly, Replicated, RuleBook
from opwright.spmd.specs import Plan, TensorSpec

_MOST_PLANS = 4096
_NONE = Forward()


def leaves(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else [value]


def local_part(tensor: Tensor) -> Tensor:
    return adapter.local_of(tensor) if isinstance(tensor, DTensor) else tensor


def check_writes(entry: LoadedOp, arguments: Sequence[Any]) -> None:
    """Raise if the op's writes overlap, for a call whose kernel will not see these very tensors."""
    native.runtime().check_writes(entry.handle, *map_tensors(local_part, list(arguments)))


@dataclass(frozen=True, slots=True)
class Spread:
    """Tensors go in the order of the arguments, and then of a list's items."""

    mesh: DeviceMesh
    inputs: Sequence[Layout]
    #: Whether any input differs from its layout in `inputs`.
    moves: bool
    #: None if the op runs replicated, and its results are whatever they are.
    outputs: Sequence[Layout] | None
    #: The attributes that this rank passes in place of the call's, by position.
    attributes: Mapping[int, Any]
    #: Where the results then go: if the op ran on more of an axis than their placements show, or if
    #: one is a Partial maximum or minimum of floats.
    final: Sequence[Layout] | None = None
    #: For a tensor formula.
    split: Split | None = None
    #: `outputs` again, with a list for each output.
    grouped: Sequence[Sequence[Layout]] = ()


def _key(value: Any) -> Any:
    if isinstance(value, DTensor):
        return adapter.layout_of(value)
    if isinstance(value, list):
        return tuple(map(_key, value))
    return (value.shape, value.dtype) if isinstance(value, Tensor) else (type(value), value)


def _on_meta(tensor: Tensor, *, keeps_strides: bool = True) -> Tensor:
    shape = list(map(int, tensor.shape))
    if keeps_strides:
        return torch.empty_strided(
            shape, list(map(int, tensor.stride())), dtype=tensor.dtype, device="meta"
        )
    return torch.empty(shape, dtype=tensor.dtype, device="meta")


def _without_partial_extremes(layout: Layout) -> Layout:
    """Whoever reduced such a result later might drop a NaN, so Opwright reduces it at once."""
    dtype = adapter.dtype_of(layout)
    placements = [Replicate() if may_lose_nan(each, dtype) else each for each in layout.placements]
    return adapter.changed(layout, placements)


class SpreadPlanner:
    """`function` runs the op out of place."""

    def __init__(
        self, namespace: str, entry: LoadedOp, book: RuleBook, function: Callable[..., Any]
    ) -> None:
        self.label = f"{namespace}::{list(entry.forms)[bool(entry.op.mutates)]}"
        self._line = book.lines[entry.name]
        self._entry, self._function = entry, function
        types = torch_internals.argument_types(entry.forms[entry.name][0])
        self._names = list(types)
        tensors = [name for name, type_ in types.items() if type_.family is Family.TENSOR]
        self._chooser = PlanChooser(self.label, entry, book, tensors)
        self._known: dict[Any, Spread] = {}

    def _mesh_of(self, tensors: Sequence[Tensor]) -> DeviceMesh:
        first, *others = (each.device_mesh for each in tensors if isinstance(each, DTensor))
        if any(other != first for other in others):
            raise RuntimeError(f"{self.label} cannot take DTensors on different meshes")
        return first

    def _described(self, arguments: Sequence[Any], results: Sequence[Tensor]) -> Described:
        def described(tensor: Tensor) -> TensorSpec:
            placements = tensor.placements if isinstance(tensor, DTensor) else ()
            # Integers wrap, so their parts do not add up once they are converted.
            is_exact = (
                tensor.is_floating_point()
                or tensor.is_complex()
                or all(r.dtype == tensor.dtype for r in results)
            )
            return spec_of(tensor.shape, placements, keeps_partial=is_exact)

        return dict(zip(self._names, map_tensors(described, list(arguments)), strict=True))

    def _plans(
        self, arguments: Sequence[Any], mesh: DeviceMesh, differentiable: bool, forward: Forward
    ) -> Plans:
        if isinstance(self._line, Replicated):
            return self._chooser.without_rule()
        results = self._results(arguments, _on_meta)
        named = self._described(arguments, [each for each in leaves(results) if each is not None])
        shape = tuple(mesh.shape)
        if not isinstance(self._line, FromFormula):
            return self._chooser.by_rule(named, results, shape, differentiable=differentiable)
        with torch_internals.outside_tracing():
            metas = map_tensors(_on_meta, list(arguments))
        return self._chooser.by_formula(self._line, named, metas, shape, forward)

    def _results(self, arguments: Sequence[Any], stand_in: Callable[[Tensor], Tensor]) -> list[Any]:
        """On meta tensors of the whole shapes. A bad call raises here, alike on every rank."""
        with torch_internals.outside_tracing(), torch.no_grad():
            results = self._function(*(map_tensors(stand_in, each) for each in arguments))
        return list(results) if isinstance(results, tuple) else [results]

    def check_writes(self, arguments: Sequence[Any]) -> None:
        if self._entry.op.mutates:
            check_writes(self._entry, arguments)

    def aliased(self, arguments: Sequence[Any]) -> list[bool]:
        """Return, for each tensor, whether a result would share its memory on one device."""
        with torch_internals.outside_tracing():
            metas = [_on_meta(each) for each in leaves(arguments) if isinstance(each, Tensor)]
        remaining = iter(metas)
        results = leaves(self._results(arguments, lambda _: next(remaining)))
        shared = {adapter.memory_of(each) for each in results if each is not None}
        return [adapter.memory_of(each) in shared for each in metas]

    def _outputs(
        self, plan: Plan, results: Sequence[Any], mesh: DeviceMesh
    ) -> Iterator[list[Layout]]:
        for index, result in enumerate(results):
            tensors = [each for each in leaves([result]) if each is not None]
            planned = plan.outputs[index] if index < len(plan.outputs) else None
            specs = planned if isinstance(planned, list) else [planned] * len(tensors)
            if tensors and [each and len(each.shape) for each in specs] != [
                each.dim() for each in tensors
            ]:
                raise RuntimeError(f"the sharding rule of {self.label} does not fit output {index}")
            yield [
                adapter.make_layout(mesh, placements_of(spec, mesh.ndim), tensor)
                for spec, tensor in zip(specs, tensors, strict=False)
            ]

    def _attributes(self, plan: Plan, mesh: DeviceMesh) -> dict[int, Any]:
        place = mesh.get_coordinate()
        local = plan.local_attrs(place) if place is not None else {}
        names = self._line.arguments if isinstance(self._line, FromFormula) else self._names
        if absent := sorted(local.keys() - set(names)):
            raise RuntimeError(
                f"the sharding rule of {self.label} sets `{absent[0]}`, which the op lacks"
            )
        return {names.index(name): value for name, value in local.items()}

    def _spread(self, arguments: Sequence[Any], differentiable: bool, forward: Forward) -> Spread:
        if isinstance(self._line, LocalOnly):
            raise TypeError(
                f"{self.label} is a collective, and takes each rank's own tensor. "
                "Call `redistribute` on a DTensor, or pass its `to_local()`."
            )
        tensors = [each for each in leaves(arguments) if isinstance(each, Tensor)]
        mesh = self._mesh_of(tensors)
        # A traced call holds this rank's place, so ranks that share a disk must not share graphs.
        tag_compile_caches_by_rank()
        plans = self._plans(arguments, mesh, differentiable, forward)
        plan = plans.running
        specs = [each for each in leaves(plan.inputs) if each] if plan else [None] * len(tensors)
        wanted: list[Sequence[Placement]] = [placements_of(spec, mesh.ndim) for spec in specs]
        stays = [
            getattr(each, "placements", None) == to
            for each, to in zip(tensors, wanted, strict=True)
        ]
        with torch_internals.outside_tracing():
            metas = [
                _on_meta(each, keeps_strides=keeps)
                for each, keeps in zip(tensors, stays, strict=True)
            ]
        inputs = [
            adapter.make_layout(mesh, to, meta) for to, meta in zip(wanted, metas, strict=True)
        ]
        if plan is None:
            return Spread(mesh, inputs, not all(stays), None, {})
        remaining = iter(metas)
        results = self._results(arguments, lambda _: next(remaining))
        grouped = list(self._outputs(plan, results, mesh))
        outputs = list(leaves(grouped))
        placed = leaves([*self._outputs(plans.final, results, mesh)]) if plans.final else outputs
        final = list(map(_without_partial_extremes, placed))
        moves_on = [each.placements for each in final] != [each.placements for each in outputs]
        return Spread(
            mesh,
            inputs,
            not all(stays),
            outputs,
            self._attributes(plan, mesh),
            final if plans.final or moves_on else None,
            plans.split,
            grouped,
        )

    def spread(
        self, arguments: Sequence[Any], *, differentiable: bool = False, forward: Forward = _NONE
    ) -> Spread:
        """`differentiable` says that autograd will work on the local tensors."""
        key = (differentiable, forward is not _NONE and forward, *map(_key, arguments))
        try:
            return self._known[key]
        except TypeError:  # symbolic sizes
            return self._spread(arguments, differentiable, forward)
        except KeyError:
            pass
        if len(self._known) >= _MOST_PLANS:
            self._known.clear()
        return self._known.setdefault(key, self._spread(arguments, differentiable, forward))
