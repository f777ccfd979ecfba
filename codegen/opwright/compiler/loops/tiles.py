"""Cuts a loop into tiles, so that what is used again is still in the cache."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations, takewhile

from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.ir.expr import Expr
from opwright.compiler.loops.nesting import Nesting
from opwright.compiler.loops.steps import Check, Reduce, Step, Store


@dataclass(frozen=True, slots=True)
class Tile:
    axis: str
    #: The other axes of the memory that a tile reads, and whether it reads that more than once.
    #: With none, it is a few rows of an array of sums.
    across: tuple[str, ...]
    is_read_again: bool = True


def tile_of(axis: str) -> str:
    """Return the axis along which the tiles of `axis` are counted."""
    return f"{axis} tile"


def _free_axes(step: Step) -> frozenset[str]:
    """For a product of tensors, as in a matrix product, return the axes that only one side has."""
    if not isinstance(step, Reduce) or step.is_serial or step.is_scan:
        return frozenset()
    sides = [each for each in step.loads if not each.axes.isdisjoint(step.node.over)]
    if any(each.axes >= step.kept or each.args[0].op is not INPUT for each in sides):
        return frozenset()
    pairs = ((a.axes - b.axes, b.axes - a.axes) for a, b in permutations(sides, 2))
    return step.kept & frozenset().union(*(a for a, b in pairs if a & step.kept and b & step.kept))


def _results_first(step: Step) -> Step:
    """A product finishes each line of its result before the next, and so holds no array of sums."""
    if not (isinstance(step, Reduce) and _free_axes(step)) or step.bounds:
        return step
    outer = sorted(step.domain[:-1], key=lambda axis: axis not in step.kept)
    return replace(step, domain=(*outer, step.domain[-1]))


def _gathers_results(step: Step) -> bool:
    """Such a store runs after the loops of those results, and so shares no tile with them."""
    results = [each for each in step.loads if each.args[0].op is not INPUT]
    return isinstance(step, Store) and bool(results) and all(each.over for each in results)


class Tiling:
    """Finds the `tiles`, and adds their axes to the domains of the `steps`."""

    def __init__(self, steps: Iterable[Step], nesting: Nesting) -> None:
        self.steps = list(map(_results_first, steps) if nesting.is_tuned else steps)
        self.tiles: dict[str, Tile] = {}
        self._nesting = nesting
        if nesting.is_tuned:
            self._tile_lane()
            for number in range(len(self.steps)):
                self._tile_product(self.steps[number])

    def _readers(self, node: Expr) -> Mapping[Step, Sequence[Expr]]:
        loads = {step: [e for e in step.loads if e.args[0] is node] for step in self.steps}
        return {step: own for step, own in loads.items() if own}

    def _cut(self, tile: Tile, steps: Iterable[Step], first: str) -> None:
        """The loop over the tiles goes in front of `first`, or of where that would be."""
        rank, name = self._nesting.rank, tile_of(tile.axis)
        self.tiles.setdefault(name, tile)
        for step in (each for each in steps if name not in each.domain):
            outer = (*takewhile(lambda axis: rank(axis) < rank(first), step.domain),)
            domain = (*outer, name, *step.domain[len(outer) :])
            self.steps[self.steps.index(step)] = replace(step, domain=domain)

    def _tile_lane(self) -> None:
        """A reduction that keeps the lane then adds to a short array."""
        lane = self._nesting.lane
        along = [s for s in self.steps if s.domain[-1:] == (lane,) and not isinstance(s, Check)]
        along = [step for step in along if not (step.turn or _gathers_results(step))]
        across = [s for s in along if isinstance(s, Reduce) and lane not in s.kept]
        keeping = [step for step in along if step not in across]
        columns = [step for step in keeping if isinstance(step, Reduce)]
        if not columns or not all(map(_has_one_row, columns)):
            return
        # A tile must need nothing from the others.
        waits = {step.node for step in across}
        for step in self.steps:
            loads = (each for each in step.loads if each.args[0].op is not INPUT)
            if any(each.args[0] in waits or lane in each.over for each in loads):
                if step in keeping:
                    return
                waits |= {step.node} if isinstance(step, Reduce) else set()
        rows = self._nesting.ordered(axis for step in columns for axis in step.node.over)
        free = {axis for step in columns for axis in _free_axes(step)}
        is_read_again = bool(free) or any(
            {*s.node.over} <= {*each.domain} for s in columns for each in self._readers(s.node)
        )
        if is_read_again or not across:  # or else those steps would read all tensors once more
            first = self._nesting.ordered({*rows, *free})[0]
            self._cut(Tile(lane, rows, is_read_again), keeping, first)

    def _tile_product(self, step: Step) -> None:
        """All rows of one side meet a few rows of the other, before any meets the next few."""
        free = self._nesting.ordered(_free_axes(step))
        if not (free and isinstance(step, Reduce)):
            return
        readers = self._readers(step.node)
        is_along_terms = step.domain[-1] not in step.kept
        # Another product that the same store reads may have cut it already.
        cut = self.tiles.keys() - step.kept if is_along_terms else set()
        is_last = all(
            type(each) is Store
            and {*each.domain} - cut == step.kept
            and not any(load.over for load in own)
            for each, own in readers.items()
        )
        if is_last and is_along_terms:
            self._cut(
                Tile(free[-1], self._nesting.ordered(step.node.over)), [step, *readers], free[0]
            )
        elif is_last and tile_of(step.domain[-1]) in step.domain and not step.bounds:
            self._share_rows(step, readers)

    def _share_rows(self, step: Reduce, readers: Iterable[Step]) -> None:
        """Let a few rows of the result take each term together."""
        *_, row, lane = (axis for axis in step.domain if axis in step.kept)
        if row not in _free_axes(step):
            return
        self.tiles.setdefault(tile_of(row), Tile(row, ()))
        for each in (step, *readers):
            outer = (tile_of(row) if axis == row else axis for axis in each.domain[:-1])
            self.steps[self.steps.index(each)] = replace(each, domain=(*outer, row, lane))


def _has_one_row(step: Reduce) -> bool:
    """Whether its array of sums has only the innermost axis."""
    outer = len([*takewhile(step.kept.__contains__, step.domain)])
    return not step.is_serial and step.kept.isdisjoint(step.domain[outer:-1])
