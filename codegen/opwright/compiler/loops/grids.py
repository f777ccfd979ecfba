"""Decides how the teams of a GPU share each stage. tensor/cuda/grid.cuh finds the numbers.

A *row* is one turn of a stage's outer loops. Usually one team takes it. Several teams can share a
row in two ways: each takes a *tile* of its passes, or a *share* of the turns of its own loops.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from opwright.compiler.forms.gather import GROUPS
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.forms.topk import TOP
from opwright.compiler.ir.expr import Kind
from opwright.compiler.loops.schedule import Loop, Path, Schedule, steps_in
from opwright.compiler.loops.steps import Check, Overwrite, Reduce, Step, Store, scans_among

Part = Step | Loop


class Cut(Enum):
    """How a row is cut into tiles."""

    NONE = auto()
    #: No element needs another.
    TILES = auto()
    #: Likewise, and each thread has one pack, so that it can sum an outer axis in registers.
    PACKS = auto()
    #: Only a long row is cut. Each of its passes is then a launch, which is called a phase.
    PHASES = auto()
    #: A team has one pack, for which it merges the partial results of an earlier stage.
    MERGE = auto()


def _is_plain(step: Reduce) -> bool:
    """Whether the results for two parts of its terms can be merged."""
    return not (step.is_serial or step.is_scan)


def _is_free(loop: Loop) -> bool:
    """Whether it takes all its turns, and in any order."""
    return not (loop.bounds or loop.direction or any(loop.axis in s.ordered for s in loop.steps))


def _rankings(part: Part) -> list[Reduce]:
    return [step for step in steps_in(part) if isinstance(step, Reduce) and step.op is TOP]


@dataclass(frozen=True, eq=False)
class Grid:
    schedule: Schedule
    stage: Part
    #: The reductions of earlier stages whose partial results it merges as it reads them.
    merges: tuple[Reduce, ...] = ()

    @cached_property
    def reductions(self) -> list[Reduce]:
        """The keys of a sort are only stored."""
        return [s for s in steps_in(self.stage) if isinstance(s, Reduce) and s.op is not GROUPS]

    @property
    def sorts(self) -> list[Reduce]:
        return [s for s in steps_in(self.stage) if isinstance(s, Reduce) and s.op is GROUPS]

    @cached_property
    def lanes(self) -> tuple[str, ...]:
        """The axes of its passes. One over the terms of a single position counts as short."""
        paths = (self.schedule.paths[step] for step in steps_in(self.stage))
        passes = (path[-1] for path in paths if path and path[-1].is_innermost)
        whole = (each.axis for each in passes if all(bound.is_upper for bound in each.bounds))
        return self.schedule.nesting.ordered(whole)

    def _may_span_rows(self, step: Reduce) -> bool:
        is_top = not self.schedule.start_of(step)
        is_read_later = not (self.schedule.homes[step] or self.schedule.nesting.is_pinned)
        return _is_plain(step) and (is_top or is_read_later)

    @cached_property
    def rows(self) -> Path:
        rows, body = list[Loop](), [self.stage]
        while len(body) == 1 and isinstance(loop := body[0], Loop) and not loop.is_innermost:
            begun = (s for s in self.reductions if len(self.schedule.start_of(s)) <= len(rows))
            if not (_is_free(loop) and all(map(self._may_span_rows, begun))):
                break
            rows.append(loop)
            body = list(loop.body)
        return tuple(rows)

    @property
    def parts(self) -> Sequence[Part]:
        """What is done for a row."""
        return self.rows[-1].body if self.rows else [self.stage]

    @cached_property
    def shared(self) -> tuple[Reduce, ...]:
        """The reductions that span the rows. Teams give parts of them, which are merged later."""
        plain = filter(_is_plain, self.reductions)
        return tuple(s for s in plain if len(self.schedule.start_of(s)) < max(len(self.rows), 1))

    @cached_property
    def summed(self) -> tuple[str, ...]:
        """The axes of `rows` that all of those reduce.

        Beside a scan there may be none. The narrow sums then give way to the wide ones, or each row
        would give a part of every wide one.
        """

        def reduced_by(steps: Sequence[Reduce]) -> tuple[str, ...]:
            axes = (loop.axis for loop in self.rows if steps)
            return tuple(axis for axis in axes if not any(axis in s.kept for s in steps))

        if (common := reduced_by(self.shared)) or not scans_among(self.reductions):
            return common
        around = {loop.axis for step in self.shared for loop in self.schedule.start_of(step)}
        wide = [step for step in self.shared if not step.kept.isdisjoint(self.lanes)]
        return tuple(axis for axis in reduced_by(wide) if axis not in around)

    @property
    def kept(self) -> tuple[str, ...]:
        return tuple(loop.axis for loop in self.rows if loop.axis not in self.summed)

    def is_beside_pieces(self, step: Reduce) -> bool:
        """Whether it spans the rows, but each row of a piece gives other results of it."""
        return step in self.shared and bool(self.summed) and step.kept.issuperset(self.summed)

    def columns_of(self, step: Reduce) -> tuple[str, ...]:
        """Return the axes of one team's accumulators."""
        fixed = self.kept + self.summed * self.is_beside_pieces(step)
        return tuple(axis for axis in self.schedule.columns_of(step) if axis not in fixed)

    def is_of_row(self, step: Reduce) -> bool:
        return step not in self.shared and self.schedule.start_of(step) == self.rows

    @cached_property
    def _tiled_lane(self) -> str:
        """The axis of all its passes, if no element along that needs another."""
        steps = steps_in(self.stage)
        paths = [self.schedule.paths[step] for step in steps]
        if any(isinstance(step, Overwrite) for step in steps):
            return ""
        if not all(path and path[-1].is_innermost and not path[-1].bounds for path in paths):
            return ""
        lane, *others = {path[-1].axis for path in paths}
        held = {step.node for step in self.reductions}
        loads = (load for step in steps for load in step.loads)
        is_indexed = any(load.args[0] in held and lane in load.over for load in loads)
        is_tiled = all(self._reduces_in_tiles(step, lane) for step in self.reductions)
        return lane if is_tiled and not (others or is_indexed) else ""

    def _reduces_in_tiles(self, step: Reduce, lane: str) -> bool:
        if step.is_scatter:
            return lane in step.kept and not self.schedule.homes[step]
        return lane in step.kept or (_is_plain(step) and not step.kept)

    def is_lanewise(self, step: Reduce) -> bool:
        """Whether each thread has the accumulators of its own pack."""
        return _is_plain(step) and self.columns_of(step) == (self._tiled_lane,)

    @cached_property
    def phased(self) -> Sequence[Part]:
        """The parts that tiles could share. After a `topk`, one team goes on."""
        ranked = (at for at, part in enumerate(self.parts) if _rankings(part))
        return self.parts[: next(ranked, len(self.parts)) + 1]

    @cached_property
    def ranking(self) -> Reduce | None:
        """The `topk` with which the phases of a long row end."""
        steps = [step for part in self.phased for step in steps_in(part)]
        rankings = _rankings(self.phased[-1])
        others = (step for step in steps if isinstance(step, Reduce) and step not in rankings)
        may_split = (
            len(rankings) == 1
            and not (self.shared or self.sorts or self.schedule.nesting.is_pinned)
            and all(_is_plain(step) and not self.needs_scratch(step) for step in others)
            and not any(isinstance(step, Overwrite) for step in steps)
        )
        return rankings[0] if may_split else None

    def is_phased(self, step: Step) -> bool:
        return self.cut is Cut.PHASES and any(step in steps_in(part) for part in self.phased)

    def _is_mergeable(self) -> bool:
        """Whether all its steps give the same if several teams take them, up to rounding."""
        return (
            bool(self.rows)
            and not self.schedule.nesting.is_pinned
            and all(map(_is_plain, (*self.reductions, *self.sorts)))
            and not any(isinstance(step, Overwrite) for step in steps_in(self.stage))
            and not any(map(self.needs_scratch, self.reductions))
        )

    def needs_scratch(self, step: Reduce) -> bool:
        """Whether each team needs memory for it."""
        home, is_lanewise = self.schedule.homes[step], self.is_lanewise(step)
        stays = is_lanewise and home == self.schedule.start_of(step)
        has_buffer = bool(home and self.schedule.held_axes(step)) and not stays
        return has_buffer or (
            bool(self.columns_of(step)) and not (is_lanewise or step in self.shared)
        )

    @cached_property
    def cut(self) -> Cut:
        if self.merges:
            return Cut.MERGE
        if self._tiled_lane:
            return Cut.PACKS if any(map(self.is_lanewise, self.reductions)) else Cut.TILES
        loops = [part for part in self.phased if isinstance(part, Loop)]
        are_passes = all(loop.is_innermost and _is_free(loop) for loop in loops)
        is_one_axis = len({loop.axis for loop in loops}) == 1
        may_split = self.ranking or self._is_mergeable()
        return Cut.PHASES if are_passes and is_one_axis and may_split else Cut.NONE

    def phase_of(self, step: Step) -> int:
        """Each pass ends a phase."""
        at = next(at for at, part in enumerate(self.parts) if step in steps_in(part))
        return sum(isinstance(part, Loop) for part in self.parts[:at])

    @property
    def ends_without_pass(self) -> bool:
        """Whether a phase must follow the last pass."""
        last = self.phased[-1]
        own = (step for step in steps_in(last) if isinstance(step, Reduce))
        return isinstance(last, Step) or bool(self.ranking) or any(map(self.is_of_row, own))

    @cached_property
    def spread(self) -> list[Loop]:
        """The loops of a row whose turns its teams may share, unless one of `unshared` runs."""
        loops = (part for part in self.parts if isinstance(part, Loop) and self._is_mergeable())
        return [loop for loop in loops if not loop.is_innermost and _is_free(loop)]

    @property
    def shares_meet(self) -> bool:
        """Whether a row has a step or a result that all the turns of those loops have in common."""
        own = (
            step for step in self.reductions if self.is_of_row(step) and not self.columns_of(step)
        )
        return any(own) or any(isinstance(part, Step) for part in self.parts)

    @property
    def unshared(self) -> list[Part]:
        """The parts for which a row must have one team."""
        loops = (part for part in self.parts if isinstance(part, Loop) and part not in self.spread)
        wide = (step for step in self.reductions if self.is_of_row(step) and self.columns_of(step))
        return [*loops, *wide, *self.shared]


