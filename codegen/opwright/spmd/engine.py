"""The one propagation engine: from a rule's axes and the inputs' layouts to a plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

from opwright.spmd.rule import Dims, Layout, Rule, Shard, dims_in, offers_of
from opwright.spmd.specs import MeshDims, Plan, Specs, TensorSpec, specs_in

# A linear op commutes with these.
_LINEAR_TYPES = ("sum", "avg")


@dataclass(frozen=True, slots=True)
class _Operand:
    #: Its position among the rule's inputs. The items of a list share one.
    position: int
    spec: TensorSpec
    dims: Dims


def _operands(rule: Rule, mesh: MeshDims, inputs: Sequence[Specs]) -> Iterator[_Operand]:
    if any(inputs[len(rule.inputs) :]) or any(rule.inputs[len(inputs) :]):
        raise ValueError(f"the rule has axes for {len(rule.inputs)} input(s), not {len(inputs)}")
    for position, (value, layout) in enumerate(zip(inputs, rule.inputs, strict=False)):
        specs = list(specs_in(value))
        if specs and [len(spec.shape) for spec in specs] != [len(d) for d in dims_in(layout)]:
            raise ValueError(f"the axes {layout} do not fit input {position}, which is {value}")
        for spec, dims in zip(specs, dims_in(layout), strict=False):
            if any(dim >= len(mesh) for each in (*spec.sharding, spec.partial) for dim in each):
                raise ValueError(f"{spec} names a dim that the mesh {mesh} lacks")
            yield _Operand(position, spec, dims)


class _Propagation:
    def __init__(
        self, rule: Rule, mesh: MeshDims, inputs: Sequence[Specs], kinds: Sequence[str]
    ) -> None:
        self._rule = rule
        self._mesh = mesh
        self._kinds = kinds
        self._operands = list(_operands(rule, mesh, inputs))
        self._outputs = rule.varying
        self._sizes: dict[str, int] = {}
        for operand in self._operands:
            for axis, size in zip(operand.dims, operand.spec.shape, strict=True):
                if axis and self._sizes.setdefault(axis, size) != size and axis not in rule.divides:
                    raise ValueError(f"axis `{axis}` has the sizes {self._sizes[axis]} and {size}")
        self._sharding: dict[str, MeshDims] = {}
        #: The one kind of Partial that the results have.
        self._kind: str | None = None
        #: For each mesh dim on which inputs stay Partial, their positions.
        self._kept: dict[int, Sequence[int]] = {}
        self._shard_axes()
        self._keep_partials()

    def _is_shardable(self, axis: str) -> bool:
        rule = self._rule
        every = (*self._outputs, *(each.dims for each in self._operands))
        if axis in rule.replicated or any(dims.count(axis) > 1 for dims in every):
            return False
        if all(axis in dims for dims in self._outputs):
            return True
        return rule.reduced.get(axis) in self._kinds and self._kind in (None, rule.reduced[axis])

    def _fits(self, axis: str, dims: MeshDims) -> bool:
        rule, size, counts = self._rule, self._sizes[axis], [self._mesh[dim] for dim in dims]
        kind = rule.reduced.get(axis)
        # The mean of means needs equal parts, and nothing has no largest element.
        if rule.divides.get(axis, 0) % prod(counts) or (kind == "avg" and size % prod(counts)):
            return False
        if axis not in rule.filled and kind in (None, "sum"):
            return True
        whole, places = TensorSpec((size,), (dims,)), product(*map(range, self._mesh))
        return all(whole.local_ranges(self._mesh, place)[0][1] > 0 for place in places)

    def _shard_axes(self) -> None:
        """The first offer for an axis decides, and a mesh dim goes to the first that wants it."""
        read_first = sorted(self._operands, key=lambda each: each.position in self._rule.unread)
        usual = offers_of(*((each.spec, each.dims) for each in read_first))
        taken: set[int] = set()
        for axis, dims in usual if self._rule.offers is None else self._rule.offers:
            if axis in self._sharding or not self._is_shardable(axis):
                continue
            free = tuple(dim for dim in dims if dim not in taken)
            while free and not self._fits(axis, free):
                free = free[:-1]
            if free:
                self._sharding[axis] = free
                taken.update(free)
                if any(axis not in each for each in self._outputs):
                    self._kind = self._rule.reduced[axis]

    def _all_partial(self, positions: Sequence[int], dim: int) -> bool:
        """A whole value, such as a residual, must not turn into a sum that is still to be taken."""
        given = {each.position for each in self._operands} - set(self._rule.addends)
        partial = {each.position for each in self._operands if dim in each.spec.partial}
        return given.intersection(positions) <= partial

    def _keep_partials(self) -> None:
        taken = {dim for dims in self._sharding.values() for dim in dims}
        for operand in self._operands:
            kind = operand.spec.partial_type
            for dim in set(operand.spec.partial) - taken - self._kept.keys():
                sets = [
                    each
                    for each in self._rule.linear
                    if operand.position in each and self._all_partial(each, dim)
                ]
                is_allowed = kind in _LINEAR_TYPES and kind in self._kinds
                if sets and is_allowed and self._kind in (None, kind):
                    self._kind, self._kept[dim] = kind, sets[0]

    def _reduced_dims(self, dims: Dims) -> set[int]:
        lacking = (axis for axis in self._rule.reduced if axis not in dims)
        return {dim for axis in lacking for dim in self._sharding.get(axis, ())}

    def _spec(self, shape: Sequence[int], dims: Dims, partial: set[int]) -> TensorSpec:
        mapping = tuple(self._sharding.get(axis or "", ()) for axis in dims)
        kind = self._kind if partial and self._kind else "sum"
        return TensorSpec(tuple(shape), mapping, tuple(partial), kind)

    def _input(self, operand: _Operand) -> TensorSpec:
        partial = {dim for dim, positions in self._kept.items() if operand.position in positions}
        if operand.position in self._rule.addends:
            partial |= self._reduced_dims(operand.dims)
        spec = self._spec(operand.spec.shape, operand.dims, partial)
        if operand.position not in self._rule.unread:
            return spec
        idle = set(operand.spec.partial).difference(*spec.sharding)
        return replace(spec, partial=tuple(idle), partial_type=operand.spec.partial_type)

    def _output(self, dims: Dims, shape: Sequence[int] | None = None) -> TensorSpec:
        sizes = {**self._sizes, **self._rule.sizes}
        if shape is None:
            shape = [1 if axis is None else sizes[axis] for axis in dims]
        partial = self._reduced_dims(dims) | self._kept.keys()
        return self._spec(shape, dims, partial if dims in self._outputs else set())

    def _local_attrs(self, place: Sequence[int]) -> dict[str, Any]:
        if self._rule.local_attrs is None or not self._sharding:
            return {}
        every = self._spec(list(self._sizes.values()), tuple(self._sizes), set())
        held = zip(self._sizes, every.local_ranges(self._mesh, place), strict=True)
        starts = {axis: start for axis, (start, _) in held}
        ranges = [self._output(dims).local_ranges(self._mesh, place) for dims in self._outputs]
        shapes = [tuple(size for _, size in each) for each in ranges]
        return dict(self._rule.local_attrs(Shard(starts, shapes)))

    def _result(self, layout: Layout, shape: Sequence[int] | None) -> Specs:
        if isinstance(layout, list):
            return list(map(self._output, layout))
        return None if layout is None else self._output(tuple(layout), shape)

    def plan(self, inputs: Sequence[Specs]) -> Plan:
        rule, planned = self._rule, map(self._input, self._operands)
        needed = [
            next(planned) if isinstance(x, TensorSpec) else x and [next(planned) for _ in x]
            for x in inputs
        ]
        results = [self._result(each, rule.shapes.get(at)) for at, each in enumerate(rule.outputs)]
        return Plan(needed, results, self._local_attrs)


def propagate(
    rule: Rule, mesh: MeshDims, inputs: Sequence[Specs], *, differentiable: bool = False
) -> Plan:
    """If `differentiable`, results are Partial only as sums and means, which have gradients."""
    kinds = _LINEAR_TYPES if differentiable else (*_LINEAR_TYPES, "max", "min", "product")
    return _Propagation(rule, mesh, inputs, kinds).plan(inputs)
