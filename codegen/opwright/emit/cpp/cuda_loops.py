"""Prints a tensor formula's loops for a GPU: a device function for each stage."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opwright.compiler.forms.gather import GROUPS
from opwright.compiler.forms.topk import TOP
from opwright.compiler.ir.expr import Expr
from opwright.compiler.loops.cuda import CudaPlanner
from opwright.compiler.loops.grids import Cut, Grid
from opwright.compiler.loops.groups import Groups, groups_of
from opwright.compiler.loops.nest import Barrier, Do, For, If, Pass, Statement
from opwright.compiler.loops.orders import order_of
from opwright.compiler.loops.schedule import Loop
from opwright.compiler.loops.steps import Overwrite, Reduce, Step
from opwright.emit.cpp.blocks import Block, Context
from opwright.emit.cpp.cuda_accumulators import (
    CudaAccumulator,
    CudaGrouping,
    Place,
    SharedAccumulator,
)
from opwright.emit.cpp.cuda_launches import LaunchWriter, OrderedRows
from opwright.emit.cpp.nests import NestWriter
from opwright.emit.cpp.passes import StepWriter
from opwright.emit.cpp.rankings import CudaRanking
from opwright.emit.cpp.scans import CudaScanState
from opwright.emit.cpp.spelling import Namer, axis_word, literal


def _writer_of(step: Reduce, grid: Grid) -> type[CudaAccumulator]:
    if step.is_scan:
        return CudaScanState
    if step.op in (TOP, GROUPS):
        return CudaRanking if step.op is TOP else CudaGrouping
    return SharedAccumulator if step in grid.shared else CudaAccumulator


def _lanes_may_meet(step: Step, lane: str) -> bool:
    if isinstance(step, Overwrite):
        return not step.is_by_lines
    return isinstance(step, Reduce) and step.is_scatter and lane not in step.kept


def _divided(grid: Grid) -> tuple[str, ...]:
    """Return the axes of the rows, but for the slowest of each number."""
    return *grid.kept[not grid.shared :], *grid.summed[1:]


def _stage(top: Block, number: int, task: Block) -> None:
    stage = top.inner()
    stage.enclose("for_each_task(grid, [&](Task task) {", task, "});")
    top.enclose(f"__device__ void stage(Stage<{number}>, const Grid& grid) const {{", stage)
    top.lines.append("")


class CudaWriter(NestWriter):
    def __init__(self, context: Context, namer: Namer) -> None:
        planner = context.planner
        assert isinstance(planner, CudaPlanner)
        merged_later = frozenset(step for grid in planner.grids for step in grid.merges)
        self._own: dict[Step, CudaAccumulator] = {}
        for grid in planner.grids:
            place = Place(grid, bool(planner.spread(grid)), merged_later)
            for step in (*grid.reductions, *grid.sorts):
                self._own[step] = _writer_of(step, grid)(context, step, place)
        super().__init__(context, namer, self._own)
        axes = dict.fromkeys(axis for grid in planner.grids for axis in _divided(grid))
        self._divisors = {axis: namer.fresh(f"{axis_word(axis)}_divisor") for axis in axes}
        self.members = [f"Divisor {name};" for name in self._divisors.values()]
        self._groups = groups_of(planner)
        self._group_size = namer.fresh("group_size") if self._groups else ""
        self.members += [f"Divisor {self._group_size};"] * bool(self._groups)
        self.members += (line for each in self._own.values() for line in each.members(namer))
        orders = {grid: order_of(grid) for grid in planner.grids}
        self._orders = {
            grid: OrderedRows(order, namer.fresh("row_order"), len(orders) + number)
            for number, (grid, order) in enumerate(orders.items(), 1)
            if order
        }
        self.members += (f"RowOrder<Real> {each.member};" for each in self._orders.values())
        tensors = ", ".join(f"decltype({name})" for name in context.operands.values())
        self.members.append(f"using Tensors = Types<{tensors}>;")
        self._planner = planner
        self._cut = Cut.NONE

    def functions(self) -> list[str]:
        top, run = (Block(self._context, self._namer.scope(), {}, {}) for _ in range(2))
        for number, grid in enumerate(self._planner.grids, 1):
            self._cut = grid.cut
            _stage(top, number, self._task(grid, top.inner()))
        for grid, rows in self._orders.items():
            _stage(top, rows.stage, self._key_of_row(grid, rows, top.inner()))
        launches = LaunchWriter(
            self._context, self._planner, self._own, self._divisors, self._orders
        )
        run.lines += self._joining(self._groups) if self._groups else ()
        top.enclose("void run(const Device& device) {", launches.write(run))
        return top.lines

    def _joining(self, groups: Groups) -> Iterator[str]:
        size = self._context.sizes[groups.loop.axis]
        yield f"{self._group_size} = Divisor({size});"
        tests = [f"{size} % kLanes<Real> == 0"]
        yield from self._context.joining(groups.axis, groups.loop.axis, groups.tensors, tests)

    def _begin_turn(self, loop: Pass, block: Block) -> Block:
        inner = super()._begin_turn(loop, block)
        if groups := self._groups:
            loops, axis = inner.loops, groups.axis
            text = f"{loops[axis]} + {self._group_size}.quotient({loops[loop.axis]})"
            inner.loops = {**loops, axis: inner.define("int64_t", "group", text)}
            inner.bind(groups.shared.values)
            inner.loops = loops
        return inner

    def _locate(self, block: Block, task: str, axes: Sequence[str], *, is_all: bool) -> None:
        """Take the positions along these axes off the number of a task."""
        for axis in reversed(axes):
            is_last = is_all and axis == axes[0]
            text = f"{task}.last()" if is_last else f"{task}.next({self._divisors[axis]})"
            block.loops = {**block.loops, axis: block.define("int64_t", axis_word(axis), text)}

    def _takes_terms(self, grid: Grid, step: Reduce, *more: str) -> str:
        phase = f"grid.runs({grid.phase_of(step)})" * (grid.cut is Cut.PHASES)
        wanted = self._context.test(self._planner.when(step, ()))
        tests = f"({wanted})" if "||" in wanted and phase else wanted, phase, *more
        return " && ".join(filter(None, tests))

    def _key_of_row(self, grid: Grid, rows: OrderedRows, block: Block) -> Block:
        number = block.define("int64_t", "number", "task.number")
        self._locate(block, "task", grid.kept, is_all=True)
        block.lines.append(f"{rows.member}.set_key({number}, {block.number(rows.order.key)});")
        return block

    def _task(self, grid: Grid, block: Block) -> Block:
        if self._planner.spread(grid):
            block.lines.append("const int64_t share = task.next(grid.shares);")
        if grid.cut is not Cut.NONE and grid.lanes:
            block.lines.append("const Tile tile = grid.next_tile(task);")
        if grid in self._orders:
            block.lines.append(f"task = {self._orders[grid].member}.row_in_turn(task);")
        self._locate(block, "task", grid.kept, is_all=not grid.shared)
        if not grid.shared:
            return self._row(grid, block)
        block.lines.append("const int64_t piece = task.last();")
        by_row = list(filter(grid.is_beside_pieces, grid.shared))
        with self._parts_of(grid, [step for step in grid.shared if step not in by_row], block):
            self._locate(row := block.inner(), "row", grid.summed, is_all=True)
            with self._parts_of(grid, by_row, row):
                self._row(grid, row)
            block.enclose("for_each_row(grid, piece, [&](Task row) {", row, "});")
        return block

    @contextmanager
    def _parts_of(self, grid: Grid, steps: Sequence[Reduce], block: Block) -> Iterator[None]:
        """Begin a part of each of these reductions, and then hand it in."""
        for step in steps:
            self._own[step].begin(block, self._takes_terms(grid, step))
        yield
        for step in steps:
            own = self._own[step]
            assert isinstance(own, SharedAccumulator)
            own.hand_in(
                block, self._takes_terms(grid, step, "tile.number == 0" * own.is_of_first_tile)
            )

    def _guarded(self, block: Block, test: str, statement: Statement) -> None:
        if isinstance(statement, Do):  # what follows may need the same values
            block.bind(each for each in statement.step.values if not each.uniform)
        if isinstance(statement, If):
            own = self._context.test(statement.when)
            test += f" && ({own})" if "||" in own else f" && {own}" * bool(own)
        body = statement.body if isinstance(statement, If) else (statement,)
        block.enclose(f"if ({test}) {{", self._body(body, block.inner()))

    def _row(self, grid: Grid, block: Block) -> Block:
        if grid.cut is Cut.PHASES:
            return self._row_in_phases(grid, block)
        if self._groups:
            return self._body((self._groups.loop,), block)
        has_shares = bool(self._planner.spread(grid)) and grid.shares_meet
        for statement in self._planner.row(grid):
            if has_shares and isinstance(statement, Barrier):
                block.lines.append("team::barrier(grid.row_threads());")
            elif has_shares and isinstance(statement, Do):
                self._guarded(block, "share == 0", statement)
            else:
                self._body((statement,), block)
        return block

    def _row_in_phases(self, grid: Grid, block: Block) -> Block:
        passes, phase = [part for part in grid.phased if isinstance(part, Loop)], 0
        for statement in self._planner.row(grid):
            if grid.ranking and phase == len(passes):
                self._cut = Cut.NONE
                self._body((statement,), block)
            elif isinstance(statement, Do):
                self._guarded(block, f"grid.runs({phase}) && tile.number == 0", statement)
            elif isinstance(statement, If | Pass):
                self._guarded(block, f"grid.runs({phase})", statement)
                for step in passes[phase].steps:
                    if (own := self._own.get(step)) and own.is_split:
                        own.merge_tiles(block, phase)
                    elif isinstance(own, CudaRanking):
                        own.end_tile(block, phase)
                if passes[phase + 1 :] or grid.ends_without_pass:
                    block.lines.append(f"if (grid.phase == {phase}) return;")
                phase += 1
            else:
                self._body((statement,), block)
        return block

    def _for(self, loop: For, block: Block) -> None:
        if not (loop.threads or loop.live):
            return super()._for(loop, block)
        size, inner = self._context.sizes[loop.axis], self._inside(loop, block.inner(loop.axis))
        turn = inner.loops[loop.axis]
        if not loop.live:
            counting = f"{turn} = share; {turn} < {size}; {turn} += grid.shares.size"
            block.lines.append("OPWRIGHT_ONE_COPY")
            return block.enclose(f"for (int64_t {counting}) {{", inner)
        search = f"for_each_where<Real>({size}, {self._search(loop.axis, loop.live, block)},"
        return block.enclose(f"{search} [&](int64_t {turn}) {{", inner, "});")

    def _search(self, axis: str, live: Expr, block: Block) -> str:
        """Define the test of a pack of turns. Return its lines' density, and its name."""
        test = block.inner(axis, is_lane=True)
        writer = StepWriter(block, test, self._own, {})
        writer.load_for([live])
        (limit,) = test.values([live])
        test.lines.append(f"return Bool({limit} > Long(0));")
        name, parameters = block.namer.fresh("has_work"), f"int64_t {test.loops[axis]}, auto lanes"
        block.enclose(f"const auto {name} = [&]({parameters}) OPWRIGHT_BODY {{", test, "};")
        return f"are_dense({', '.join(writer.touched)}), {name}"

    def _pass(self, loop: Pass, block: Block) -> None:
        span = block.span(loop.axis, loop.bounds)
        span = span if self._cut is Cut.NONE else f"tile.before({span})"
        inner, writer = self._turn(loop, block)
        is_aligned = all(each.is_upper for each in loop.bounds)
        density = f"are_dense({', '.join(writer.touched)})" if is_aligned else "Unaligned{}"
        if any(_lanes_may_meet(step, loop.axis) for step in loop.steps):
            opening = f"for_lanes_in_order({span},"
        elif loop.direction:
            end, is_reversed = (
                span + ".end" * bool(loop.bounds),
                literal(loop.direction == "backward"),
            )
            opening = f"for_lanes_in_step<Real, {is_reversed}>({end}, {density},"
        elif self._cut in (Cut.PACKS, Cut.MERGE):
            pack = f"own_pack<Real>({span})" if self._cut is Cut.PACKS else span
            opening = f"for_pack<Real>({pack}, {density},"
        else:
            opening = f"for_lanes<Real>({span}, {density},"
        lambda_ = f"[&](int64_t {inner.loops[loop.axis]}, auto lanes) OPWRIGHT_BODY {{"
        block.enclose(f"{opening} {lambda_}", inner, "});")
