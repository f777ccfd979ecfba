"""Writes the row of one `topk`: its memory, each turn that fills it, and the selection."""

from collections.abc import Iterator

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

    def begin(self, block: Block, wanted: str) -> None:
        self._wanted = wanted
        self._row_name, self.name = (block.namer.fresh(f"{self._word}_{w}") for w in ("row", "end"))
        block.lines.append(f"const typename {self._type()}::Row {self._row_name}({self._length});")
        block.lines.append(f"{self._type()} {self.name}{{&{self._row_name}}};")

    def finish(self, block: Block) -> None:
        memory, ranks = self._context.buffers[self._node], self._node.over[0]
        line = f"{memory.name}.line({block.positions(memory, {ranks: 'kAlong'})})"
        test = f"if ({self._wanted}) " * bool(self._wanted)  # or else the row was never filled
        block.lines.append(f"{test}{self._row_name}.finish({self._context.sizes[ranks]}, {line});")


class CudaRanking(Ranking, CudaAccumulator):
    """It has no parts to merge: one team takes a whole row, or else torch selects."""

    def __init__(self, context: Context, step: Reduce, place: Place) -> None:
        super().__init__(context, step, place)
        self._rows, self.is_split = "", False

    @property
    def cut(self) -> str:
        return f"{self._type()}::kCut"

    @property
    def selection(self) -> str:
        """What a launch needs to select between two phases."""
        return f"{self._rows}, {self._context.sizes[self._node.over[0]]}"

    def members(self, namer: Namer) -> Iterator[str]:
        yield from super().members(namer)
        self._rows = namer.fresh(f"{self._word}_rows")
        yield f"{self._type()} {self._rows};"

    @property
    def scratch_elements(self) -> list[str]:
        return [*super().scratch_elements, f"4 * {self._length}"]

    def before_launch(self, wanted: str) -> Iterator[str]:
        yield from super().before_launch(wanted)
        torch_selects = "grid.is_split" if self._step is self._grid.ranking else "false"
        yield f"{self._rows}.allocate(device, grid, {self._length}, {torch_selects});"

    def begin(self, block: Block, wanted: str) -> None:
        self._wanted = wanted
        self._row_name = block.define("auto", f"{self._word}_row", f"{self._rows}.of_team(grid)")

    def add(self, block: Block, value: str, target: str) -> str:
        return f"{self._row_name}.add({block.loops[self._node.over[1]]}, lanes, {value});"
