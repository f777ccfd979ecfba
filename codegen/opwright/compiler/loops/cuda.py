"""Plans the loops for a GPU: which run side by side, and what one team does for a row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opwright.compiler.forms.topk import TOP
from opwright.compiler.ir.expr import Expr
from opwright.compiler.loops import nest
from opwright.compiler.loops.planner import Planner
from opwright.compiler.loops.schedule import Loop, Path, Schedule, steps_in
from opwright.compiler.loops.steps import Overwrite, Reduce, Step, scans_among


@dataclass(frozen=True, slots=True)
class Grid:
    stage: Step | Loop
    #: The outer loops, of which each turn is one row.
    rows: Path
    #: The reductions that span the rows. Teams hold parts of them, which a later launch merges.
    shared: tuple[Reduce, ...]
    #: The axes of `rows` that one of those reduces.
    summed: frozenset[str]
    #: Whether no element of a row needs another, so that several teams can share the row.
    is_tiled: bool
    #: For a stage that only scatters: its position. Each team walks all turns, and takes the
    #: positions that it owns.
    owned: Expr | None


def _rows(schedule: Schedule, stage: Step | Loop, reductions: list[Reduce]) -> Path:
    rows, body = list[Loop](), [stage]
    while len(body) == 1 and isinstance(loop := body[0], Loop) and not loop.is_innermost:
        if loop.bounds or any(loop.axis in step.ordered for step in loop.steps):
            break
        for step in reductions:
            depth = len(schedule.start_of(step))
            if depth <= len(rows) and (depth or step.is_scatter or step.is_scan):
                return tuple(rows)
        rows.append(loop)
        body = list(loop.body)
    return tuple(rows)


def _is_tiled(schedule: Schedule, steps: list[Step]) -> bool:
    paths = [schedule.paths[step] for step in steps]
    if any(isinstance(step, Overwrite) for step in steps):
        return False
    if not all(path and path[-1].is_innermost for path in paths):
        return False
    lane, *others = {path[-1].axis for path in paths}
    held = {step.node for step in steps if isinstance(step, Reduce)}
    return not others and all(
        not any(load.args[0] in held and lane in load.over for load in step.loads)
        and (not isinstance(step, Reduce) or _reduces_in_tiles(schedule, step, lane))
        for step in steps
    )


def _reduces_in_tiles(schedule: Schedule, step: Reduce, lane: str) -> bool:
    if step.is_scatter:
        return lane in step.kept and not schedule.homes[step]
    return lane in step.kept or not (step.kept or step.is_scan or step.is_serial)


def _owned(schedule: Schedule, steps: list[Step]) -> Expr | None:
    if not all(isinstance(step, Reduce) and step.is_scatter for step in steps):
        return None
    position, *others = {step.values[1] for step in steps}
    lanes = {schedule.paths[step][-1].axis for step in steps}
    return None if others or position.uniform or lanes & position.axes else position


def _grid_of(schedule: Schedule, stage: Step | Loop) -> Grid:
    steps = steps_in(stage)
    reductions = [step for step in steps if isinstance(step, Reduce)]
    rows, is_tiled = _rows(schedule, stage, reductions), _is_tiled(schedule, steps)
    shared = tuple(s for s in reductions if not (s.is_serial or s.is_scan or schedule.start_of(s)))
    summed = frozenset(loop.axis for loop in rows if any(loop.axis not in s.kept for s in shared))
    owned = _owned(schedule, steps) if is_tiled else None
    return Grid(stage, rows, shared, summed, is_tiled, owned)


class CudaPlanner(Planner):
    skips = False

    def __init__(self, schedule: Schedule, *, has_mask: bool) -> None:
        super().__init__(schedule, has_mask=has_mask)
        #: One for each launch.
        self.grids = [_grid_of(schedule, stage) for stage in schedule.body]
        self._owned = {step: grid.owned for grid in self.grids for step in steps_in(grid.stage)}

    def _launch(self, grid: Grid) -> Iterator[nest.Statement]:
        body, when = self.row(grid), self.when(grid.stage, ())
        for loop in reversed(grid.rows):  # the teams take the rows in any order
            body = (nest.For(loop.axis, body, nest.Threads({}, grid.shared)),)
        reductions = (step for step in steps_in(grid.stage) if isinstance(step, Reduce))
        homes = {step: self.schedule.homes[step] for step in reductions}
        yield from (nest.Allocate(step, when) for step, home in homes.items() if not home)
        begins = (nest.Begin(step, when) for step in grid.shared)
        yield nest.If(when, (*begins, *body, *map(nest.Finish, grid.shared)))

    def plan(self) -> nest.Body:
        """Return the launches as loops, for the interpreter and the printer."""
        return tuple(each for grid in self.grids for each in self._launch(grid))

    def row(self, grid: Grid) -> nest.Body:
        """Return what a team does for one row. The launch begins and ends `grid.shared`."""
        if not grid.rows:
            scans = (s for s in scans_among(steps_in(grid.stage)) if not self.schedule.start_of(s))
            steps = (s for s in steps_in(grid.stage) if isinstance(s, Reduce) and s.op is TOP)
            rankings = [step for step in steps if not self.schedule.start_of(step)]
            begins = (nest.Begin(step, nest.When()) for step in (*scans, *rankings))
            return *begins, *self._run(grid.stage, ()), *map(nest.Finish, rankings)
        return self._body(grid.rows[-1].body, grid.rows)

    def _body(self, parts: Sequence[Step | Loop], path: Path) -> nest.Body:
        # One thread may next read or overwrite what another has just written or read.
        fenced = (each for part in parts for each in (nest.Barrier(), *self._part(part, path)))
        return tuple(fenced)[1:]

    def _outer(self, loop: Loop, path: Path) -> Iterator[nest.Statement]:
        body = self._body(loop.body, (*path, loop))
        yield nest.For(loop.axis, body, bounds=loop.bounds, direction=loop.direction)

    def _innermost(self, loop: Loop, path: Path) -> Iterator[nest.Statement]:
        steps, owned = self._steps(loop, path), self._owned[loop.steps[0]]
        yield nest.Pass(loop.axis, steps, owned=owned, bounds=loop.bounds, direction=loop.direction)
