"""Prints what the host does for a tensor formula on a GPU: grids, scratch and launches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from opwright.compiler.loops.cuda import CudaPlanner
from opwright.compiler.loops.grids import Cut, Grid, Part
from opwright.compiler.loops.orders import RowOrder
from opwright.compiler.loops.schedule import Loop, steps_in
from opwright.compiler.loops.steps import Overwrite, Step, scans_among
from opwright.emit.cpp.blocks import Block, Context
from opwright.emit.cpp.cuda_accumulators import CudaAccumulator, SharedAccumulator, call
from opwright.emit.cpp.rankings import CudaRanking

# The team of a `put` looks through all its values, which a warp does at once.
_PUTTING_THREADS = 32


class OrderedRows(NamedTuple):
    order: RowOrder
    #: The member that holds it, and the number of the stage that stores its keys.
    member: str
    stage: int


def _largest(numbers: Iterable[str]) -> str:
    first, *others = dict.fromkeys(numbers)
    return f"std::max<int64_t>({{{', '.join([first, *others])}}})" if others else first


class LaunchWriter:
    """`divisors` has the member by which a thread divides, for each axis that needs one."""

    def __init__(
        self,
        context: Context,
        planner: CudaPlanner,
        accumulators: Mapping[Step, CudaAccumulator],
        divisors: Mapping[str, str],
        orders: Mapping[Grid, OrderedRows],
    ) -> None:
        self._context, self._planner = context, planner
        self._accumulators, self._divisors, self._orders = accumulators, divisors, orders

    def _wanted(self, part: Part) -> str:
        return self._context.test(self._planner.when(part, ()))

    def _operand(self, part: Part) -> str:
        """Return that test as an operand of `?`."""
        return f"({test})" if " " in (test := self._wanted(part)) else test

    def _product(self, axes: Iterable[str]) -> str:
        return " * ".join(self._context.sizes[axis] for axis in axes)

    def _own(self, grid: Grid) -> dict[Step, CudaAccumulator]:
        return {s: self._accumulators[s] for s in steps_in(grid.stage) if s in self._accumulators}

    def _partials(self, grid: Grid) -> Iterator[str]:
        for step, each in self._own(grid).items():
            if isinstance(each, SharedAccumulator) and not each.is_by_row:
                wanted, count = self._operand(step), each.partial_elements
                yield f"({wanted} ? {count} : 0)" if wanted else count

    def _turns(self, grid: Grid) -> str:
        if not (loops := self._planner.spread(grid)):
            return ""
        turns = _largest(self._context.sizes[loop.axis] for loop in loops)
        unshared = " || ".join(dict.fromkeys(map(self._operand, grid.unshared)))
        return f"{unshared} ? 1 : {turns}" if unshared else turns

    def _ranking(self, grid: Grid) -> CudaRanking | None:
        own = grid.ranking and grid.cut is Cut.PHASES and self._accumulators[grid.ranking]
        return own if isinstance(own, CudaRanking) else None

    def _cut(self, grid: Grid) -> str:
        if ranking := self._ranking(grid):
            return ranking.cut
        return f"Cut::k{grid.cut.name.title()}" * (grid.cut is not Cut.NONE)

    def _work(self, grid: Grid, launch: Sequence[Grid]) -> str:
        schedule, own, is_first = grid.schedule, self._own(grid).values(), grid is launch[0]
        kept, wanted = self._product(grid.kept), self._operand(grid.stage)
        merged = [self._accumulators[step] for each in launch for step in each.merges]
        parts = [each.parts for each in merged if isinstance(each, SharedAccumulator)]
        puts = (s for s in steps_in(grid.stage) if isinstance(s, Overwrite) and s.bounds)
        team_size = str(_PUTTING_THREADS) * any(puts)
        loops = (part for part in grid.parts if isinstance(part, Loop))
        scans = scans_among(grid.reductions)
        fields = {
            "kept_rows": f"{wanted} ? {kept or 1} : 0" if wanted and launch[1:] else kept,
            "summed_rows": self._product(grid.summed),
            "width": _largest(self._context.sizes[a] for a in grid.lanes) if grid.lanes else "",
            "cut": self._cut(grid),
            "turns": self._turns(grid),
            "shares_meet": "true" * bool(self._planner.spread(grid) and grid.shares_meet),
            "has_loops": "true" * any(not each.is_innermost for each in loops),
            "partials": " + ".join(self._partials(grid)),
            "are_of_rows": "true" * any(map(schedule.start_of, grid.shared)),
            "is_scan_gradient": "true" * bool(self._context.is_gradient and grid.summed and scans),
            "scratch": " + ".join(term for each in own for term in each.scratch_elements),
            "merged": _largest(parts) if parts and is_first else "",
            "team_size": team_size if is_first else "grid.team_size",
        }
        return ", ".join(f".{name} = {value}" for name, value in fields.items() if value)

    def _phases(self, grid: Grid) -> Iterator[str]:
        """Yield, for each, whether it has a pass to run."""
        passes = [part for part in grid.phased if isinstance(part, Loop)]
        yield from (self._wanted(each) or "true" for each in passes)
        if grid.ends_without_pass and not grid.ranking:
            yield "false"

    def _launch(self, launch: Sequence[Grid], block: Block) -> Block:
        first, own = launch[0], self._own(launch[0])
        names = ["grid", *(block.namer.fresh("other_grid") for _ in launch[1:])]
        for grid, name in zip(launch, names, strict=True):
            work = self._work(grid, launch)
            block.lines.append(f"Grid {name}(device, {{{work}}}, kLanes<Real>);")
        if rows := self._orders.get(first):
            counts = map(self._product, (first.kept, *rows.order[1:]))
            find = call(f"{rows.member}.template find<{rows.stage}>", "device, *this", *counts)
            block.lines.append(find + ";")
        for step, each in own.items():
            block.lines += each.before_launch(self._operand(step))
            if each.is_split:
                block.lines.append(
                    each.before_phases(self._operand(first.schedule.paths[step][-1]))
                )
        numbers = ", ".join(str(self._planner.grids.index(grid) + 1) for grid in launch)
        phases = f"{{{', '.join(self._phases(first))}}}" * (first.cut is Cut.PHASES)
        ranked = ranking.rows if (ranking := self._ranking(first)) else ""
        function = f"launch_{'ranking' if ranked else 'phases' if phases else 'stages'}<{numbers}>"
        block.lines.append(call(function, "device, *this", phases, ranked, *names) + ";")
        for step, each in own.items():
            block.lines += each.after_launch(self._wanted(step))
        return block

    def write(self, block: Block) -> Block:
        for axis, name in self._divisors.items():
            block.lines.append(f"{name} = Divisor({self._context.sizes[axis]});")
        for launch in self._planner.launches:
            wanted = "" if launch[1:] else self._wanted(launch[0].stage)
            block.enclose(
                f"if ({wanted}) {{" if wanted else "{", self._launch(launch, block.inner())
            )
        return block
