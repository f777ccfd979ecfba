"""Plans the loops for a GPU: what one team does for a row. grids.py says which teams there are."""

from collections.abc import Iterator, Sequence

from opwright.compiler.loops import nest
from opwright.compiler.loops.grids import Grid, grids_of, launches_of
from opwright.compiler.loops.planner import Planner
from opwright.compiler.loops.schedule import Loop, Path, Schedule, steps_in
from opwright.compiler.loops.steps import Overwrite, Reduce, Step


class CudaPlanner(Planner):
    def __init__(self, schedule: Schedule, *, has_mask: bool) -> None:
        super().__init__(schedule, has_mask=has_mask)
        #: One for each stage.
        self.grids = grids_of(schedule)
        self.launches = launches_of(self.grids, lambda stage: not self.when(stage, ()))
        self._spread = {loop for grid in self.grids for loop in self.spread(grid)}

    def when(self, part: Step | Loop, path: Path) -> nest.When:
        """No pass keeps a value for another, so one runs only if a step of its own is needed."""
        when = super().when
        whole = when(part, path)
        if not (isinstance(part, Loop) and part.is_innermost and self.schedule.paths[part]):
            return whole
        own = dict.fromkeys(when(step, path) for step in part.steps)
        if whole in own or not all(own) or all(each.options == whole.options for each in own):
            return whole
        return nest.When(either=tuple(own))

    def spread(self, grid: Grid) -> list[Loop]:
        """Return the loops that the teams of a row share in some calls."""
        return grid.spread if all(self.when(part, ()) for part in grid.unshared) else []

    def _spanning(self, grid: Grid, depth: int) -> list[Reduce]:
        """Return the reductions that begin outside the rows, within so many of their loops."""
        return [s for s in (*grid.shared, *grid.sorts) if len(self.schedule.start_of(s)) == depth]

    def _launch(self, grid: Grid) -> Iterator[nest.Statement]:
        body = self.row(grid)
        for depth in reversed(range(max(len(grid.rows), 1))):
            own = self._spanning(grid, depth)
            if grid.rows:  # the teams take the rows in any order
                threads = None if grid.sorts else nest.Threads({}, tuple(own))
                body = (nest.For(grid.rows[depth].axis, body, threads),)
            begins = (nest.Begin(step, self.when(step, ())) for step in own)
            body = (*begins, *body, *map(nest.Finish, own))
        for step in steps_in(grid.stage):
            if isinstance(step, Reduce) and not self.schedule.homes[step]:
                yield nest.Allocate(step, self.when(step, ()))
        yield nest.If(self.when(grid.stage, ()), body)

    def plan(self) -> nest.Body:
        """Return the launches as loops, for the interpreter and the printer."""
        return tuple(each for grid in self.grids for each in self._launch(grid))

    def row(self, grid: Grid) -> nest.Body:
        """Return what a team does for one row. The launch begins and ends `grid.shared`."""
        if grid.rows:
            return self._body(grid.parts, grid.rows)
        own = [step for step in grid.reductions if grid.is_of_row(step) and not step.is_scatter]
        begins = (nest.Begin(step, self.when(step, ())) for step in own)
        return *begins, *self._run(grid.stage, ()), *map(nest.Finish, own)

    def _body(self, parts: Sequence[Step | Loop], path: Path) -> nest.Body:
        # One thread may next read or overwrite what another has just written or read.
        fenced = (each for part in parts for each in (nest.Barrier(), *self._part(part, path)))
        return tuple(fenced)[1:]

    def _outer(self, loop: Loop, path: Path) -> Iterator[nest.Statement]:
        body, (inner, *others) = self._body(loop.body, (*path, loop)), loop.body
        threads = nest.Threads({}, ()) if loop in self._spread else None
        is_put = isinstance(loop.steps[0], Overwrite) and not (others or loop.bounds)
        limits = [each.limit for each in inner.bounds if is_put and each.is_upper]
        live = limits[0] if limits else None
        yield nest.For(loop.axis, body, threads, loop.bounds, direction=loop.direction, live=live)

    def _innermost(self, loop: Loop, path: Path) -> Iterator[nest.Statement]:
        yield nest.Pass(
            loop.axis,
            self._steps(loop, path),
            bounds=loop.bounds,
            edges=self._edges(loop),
            points=dict(self._points(loop)),
            shifts=self._shifts(loop),
            direction=loop.direction,
        )
