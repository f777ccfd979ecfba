"""Works out, once for each combination of layouts and attributes, how a call is spread."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from opwright.base.types import Family
from opwright.runtime.adapters import torch_internals
from opwright.runtime.adapters.compiler_internals import tag_compile_caches_by_rank
from opwright.runtime.building import native
from opwright.runtime.calling.values import map_tensors, tensors_in
from opwright.runtime.distributed import adapter
from opwright.runtime.distributed.adapter import Layout
from opwright.runtime.distributed.moving import may_lose_nan, placements_of, spec_of
from opwright.runtime.registry.loaded import LoadedOp
from opwright.spmd.call import Call, Forward
from opwright.spmd.from_formula import FromFormula, Split
from opwright.spmd.planner import Plans, plan_call
from opwright.spmd.registration import GradientOf, LocalOnly, Replicated, RuleBook
from opwright.spmd.specs import Plan, TensorSpec

_MOST_PLANS = 4096
_NONE = Forward()


def leaves(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else [value]


def map_with(function: Callable[[Any, Any], Any], values: Any, extras: Iterable[Any]) -> Any:
    """Call `function` with each tensor among `values`, and with the next of `extras`."""
    remaining = iter(extras)
    return map_tensors(lambda tensor: function(tensor, next(remaining)), values)


def local_part(tensor: Tensor) -> Tensor:
    return adapter.local_of(tensor) if isinstance(tensor, DTensor) else tensor


def check_writes(entry: LoadedOp, arguments: Sequence[Any]) -> None:
    """Raise if the op's writes overlap, for a call whose kernel will not see these very tensors."""
    native.runtime().check_writes(entry.handle, map_tensors(local_part, list(arguments)))


@dataclass(frozen=True, slots=True)
class Spread:
    """How one call runs. The layouts follow the order of the arguments, with lists flattened."""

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


def _on_meta(arguments: Sequence[Any], keep_strides: Iterable[bool] = repeat(True)) -> Any:
    """Return the arguments, with a meta tensor of the whole shape in place of each tensor."""

    def meta(tensor: Tensor, keeps_strides: bool) -> Tensor:
        shape = list(map(int, tensor.shape))
        if not keeps_strides:
            return torch.empty(shape, dtype=tensor.dtype, device="meta")
        strides = list(map(int, tensor.stride()))
        return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")

    with torch_internals.outside_tracing():
        return map_with(meta, list(arguments), keep_strides)


def _without_partial_extremes(layout: Layout) -> Layout:
    """Whoever reduced such a result later might drop a NaN, so Opwright reduces it at once."""
    dtype = adapter.meta_of(layout).dtype
    placements = [Replicate() if may_lose_nan(each, dtype) else each for each in layout.placements]
    return adapter.changed(layout, placements)


class SpreadPlanner:
    """`function` runs the op out of place."""

    def __init__(
        self, namespace: str, entry: LoadedOp, book: RuleBook, function: Callable[..., Any]
    ) -> None:
        self.label = f"{namespace}::{list(entry.forms)[bool(entry.op.mutates)]}"
        self._line = book.lines[entry.name]
        self._entry, self._book, self._function = entry, book, function
        types = torch_internals.argument_types(entry.first)
        self._names = list(types)
        self._tensors = [name for name, type_ in types.items() if type_.family is Family.TENSOR]
        self._known: dict[Any, Spread] = {}
        self._warned: set[str] = set()

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"{self.label} {message}", stacklevel=3)

    def _mesh_of(self, tensors: Sequence[Tensor]) -> DeviceMesh:
        first, *others = (each.device_mesh for each in tensors if isinstance(each, DTensor))
        if any(other != first for other in others):
            raise RuntimeError(f"{self.label} cannot take DTensors on different meshes")
        return first

    def _described(self, arguments: Sequence[Any], results: Sequence[Tensor]) -> dict[str, Any]:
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

    def _with_dtypes(self, call: Call, metas: Sequence[Any]) -> Call:
        """Add what the choice of a tensor formula's stages depends on."""
        dtype = native.runtime().kernel_dtype(self._entry.handle, metas)
        kind = (
            "floating" if dtype.is_floating_point else "bool" if dtype == torch.bool else "integer"
        )
        named = dict(zip(self._names, metas, strict=True))
        itemsizes = [getattr(named[name], "itemsize", 0) for name in self._tensors]
        mask = metas[-1] if self._entry.op.output_mask else -1
        return replace(call, itemsizes=itemsizes, kind=kind, mask=mask)

    def _without_rule(self) -> Plans:
        if self._line != Replicated(asked=True):
            cause = "has no sharding rule, so every rank runs it on the whole tensors"
            self._warn_once(f"{cause}. Give its `infer_meta` an `spmd_rule`.")
        return Plans()

    def _plans(
        self, arguments: Sequence[Any], mesh: DeviceMesh, differentiable: bool, forward: Forward
    ) -> Plans:
        line, name, is_view = self._line, self._entry.name, bool(self._entry.op.views)
        if isinstance(line, Replicated):
            return self._without_rule()
        metas = _on_meta(arguments)
        results = self._results(metas)
        named = self._described(arguments, tensors_in(results))
        call = Call(name, named, self._tensors, tuple(mesh.shape), is_view, differentiable, forward)
        if isinstance(line, FromFormula):
            call = self._with_dtypes(call, metas)
        try:
            plans = plan_call(self._book, call)
        except ValueError as error:
            raise RuntimeError(f"the sharding rule of {self.label} does not fit: {error}") from None
        if plans.running is None:
            return self._without_rule()
        for message in plans.advice:
            self._warn_once(message)
        if isinstance(line, GradientOf) and self._book.is_formula(line.op):
            # The gradient of a broadcast input may have the result's shape. Autograd sums it.
            pairs = zip(plans.running.outputs, results, strict=True)
            if any(spec and x is not None and spec.shape != x.shape for spec, x in pairs):
                return Plans()
        return plans

    def _results(self, metas: Sequence[Any]) -> list[Any]:
        """Run the op on meta tensors of the whole shapes, so a bad call raises on every rank."""
        with torch_internals.outside_tracing(), torch.no_grad():
            results = self._function(*metas)
        return list(results) if isinstance(results, tuple) else [results]

    def check_writes(self, arguments: Sequence[Any]) -> None:
        if self._entry.op.mutates:
            check_writes(self._entry, arguments)

    def aliased(self, arguments: Sequence[Any]) -> list[bool]:
        """Return, for each tensor, whether a result would share its memory on one device."""
        metas = _on_meta(arguments)
        shared = set(map(adapter.memory_of, tensors_in(self._results(metas))))
        return [adapter.memory_of(each) in shared for each in tensors_in(metas)]

    def _outputs(
        self, plan: Plan, results: Sequence[Any], mesh: DeviceMesh
    ) -> Iterator[list[Layout]]:
        for index, result in enumerate(results):
            tensors = tensors_in(result)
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
        tensors = tensors_in(arguments)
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
        metas = _on_meta(arguments, keep_strides=stays)
        inputs = [
            adapter.make_layout(mesh, *each) for each in zip(wanted, tensors_in(metas), strict=True)
        ]
        if plan is None:
            return Spread(mesh, inputs, not all(stays), None, {})
        results = self._results(metas)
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
