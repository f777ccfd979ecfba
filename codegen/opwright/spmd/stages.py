"""How a tensor formula runs on shards: as kernels, with all-reduces between them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from opwright.axes.shards import Fact, Merge, Side
from opwright.spmd.specs import MeshDims

#: The all-reduce for each kind of merge. A minimum travels as the maximum of its negation.
_REDUCTIONS = {"sum": "sum", "mean": "sum", "max": "max", "min": "max", "product": "product"}


@dataclass(frozen=True, slots=True)
class RowValue:
    """What a stage leaves for later ones. The ranks merge their parts of it along `over`."""

    name: str
    axes: tuple[str, ...]
    merge: Merge
    over: tuple[str, ...]
    #: The earlier values that it is computed from.
    needs: tuple[str, ...] = ()
    is_float: bool = True
    side: Side = ""
    #: For the merge "best": the value that ranks its elements, and the axis along which it does.
    ranked: tuple[str, ...] = ()

    @property
    def reduction(self) -> str:
        return "carry" if self.side else _REDUCTIONS.get(self.merge, self.merge)

    @property
    def group(self) -> tuple[str, bool]:
        """Values of one group share an all-reduce. All extremes travel as integers."""
        return self.reduction, self.is_float and self.reduction != "max"


@dataclass(frozen=True, slots=True)
class Stage:
    """A private op. It takes the formula's arguments, the earlier stages' values, and the facts."""

    op: str
    #: Empty for the last, which gives the results, and then two outputs for each check.
    gives: tuple[RowValue, ...] = ()


@dataclass(frozen=True, slots=True)
class Result:
    needs: tuple[str, ...] = ()
    #: The axes whose shards each hold a term of it.
    partial: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class IndexCheck:
    """Its outputs are whether an index is wrong, and that index."""

    axis: str
    subject: str
    needs: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Staging:
    """Serves the kernels of one dtype class, when any of `axes` are sharded and no others."""

    kind: str
    axes: tuple[str, ...]
    results: tuple[Result, ...]
    #: With none, the op's own kernel is right on shards.
    stages: tuple[Stage, ...] = ()
    facts: tuple[tuple[Fact, str], ...] = ()
    checks: tuple[IndexCheck, ...] = ()

    @property
    def values(self) -> list[RowValue]:
        return [value for stage in self.stages for value in stage.gives]


@dataclass(frozen=True, slots=True)
class RunStage:
    stage: Stage
    #: The values that it takes, whether or not it reads them.
    takes: tuple[str, ...]
    #: Bit `i` says that output `i` is wanted.
    mask: int


@dataclass(frozen=True, slots=True)
class AllReduce:
    values: tuple[RowValue, ...]
    mesh_dim: int

    @property
    def reduction(self) -> str:
        return self.values[0].reduction

    @property
    def collective(self) -> str:
        return "all-gather" if self.reduction in ("carry", "best") else "all-reduce"


def _unknown(staging: Staging, wanted: Collection[str], known: Collection[str]) -> set[str]:
    found = set(wanted).difference(known)
    for value in reversed(staging.values):
        if value.name in found:
            found |= set(value.needs).difference(known)
    return found


def steps_of(
    staging: Staging, sharding: Mapping[str, MeshDims], mask: int, known: Collection[str]
) -> Iterator[RunStage | AllReduce]:
    """A value waits until a stage reads it, and then takes along all that can go with it.

    `mask` has the results that are wanted, and `known` the values that need not be computed.
    """
    results = [each for index, each in enumerate(staging.results) if mask >> index & 1]
    final = {name for each in results for name in each.needs}
    final.update(*(each.needs for each in staging.checks))
    unknown, takes = _unknown(staging, final, known), tuple[str, ...]()
    waiting: dict[tuple[tuple[str, bool], int], list[RowValue]] = {}
    for stage in staging.stages:
        gives = [value for value in stage.gives if value.name in unknown]
        reads = {name for value in gives for name in value.needs} if stage.gives else final
        for key in sorted(waiting):
            if any(value.name in reads for value in waiting[key]):
                yield AllReduce(tuple(waiting.pop(key)), key[1])
        if not stage.gives:
            yield RunStage(stage, takes, mask | -1 << len(staging.results))
        elif gives:
            yield RunStage(stage, takes, sum(1 << stage.gives.index(each) for each in gives))
        for value in gives:
            for dim in (dim for axis in value.over for dim in sharding.get(axis, ())):
                waiting.setdefault((value.group, dim), []).append(value)
        takes += tuple(value.name for value in stage.gives)
