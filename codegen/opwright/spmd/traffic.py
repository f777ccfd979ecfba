"""The collectives that a change of layout takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil, prod

from opwright.cost import Collective, phases
from opwright.spmd.specs import TensorSpec

# By the first letters of the two placements.
_STEPS = {
    "SR": "all-gather",
    "SP": "all-gather",
    "SS": "all-to-all",
    "PR": "all-reduce",
    "PP": "all-reduce",
    "PS": "reduce-scatter",
    "RS": "local slice",
    "RP": "local mask",
}


@dataclass(frozen=True, slots=True)
class Step:
    name: str
    mesh_dim: int
    #: The elements that a rank has before it.
    held: int

    def collective(self, mesh: Sequence[int], itemsize: int) -> Collective:
        stride = prod(mesh[self.mesh_dim + 1 :])
        ranks = range(0, stride * mesh[self.mesh_dim], stride)
        return Collective(self.name.replace("-", "_"), self.held * itemsize, ranks)

    @property
    def is_local(self) -> bool:
        return self.name.startswith("local")

    def sent(self, mesh: Sequence[int]) -> float:
        """Return the elements that a rank sends, in a ring."""
        return 0 if self.is_local else phases(self.collective(mesh, 1), prod(mesh))[0].sent


def placements(spec: TensorSpec, mesh: Sequence[int]) -> list[str]:
    """For each mesh dim: R, S and a tensor dim, or P and its type unless that is a sum."""
    found = {index: f"S{dim}" for dim, each in enumerate(spec.sharding) for index in each}
    found |= dict.fromkeys(spec.partial, "P" + spec.partial_type.removeprefix("sum"))
    return [found.get(index, "R") for index in range(len(mesh))]


def steps(current: TensorSpec, target: TensorSpec, mesh: Sequence[int]) -> Iterator[Step]:
    """As DTensor does, it gathers from the innermost mesh dim first, and then goes outside in."""
    now, wanted = placements(current, mesh), placements(target, mesh)

    def change(index: int, new: str) -> Step:
        shards = prod(n for n, each in zip(mesh, now, strict=True) if each[0] == "S")
        step = Step(_STEPS[now[index][0] + new[0]], index, ceil(prod(current.shape) / shards))
        now[index] = new
        return step

    for index in reversed(range(len(mesh))):
        # A dim can be sharded here only once those outside shard it as they finally will.
        goal, outer = wanted[index], zip(now[:index], wanted, strict=False)
        is_nested_wrongly = goal[0] == "S" and any((a == goal) != (b == goal) for a, b in outer)
        new = "R" if is_nested_wrongly else goal
        if now[index] != new and any(each[0] == "S" for each in placements(current, mesh)):
            yield change(index, new)
    for index, new in enumerate(wanted):
        if now[index] != new:
            yield change(index, new)
