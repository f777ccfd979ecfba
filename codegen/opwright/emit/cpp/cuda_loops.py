"""Prints a tensor formula's loops for a GPU: a device function and a launch for each stage."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from opwright.compiler.forms.topk import TOP
from opwright.compiler.loops.cuda import CudaPlanner, Grid
from opwright.compiler.loops.nest import Pass
from opwright.compiler.loops.schedule import steps_in
from opwright.compiler.loops.steps import Overwrite, Reduce, Step
from opwright.emit.cpp.blocks import Block, Context
from opwright.emit.cpp.cuda_accumulators import CudaAccumulator
from opwright.emit.cpp.nests import NestWriter
from opwright.emit.cpp.rankings import CudaRanking
from opwright.emit.cpp.scans import CudaScanState
from opwright.emit.cpp.spelling import Namer, axis_word, literal

# The teams among which a scatter's positions are dealt out.
_OWNERS = 128


def _writer_of(step: Reduce) -> type[CudaAccumulator]:
    return CudaScanState if step.is_scan else CudaRanking if step.op is TOP else CudaAccumulator


def _lanes_may_meet(step: Step, lane: str) -> bool:
    if isinstance(step, Overwrite):
        return not step.is_by_lines
    return isinstance(step, Reduce) and step.is_scatter and lane not in step.kept


class CudaWriter(NestWriter):
    def __init__(self, context: Context, namer: Namer) -> None:
        steps = context.schedule.producers.values()
        self._own: dict[Step, CudaAccumulator] = {s: _writer_of(s)(context, s) for s in steps}
        super().__init__(context, namer, self._own)
        self.members = [line for each in self._own.values() for line in each.members(namer)]
        assert isinstance(context.planner, CudaPlanner)
        self._planner = context.planner
        self._owner = namer.fresh("owner")

    def functions(self) -> list[str]:
        top, run = (Block(self._context, self._namer.scope(), {}, {}) for _ in range(2))
        for number, grid in enumerate(self._planner.grids, 1):
            opening = f"__device__ void stage(Stage<{number}>, const Grid& grid) const {{"
            top.enclose(opening, self._stage(grid, top.inner()))
            top.lines.append("")
            condition = self._context.test(self._planner.when(grid.stage, ()))
            launch = self._launch(grid, number, run.inner())
            run.enclose(f"if ({condition}) {{" if condition else "{", launch)
        top.enclose("void run(const Device& device) {", run)
        return top.lines

    def _product(self, axes: Iterable[str]) -> str:
        return " * ".join(self._context.sizes[axis] for axis in axes) or "1"

    def _work(self, grid: Grid, own: Sequence[CudaAccumulator]) -> str:
        kept = self._product(loop.axis for loop in grid.rows if loop.axis not in grid.summed)
        paths = [self._schedule.paths[step] for step in steps_in(grid.stage)]
        lanes = self._schedule.nesting.ordered(
            p[-1].axis for p in paths if p and p[-1].is_innermost
        )
        widths = [self._context.sizes[axis] for axis in lanes] or ["1"]
        fields = {
            "kept_rows": f"{_OWNERS} * {kept}".removesuffix(" * 1") if grid.owned else kept,
            "summed_rows": self._product(e.axis for e in grid.rows if e.axis in grid.summed),
            "width": f"std::max({{{', '.join(widths)}}})" if len(widths) > 1 else widths[0],
            "is_tiled": literal(grid.is_tiled),
            "partials": " + ".join(term for each in own for term in each.partial_elements),
            "scratch": " + ".join(term for each in own for term in each.scratch_elements),
        }
        return ", ".join(f".{name} = {value}" for name, value in fields.items() if value)

    def _launch(self, grid: Grid, number: int, block: Block) -> Block:
        own = {step: self._own[step] for step in steps_in(grid.stage) if step in self._own}
        block.lines.append(
            f"const Grid grid({{{self._work(grid, [*own.values()])}}}, kLanes<Real>);"
        )
        for step, each in own.items():
            when = self._planner.when(step, self._schedule.paths[step][:1])
            block.lines += each.before_launch(self._context.test(when))
        block.lines.append(f"launch_stage<{number}>(device, *this, grid);")
        block.lines += (line for each in own.values() for line in each.after_launch())
        return block

    def _stage(self, grid: Grid, block: Block) -> Block:
        shared = [self._own[step] for step in grid.shared]
        singles = [each for each in shared if not each.columns]
        for each in singles:
            each.begin(block, "")
        row = block.inner()
        if grid.owned:
            row.lines.append(f"const int64_t {self._owner} = row.next_kept({_OWNERS});")
        for loop in reversed(grid.rows):
            kind = "summed" if loop.axis in grid.summed else "kept"
            size = self._context.sizes[loop.axis]
            name = row.define("int64_t", axis_word(loop.axis), f"row.next_{kind}({size})")
            row.loops = {**row.loops, loop.axis: name}
        for each in shared:
            if each.columns:
                each.begin(row, "")
        self._body(self._planner.row(grid), row)
        block.enclose("for_each_row(grid, [&](Row row) {", row, "});")
        for each in singles:
            each.hand_in(block)
        return block

    def _pass(self, loop: Pass, block: Block) -> None:
        if loop.owned:
            block.bind([loop.owned])
            self._pass(replace(loop, owned=None), guarded := block.inner())
            test = f"{block.known[loop.owned]}[0] % {_OWNERS} == {self._owner}"
            return block.enclose(f"if ({test}) {{", guarded)
        size = block.span(loop.axis, loop.bounds) + ".end" * bool(loop.bounds)
        inner, writer = self._turn(loop, block)
        if _lanes_may_meet(next(iter(loop.steps)), loop.axis):
            opening = f"for_all_lanes<Real>({size},"
        else:
            function = "for_lanes<Real>"
            if loop.direction:
                function = f"for_lanes_in_step<Real, {literal(loop.direction == 'backward')}>"
            opening = f"{function}({size}, are_dense({', '.join(writer.touched)}),"
        lambda_ = f"[&](int64_t {inner.loops[loop.axis]}, auto lanes) {{"
        return block.enclose(f"{opening} {lambda_}", inner, "});")
