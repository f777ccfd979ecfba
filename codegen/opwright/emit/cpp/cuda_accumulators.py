"""Writes one reduction for a GPU, whose memory the host must allocate before the launch."""

from collections.abc import Iterator

from opwright.compiler.loops.steps import Reduce
from opwright.emit.cpp.accumulators import Accumulator
from opwright.emit.cpp.blocks import Block, Context, Memory
from opwright.emit.cpp.spelling import Namer


class CudaAccumulator(Accumulator):
    """Its buffer and its partial results are members of the formula's struct."""

    def __init__(self, context: Context, step: Reduce) -> None:
        super().__init__(context, step)
        self._held = context.schedule.held_axes(step)
        #: Whether it spans the rows of its stage.
        self.is_shared = not (self.start or self.is_scatter)
        self._buffer = self._partials = ""

    def _type(self) -> str:
        is_short = self.is_shared and self.columns and super()._type() == "Sum<Real>"
        return "ShortSum<Real>" if is_short else super()._type()

    def _partials_type(self) -> str:
        return f"Partials<{self._type()}>"

    def members(self, namer: Namer) -> Iterator[str]:
        if self._held or not self.home:
            self._buffer = namer.fresh(f"{self._word}_memory" if self.home else self._word)
            self._context.buffers[self._node] = Memory(self._buffer, self._held)
            yield f"{self._buffer_type(self._held)} {self._buffer};"
        if self.is_shared or (self.columns and not self.is_scatter):
            self._partials = namer.fresh(f"{self._word}_parts")
            yield f"{self._partials_type()} {self._partials};"

    @property
    def partial_elements(self) -> list[str]:
        return [self._product(self.columns)] * self.is_shared

    @property
    def scratch_elements(self) -> list[str]:
        """What a team holds of it."""
        own = [self._product(self.columns)] * bool(self._partials and not self.is_shared)
        copies = 2 if self.is_scatter else 1  # a scatter holds an error beside each sum
        return own + [self._product(self._held)] * (copies if self._buffer and self.home else 0)

    def before_launch(self, wanted: str) -> Iterator[str]:
        sizes = [self._context.sizes[axis] for axis in self._held]
        if self._buffer and self.home:
            yield f"{self._buffer}.allocate_for_teams({', '.join(['device', 'grid', *sizes])});"
        elif self._buffer:
            yield f"{self._buffer}.allocate({', '.join(['device', *sizes])});"
            yield from [f"{self._buffer}.clear(device);"] * self.is_scatter
        if self._partials:
            pieces = "grid.pieces" if self.columns else "grid.teams * grid.tiles"
            count = pieces if self.is_shared else "grid.teams"
            # A register takes any terms.
            extent = self._extent(wanted if self.columns else "", self._context.sizes.__getitem__)
            yield f"{self._partials}.allocate(device, {count}, {', '.join(extent)});"
            yield from [f"{self._partials}.clear(device);"] * bool(self.is_shared and self.columns)

    def after_launch(self) -> Iterator[str]:
        if self.is_shared:
            arguments = filter(None, ("device", f"{self._buffer}.data()", self._divisor))
            yield f"{self._partials}.finish({', '.join(arguments)});"

    def allocate(self, block: Block, wanted: str) -> None:
        if self._buffer:
            name = block.define("auto", self._word, f"{self._buffer}.of_team()")
            self._context.buffers[self._node] = Memory(name, self._held)
            if self.is_scatter:
                block.lines.append(f"{f'if ({wanted}) ' * bool(wanted)}{name}.clear();")

    def begin(self, block: Block, wanted: str) -> None:
        if not self.columns:
            return super().begin(block, wanted)
        own = "of(row.piece)" if self.is_shared else "of_team()"
        self.name = block.define("auto", f"{self._word}_so_far", f"{self._partials}.{own}")
        return None

    def hand_in(self, block: Block) -> None:
        """After a team's last row."""
        block.lines.append(f"{self._partials}.put({self.name});")
