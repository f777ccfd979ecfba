"""Works out, once for each combination of layouts and attributes, how a call is spread."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from opwright.base.types import Family, Type
from opwright.runtime import torch_internals
from opwright.runtime.compiler_internals import tag_compile_caches
from opwright.runtime.distributed import adapter
from opwright.runtime.distributed.adapter import Layout
from opwright.runtime.distributed.moving import placements_of, spec_of
from opwright.spmd.engine import propagate
from opwright.spmd.registration import LocalOnly, Replicated, RuleBook
from opwright.spmd.specs import Plan, TensorSpec

_MOST_PLANS = 4096


def leaves(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else [value]


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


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


class SpreadPlanner:
    """`function` runs the op out of place, and `types` has its arguments' types by name."""

    def __init__(
        self,
        package: str,
        op: str,
        book: RuleBook,
        function: Callable[..., Any],
        types: Mapping[str, Type],
    ) -> None:
        self.label = f"{package}::{op}"
        self._op = op
        self._book = book
        self._function = function
        self._names = list(types)
        self._tensors = [name for name, type_ in types.items() if type_.family is Family.TENSOR]
        self._known: dict[Any, Spread] = {}
        self._must_warn = book.lines[op] != Replicated(asked=True)

    def _mesh_of(self, tensors: Sequence[Tensor]) -> DeviceMesh:
        first, *others = (each.device_mesh for each in tensors if isinstance(each, DTensor))
        if any(other != first for other in others):
            raise RuntimeError(f"{self.label} cannot take DTensors on different meshes")
        return first

    def _plan(
        self,
        arguments: Sequence[Any],
        mesh: DeviceMesh,
        results: Sequence[Tensor],
        differentiable: bool,
    ) -> Plan | None:
        def described(tensor: Tensor) -> TensorSpec:
            placements = tensor.placements if isinstance(tensor, DTensor) else ()
            # Integers wrap, so their parts do not add up once they are converted.
            is_exact = (
                tensor.is_floating_point()
                or tensor.is_complex()
                or all(r.dtype == tensor.dtype for r in results)
            )
            return spec_of(tensor.shape, placements, keeps_partial=is_exact)

        named = {
            name: map_tensors(described, value)
            for name, value in zip(self._names, arguments, strict=True)
        }
        numbers = [
            i
            for i, name in enumerate(self._tensors)
            if not isinstance(named[name], TensorSpec | list | None)
        ]
        named.update({self._tensors[index]: TensorSpec((), ()) for index in numbers})
        try:
            if (rule := self._book.rule(self._op, named, self._tensors)) is None:
                return None
            rule = replace(
                rule, linear=[each for each in rule.linear if set(each).isdisjoint(numbers)]
            )
            plan = propagate(
                rule,
                tuple(mesh.shape),
                [named[name] for name in self._tensors],
                differentiable=differentiable,
            )
        except ValueError as error:
            raise RuntimeError(f"the sharding rule of {self.label} does not fit: {error}") from None
        return replace(
            plan, inputs=[each for index, each in enumerate(plan.inputs) if index not in numbers]
        )

    def _results(self, arguments: Sequence[Any], stand_in: Callable[[Tensor], Tensor]) -> list[Any]:
        """On meta tensors of the whole shapes. A bad call raises here, alike on every rank."""
        with torch_internals.outside_tracing(), torch.no_grad():
            results = self._function(*(map_tensors(stand_in, each) for each in arguments))
        return list(results) if isinstance(results, tuple) else [results]

    def _outputs(self, plan: Plan, results: Sequence[Any], mesh: DeviceMesh) -> Iterator[Layout]:
        for index, result in enumerate(results):
            tensors = [each for each in leaves([result]) if each is not None]
            planned = plan.outputs[index] if index < len(plan.outputs) else None
            specs = planned if isinstance(planned, list) else [planned] * len(tensors)
            if tensors and [each and len(each.shape) for each in specs] != [
                each.dim() for each in tensors
            ]:
                raise RuntimeError(f"the sharding rule of {self.label} does not fit output {index}")
            for spec, tensor in zip(specs, tensors, strict=False):
                yield adapter.make_layout(mesh, placements_of(spec, mesh.ndim), tensor)

    def _attributes(self, plan: Plan, mesh: DeviceMesh) -> dict[int, Any]:
        place = mesh.get_coordinate()
        local = plan.local_attrs(place) if place is not None else {}
        if absent := sorted(local.keys() - set(self._names)):
            raise RuntimeError(
                f"the sharding rule of {self.label} sets `{absent[0]}`, which the op lacks"
            )
        return {self._names.index(name): value for name, value in local.items()}

    def _spread(self, arguments: Sequence[Any], differentiable: bool) -> Spread:
        if isinstance(self._book.lines[self._op], LocalOnly):
            raise TypeError(
                f"{self.label} is a collective, and takes each rank's own tensor. "
                "Call `redistribute` on a DTensor, or pass its `to_local()`."
            )
        tensors = [each for each in leaves(arguments) if isinstance(each, Tensor)]
        mesh, plan = self._mesh_of(tensors), None
        # A traced call holds this rank's place, so ranks that share a disk must not share graphs.
        tag_compile_caches("<rank>", str(mesh.get_rank()))
        if not isinstance(self._book.lines[self._op], Replicated):
            results = [
                each for each in leaves(self._results(arguments, _on_meta)) if each is not None
            ]
            plan = self._plan(arguments, mesh, results, differentiable)
        if plan is None and self._must_warn:
            self._must_warn = False
            message = "has no sharding rule, so every rank runs it on the whole tensors"
            warnings.warn(
                f"{self.label} {message}. Give its `infer_meta` an `spmd_rule`.", stacklevel=2
            )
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
        outputs = list(
            self._outputs(plan, self._results(arguments, lambda _: next(remaining)), mesh)
        )
        return Spread(mesh, inputs, not all(stays), outputs, self._attributes(plan, mesh))

    def spread(self, arguments: Sequence[Any], *, differentiable: bool = False) -> Spread:
        key = (differentiable, *map(_key, arguments))
        try:
            return self._known[key]
        except TypeError:  # symbolic sizes
            return self._spread(arguments, differentiable)
        except KeyError:
            pass
        if len(self._known) >= _MOST_PLANS:
            self._known.clear()
        return self._known.setdefault(key, self._spread(arguments, differentiable))
