"""Chooses how one call of a tensor formula is sharded: in the way that sends the fewest bytes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from opwright.axes.binding import BoundAxes
from opwright.axes.model import axis_names
from opwright.axes.shards import RUNS, Fact
from opwright.axes.sizes import Term
from opwright.axes.syntax import parse_axes
from opwright.spmd.call import Call
from opwright.spmd.from_axes import NamedDims, axis_of, bind
from opwright.spmd.rule import Dims, Rule, dims_in, offers_of
from opwright.spmd.specs import MeshDims, Plan, TensorSpec
from opwright.spmd.stages import AllReduce, RowValue, Staging, steps_of
from opwright.spmd.traffic import Step, steps

#: The mesh dims that shard each named dim.
DimSharding = Mapping[str, MeshDims]


@dataclass(frozen=True, slots=True)
class FromFormula:
    """A tensor formula."""

    axes: str
    #: The spec's names for the arguments.
    arguments: tuple[str, ...]
    #: The first that fits a call serves it. For each dtype class, the first has no stages.
    stagings: tuple[Staging, ...]
    #: The sizes that the spec or the formula gives to axes.
    sizes: tuple[tuple[str, Term], ...] = ()
    #: Tensors of which only the shape is used.
    unread: tuple[str, ...] = ()
    #: Whether it reads positions along `...`. They are in one run only if the first dim is split.
    counts_rows: bool = False
    #: Whether it is derived, so that a value means the same as its forward's of that name.
    inherits: bool = False

    def bind(self, arguments: Mapping[str, Any], tensors: Sequence[str]) -> BoundAxes:
        bound = bind(self.axes, self.arguments, arguments, tensors, dict(self.sizes))
        bound.fill_absent(axis_names(parse_axes(self.axes).inputs))
        return bound

    def rule(self, bound: BoundAxes) -> Rule:
        """Return a rule that splits only the axes that the kernel carries to every output."""
        split = set.intersection(*(set(each.axes) for each in self.stagings if not each.stages))
        return NamedDims(bound, split).rule(split)


class Split:
    """One way to run a call."""

    def __init__(
        self,
        line: FromFormula,
        call: Call,
        dims: NamedDims,
        sharding: DimSharding,
        staging: Staging,
    ) -> None:
        self._line, self._call, self._dims, self._mesh = line, call, dims, call.mesh
        self.sharding, self.staging = sharding, staging
        self.argument_count = len(line.arguments)
        self._by_axis = _by_axis(sharding, call.mesh)
        is_same = line.inherits and sharding == dict(call.forward.sharding)
        self.known = call.forward.values if is_same else frozenset()
        self.steps = list(steps_of(staging, self._by_axis, call.mask, self.known))
        inputs = [
            spec and self._spec(spec.shape, dims_in(layout)[0])
            for spec, layout in zip(call.inputs, dims.inputs, strict=False)
        ]
        outputs = [
            self._spec(shape or (), dims_in(layout)[0], result.partial)
            for shape, layout, result in zip(
                dims.shapes, dims.outputs, staging.results, strict=True
            )
        ]
        self.plan = Plan(inputs, outputs, self._local_sizes)

    def _spec(self, shape: Sequence[int], dims: Dims, summed: Sequence[str] = ()) -> TensorSpec:
        partial = (dim for name in self._dims.of(summed) for dim in self.sharding.get(name, ()))
        mapping = (self.sharding.get(name or "", ()) for name in dims)
        return TensorSpec(tuple(shape), tuple(mapping), tuple(partial))

    def _ranges(self, axes: Sequence[str], place: Sequence[int]) -> tuple[tuple[int, int], ...]:
        names = tuple(self._dims.of(axes))
        whole = self._spec([self._dims.sizes[name] for name in names], names)
        return whole.local_ranges(self._mesh, place)

    def _local_sizes(self, place: Sequence[int]) -> dict[str, int]:
        """An attribute that gives the size of an axis must give that of the shard."""
        arguments = self._dims.bound.arguments
        sized = (axis for axis in self._by_axis if type(arguments.get(axis)) is int)
        return {axis: self._ranges([axis], place)[0][1] for axis in sized}

    def size(self, axis: str) -> int:
        return prod(self._dims.sizes[name] for name in self._dims.of([axis]))

    def fact(self, fact: Fact, axis: str, place: Sequence[int]) -> int:
        if fact == "size":
            return self.size(axis)
        if fact == "is_first":
            return not any(place[dim] for dim in self._by_axis.get(axis, ()))
        ranges = self._ranges([axis], place)
        whole = [self._dims.sizes[name] for name in self._dims.of([axis])]
        found, runs = {"start": 0, "run": 1, "inner_run": 1}, iter(RUNS)
        for dim, (start, size) in enumerate(ranges):
            found["start"] += start * (stride := prod(whole[dim + 1 :]))
            if dim and 0 < size < whole[dim] and fact != "start":
                run, gap = next(runs)
                found[run] = max(1, prod(each for _, each in ranges[dim:]))
                found[gap] = (whole[dim] - size) * stride
        return found.get(fact, 0)

    def share(self, value: RowValue, place: Sequence[int]) -> float:
        """Return the fraction of the terms of a mean that the rank at `place` has."""
        whole = prod(map(self.size, value.over))
        return prod(size for _, size in self._ranges(value.over, place)) / whole if whole else 1.0

    def all_reduce(self, step: AllReduce) -> tuple[Step, int]:
        """Return the traffic of `step`, and the bytes of one element."""
        first = [0] * len(self._mesh)
        held = sum(
            prod(size for _, size in self._ranges(value.axes, first))
            * prod(int(axis) for axis in value.axes if axis.isdigit())
            for value in step.values
        )
        is_wide = 8 in self._call.itemsizes[:1] or any(
            value.merge == "mean" or not value.is_float for value in step.values
        )
        return Step(step.collective, step.mesh_dim, held), 8 if is_wide else 4

    def bytes_sent(self) -> float:
        call = self._call
        traffic = [self.all_reduce(each) for each in self.steps if isinstance(each, AllReduce)]
        for name, current, target, itemsize in zip(
            self._dims.bound.inputs, call.inputs, self.plan.inputs, call.itemsizes, strict=False
        ):
            if current and name not in self._line.unread:
                traffic += ((step, itemsize) for step in steps(current, target, self._mesh))
        return sum(step.sent(self._mesh) * itemsize for step, itemsize in traffic)


def _by_axis(sharding: DimSharding, mesh: MeshDims) -> dict[str, MeshDims]:
    """Return the mesh dims that really divide each axis."""
    found: dict[str, MeshDims] = {}
    for name, dims in sharding.items():
        if dividing := tuple(dim for dim in dims if mesh[dim] > 1):
            found[axis_of(name)] = found.get(axis_of(name), ()) + dividing
    return found


def _shardings(call: Call, dims: NamedDims) -> Iterator[DimSharding]:
    """Each mesh dim shards a dim that it shards in the forward or in an input, or else none."""
    pairs = zip(call.inputs, dims.inputs, strict=False)
    offers = [*call.forward.sharding, *offers_of(*pairs)]
    given = {name for layout in dims.inputs for each in dims_in(layout) for name in each}
    choices = [
        [*dict.fromkeys(name for name, at in offers if dim in at and name in given), ""]
        for dim in range(len(call.mesh))
    ]
    for chosen in product(*choices):
        yield {
            name: tuple(dim for dim, each in enumerate(chosen) if each == name)
            for name in filter(None, chosen)
        }


def _splits(line: FromFormula, call: Call) -> Iterator[Split]:
    bound = line.bind(call.arguments, call.tensors)
    stagings = [each for each in line.stagings if each.kind == call.kind]
    dims = NamedDims(bound, {axis for each in stagings for axis in each.axes})
    whole = dims.whole.union(dims.leading[1:] if line.counts_rows else ())
    for sharding in _shardings(call, dims):
        counts = {name: prod(call.mesh[dim] for dim in at) for name, at in sharding.items()}
        if any(name in whole or dims.divides.get(name, 0) % n for name, n in counts.items()):
            continue
        axes = _by_axis(sharding, call.mesh)
        staging = next((each for each in stagings if axes.keys() <= set(each.axes)), None)
        if not staging:
            continue
        # A carry passes along one mesh dim, and a kernel can be told of only so many runs.
        carries = all(len(axes.get(v.over[0], ())) < 2 for v in staging.values if v.side)
        has_room = len(sharding.keys() & dims.leading[1:]) <= len(RUNS)
        if carries and (has_room or all(fact != "gap" for fact, _ in staging.facts)):
            yield Split(line, call, dims, sharding, staging)


def cheapest_split(line: FromFormula, call: Call) -> Split:
    """Of equally cheap splits, prefer that of the forward, and then that of an earlier input."""
    return min(_splits(line, call), key=Split.bytes_sent)