def _only_stores_results(grid: Grid) -> bool:
    """Whether all the threads of a team may take the same step. It then overwrites no input."""
    steps = steps_in(grid.stage)
    return (
        all(type(step) is Store and not step.bounds for step in steps)
        and not any(load.args[0].op is INPUT for step in steps for load in step.loads)
        and all(isinstance(part, Step) or part.is_innermost for part in grid.parts)
        and len(grid.parts) == 1
    )


def _merged_by(grid: Grid, shared: Sequence[Reduce]) -> Iterator[Reduce]:
    """Yield the reductions of which only this stage reads the results, and each result once."""
    own = steps_in(grid.stage)
    for each in shared if _only_stores_results(grid) else ():
        steps = grid.schedule.steps
        reads = [(step, load) for step in steps for load in step.loads if load.args[0] is each.node]
        if all(s in own and not load.over and each.kept >= {*s.domain} for s, load in reads):
            yield each


def grids_of(schedule: Schedule) -> list[Grid]:
    grids = [Grid(schedule, stage) for stage in schedule.body]
    shared = [step for grid in grids for step in grid.shared]
    return [replace(grid, merges=tuple(_merged_by(grid, shared))) for grid in grids]


def _is_check(grid: Grid) -> bool:
    steps = steps_in(grid.stage)
    sources = (load.args[0] for step in steps for load in step.loads)
    return all(isinstance(s, Check) for s in steps) and all(each.op is INPUT for each in sources)


def launches_of(grids: Sequence[Grid], always_runs: Callable[[Part], bool]) -> list[list[Grid]]:
    """Group the stages that can share a launch. The first of a group gives the shape of its teams.

    A failed check ends the process's work on the GPU, so it need not come before the writes.
    """
    may_write_an_index = any(Kind.INTEGER in g.schedule.program.output_kinds for g in grids)
    hosts = [g for g in grids if always_runs(g.stage) and not (_is_check(g) or g.merges)]
    checks = [g for g in grids if _is_check(g) and g.cut is Cut.TILES] * bool(hosts)
    checks = [] if may_write_an_index else checks
    launches: list[list[Grid]] = []
    for grid in (each for each in grids if each not in checks):
        if grid.merges and launches and launches[-1][0].merges:
            launches[-1].append(grid)
        else:
            launches.append([grid, *(checks if grid in hosts[:1] else [])])
    return launches
