"""Writes the row of one `topk`: its memory, each turn that fills it, and the selection."""

from collections.abc import Iterator

from opwright.compiler.loops.grids import Cut
from opwright.compiler.loops.steps import Reduce
from opwright.emit.cpp.accumulators import Accumulator
from opwright.emit.cpp.blocks import Block, Context
from opwright.emit.cpp.cuda_accumulators import CudaAccumulator, Place
from opwright.emit.cpp.spelling import Namer


class Ranking(Accumulator):
    _row_name = _wanted = ""

    @property
    def _length(self) -> str:
        return self._context.sizes[self._node.over[1]]

    @property
    def _count(self) -> str:
        return self._context.sizes[self._node.over[0]]

    def begin(self, block: Block, wanted: str) -> None:
        self._wanted = wanted
        self._row_name, self.name = (block.namer.fresh(f"{self._word}_{w}") for w in ("row", "end"))
        block.lines.append(f"const typename {self._type()}::Row {self._row_name}({self._length});")
        block.lines.append(f"{self._type()} {self.name}{{&{self._row_name}}};")

    def _finishing(self, block: Block, *counts: str) -> None:
        memory, ranks = self._context.buffers[self._node], self._node.over[0]
        line = f"{memory.name}.line({block.positions(memory, {ranks: 'kAlong'})})"
        test = f"if ({self._wanted}) " * bool(self._wanted)  # or else the row was never filled
        block.lines.append(f"{test}{self._row_name}.finish({', '.join([*counts, line])});")

    def finish(self, block: Block) -> None:
        self._finishing(block, self._count)


class CudaRanking(Ranking, CudaAccumulator):
    """It has no parts to merge as other reductions do. forms/ranking.cuh shares out a long row."""

    def __init__(self, context: Context, step: Reduce, place: Place) -> None:
        super().__init__(context, step, place)
        #: The member that holds its rows.
        self.rows = ""
        self.is_split = False
        self._may_split = step is self._grid.ranking and self._grid.cut is Cut.PHASES

    @property
    def _sizes_of_row(self) -> str:
        return f"{self._length}, {self._count}"

    @property
    def cut(self) -> str:
        return f"{self._type()}::cut_for({self._sizes_of_row})"

    def members(self, namer: Namer) -> Iterator[str]:
        yield from super().members(namer)
        self.rows = namer.fresh(f"{self._word}_rows")
        yield f"{self._type()} {self.rows};"

    @property
    def scratch_elements(self) -> list[str]:
        if_split = f"{self._type()}::scratch_for({self._sizes_of_row})"
        return [*super().scratch_elements, if_split if self._may_split else f"4 * {self._length}"]

    def before_launch(self, wanted: str) -> Iterator[str]:
        yield from super().before_launch(wanted)
        is_split = "grid.is_split" if self._may_split else "false"
        yield f"{self.rows}.allocate(device, grid, {self._sizes_of_row}, {is_split});"

    def end_tile(self, block: Block, phase: int) -> None:
        test = f"grid.phase == {phase}" + f" && ({self._wanted})" * bool(self._wanted)
        block.lines.append(f"if ({test}) {self._row_name}.end_tile(tile);")

    def finish(self, block: Block) -> None:
        self._finishing(block)

    def begin(self, block: Block, wanted: str) -> None:
        self._wanted = wanted
        self._row_name = block.define("auto", f"{self._word}_row", f"{self.rows}.of_team(grid)")

    def add(self, block: Block, value: str, target: str) -> str:
        return f"{self._row_name}.add({block.loops[self._node.over[1]]}, lanes, {value});"
