"""Writes the state of one scan, and each of its steps."""

from collections.abc import Iterator, Sequence

from opwright.emit.cpp.accumulators import Accumulator
from opwright.emit.cpp.blocks import LANE_TYPES, Block
from opwright.emit.cpp.cuda_accumulators import CudaAccumulator
from opwright.emit.cpp.spelling import literal


class ScanState(Accumulator):
    """It is a register, unless loops of other axes run inside that of the scan."""

    def _parameters(self) -> str:
        return self._step.op.accumulators[self._kind]

    def begin(self, block: Block, wanted: str) -> None:
        if not self.columns:
            self.name = block.namer.fresh(f"{self._word}_state")
            block.lines.append(f"Running{self._parameters()} {self.name};")
            return
        extent = ", ".join((*self._extent("", block.size), block.start(self.columns[-1])))
        memory = block.namer.fresh(f"{self._word}_state_memory")
        block.lines.append(f"RunningColumns{self._parameters()} {memory}({{{extent}}});")
        self.name = block.define("auto", f"{self._word}_states", f"{memory}.view()")

    def advance(self, outer: Block, block: Block, terms: Sequence[str]) -> str:
        """Take one step in `block`, and return the name of the scan's value there."""
        if not self.columns and block.lane:
            call = f"{self.name}.template along<{literal(self._node.value)}>(lanes, "
            if (
                terms[1:]
                and self._step.values[0].uniform
                and not self._context.schedule.nesting.on_gpu
            ):
                steady = f"{self.name}.template steady<{literal(self._node.value)}>({terms[0]})"
                terms = outer.define("auto", "factor", steady), terms[1]
        elif not self.columns:
            call = f"{self.name}.one("
        elif block.lane:
            row = outer.define("auto", f"{self._word}_row", f"{self.name}.row({self._row(block)})")
            call = f"{row}.each({block.loops[block.lane]}, "
        else:
            call = f"{self.name}.row({self._row(block)}).one({block.loops[self.columns[-1]]}, "
        name = block.define(LANE_TYPES[self._kind], self._word, f"{call}{', '.join(terms)})")
        block.known[self._result] = name
        return name

    def finish(self, block: Block) -> None:
        """Each step has given its value already."""


class CudaScanState(ScanState, CudaAccumulator):
    """One team takes all its steps, so it has no parts to merge."""

    def _partials_type(self) -> str:
        return f"RunningColumns{self._parameters()}" if self.columns else ""

    def before_launch(self, wanted: str) -> Iterator[str]:
        return super().before_launch("")

    def begin(self, block: Block, wanted: str) -> None:
        (CudaAccumulator if self.columns else ScanState).begin(self, block, wanted)
