"""Writes one reduction for a GPU, whose memory the host must allocate before the launch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opwright.compiler.loops.grids import Cut, Grid
from opwright.compiler.loops.steps import Reduce
from opwright.emit.cpp.accumulators import Accumulator
from opwright.emit.cpp.blocks import LANE_TYPES, Block, Context, Memory
from opwright.emit.cpp.spelling import Namer


@dataclass(frozen=True, slots=True)
class Place:
    """The stage of a reduction."""

    grid: Grid
    #: Whether the teams of a row share its loops.
    has_shares: bool
    #: The reductions whose readers merge their partial results.
    merged_later: frozenset[Reduce]


def call(function: str, *arguments: str) -> str:
    return f"{function}({', '.join(filter(None, arguments))})"


class CudaAccumulator(Accumulator):
    """A reduction within one row. Its memory is a member of the formula's struct."""

    def __init__(self, context: Context, step: Reduce, place: Place) -> None:
        super().__init__(context, step)
        self._grid, self._place = place.grid, place
        self._held = context.schedule.held_axes(step)
        self.columns = self._grid.columns_of(step)
        self._is_lanewise = self._grid.is_lanewise(step)
        self.is_in_register = self._is_lanewise or not (self.is_scatter or self.columns)
        #: Whether the tiles of a long row each give a part of it.
        self.is_split = self._grid.is_phased(step) and self._grid.is_of_row(step)
        self._buffer = self._partials = self._merged = ""

    def _sizes(self, axes: tuple[str, ...]) -> list[str]:
        return [self._context.sizes[axis] for axis in axes]

    def _partials_type(self) -> str:
        if self.is_split:
            return f"Partials<Real, {self._type()}, {len(self._grid.rows)}>"
        is_in_memory = self.columns and not (self.is_scatter or self._is_lanewise)
        return f"OwnColumns<{self._type()}>" if is_in_memory else ""

    def _has_buffer(self) -> bool:
        stays = self._is_lanewise and self.home == self.start
        return not self.home or (bool(self._held) and not stays)

    def members(self, namer: Namer) -> Iterator[str]:
        if self._has_buffer():
            self._buffer = namer.fresh(f"{self._word}_memory" if self.home else self._word)
            self._context.buffers[self._node] = Memory(self._buffer, self._held)
            yield f"{self._buffer_type(self._held)} {self._buffer};"
        if type_ := self._partials_type():
            self._partials = namer.fresh(f"{self._word}_parts")
            yield f"{type_} {self._partials};"

    @property
    def scratch_elements(self) -> list[str]:
        """What a team holds of it."""
        own = [self._product(self.columns)] * bool(self._partials and self.columns)
        copies = 2 if self.is_scatter else 1  # a scatter holds an error beside each sum
        return own + [self._product(self._held)] * (copies if self._buffer and self.home else 0)

    def before_launch(self, wanted: str) -> Iterator[str]:
        sizes = self._sizes(self._held)
        if self._buffer and self.home:
            yield call(f"{self._buffer}.allocate_for_teams", "device, grid", *sizes) + ";"
        elif self._buffer:
            guard = f"if ({wanted}) " * bool(wanted and self.is_scatter)
            yield guard + call(f"{self._buffer}.allocate", "device", *sizes) + ";"
            yield from [f"{guard}{self._buffer}.clear(device);"] * self.is_scatter
        if self._partials and self.columns:
            extent = self._extent(wanted, self._context.sizes.__getitem__)
            yield call(f"{self._partials}.allocate", "device, grid", *extent) + ";"

    def before_phases(self, has_pass: str) -> str:
        tiles = f"({has_pass} ? grid.tiles.size : 1)" if has_pass else "grid.tiles.size"
        rows = self._sizes(tuple(loop.axis for loop in self._grid.rows))
        allocate = call(f"{self._partials}.allocate", "device", tiles, "1", *rows)
        return f"if (grid.is_split) {allocate};"

    def after_launch(self, wanted: str) -> Iterator[str]:
        yield from ()

    @property
    def _has_tiled_columns(self) -> bool:
        is_cut = self._grid.cut is not Cut.NONE and not self._grid.ranking
        return is_cut and self.columns[-1] in self._grid.lanes

    def _span(self) -> str:
        """Return the columns that the team has."""
        size = self._context.sizes[self.columns[-1]]
        return f"tile.before({size})" if self._has_tiled_columns else size

    def allocate(self, block: Block, wanted: str) -> None:
        if self._buffer:
            name = block.define("auto", self._word, f"{self._buffer}.of_team(grid)")
            self._context.buffers[self._node] = Memory(name, self._held)
            if self.is_scatter:
                block.lines.append(f"{f'if ({wanted}) ' * bool(wanted)}{name}.clear();")

    def begin(self, block: Block, wanted: str) -> None:
        if self.is_in_register:
            self.name = block.namer.fresh(f"{self._word}_so_far")
            type_ = f"Lanewise<{self._type()}>" if self._is_lanewise else self._type()
            block.lines.append(f"{type_} {self.name};")
        else:
            text = f"{self._partials}.of_team(grid, {self._span()})"
            self.name = block.define("auto", f"{self._word}_so_far", text)

    def target(self, outer: Block, inner: Block) -> str:
        return self.name if self._is_lanewise else super().target(outer, inner)

    def merge_tiles(self, block: Block, phase: int) -> None:
        rows = (block.loops[loop.axis] for loop in self._grid.rows)
        since = f"grid.phase - {phase}".removesuffix(" - 0")
        text = call(f"{self._partials}.of_row", self.name, since, "tile.number", *rows)
        self._merged = block.define("auto", f"{self._word}_merged", text)

    def finish(self, block: Block) -> None:
        memory, divisor = self._context.buffers.get(self._node), self._divisor
        if memory and self.columns:
            first = block.positions(memory, dict.fromkeys(self.columns, "0"))
            pack = f"own_pack<Real>({self._span()})" * self._is_lanewise
            results = f"{memory.name}.address({first})"
            block.lines.append(call(f"{self.name}.finish", pack, results, divisor) + ";")
            return
        is_shared_out = self._place.has_shares and self._grid.is_of_row(self._step)
        merged = self._merged or call(f"{self.name}.merged", "grid.row_threads()" * is_shared_out)
        total = call("total_of", merged, divisor)
        if self._is_lanewise:
            total = f"{self.name}.total({divisor})"
        name = block.known[self._result] = block.define(LANE_TYPES[self._kind], self._word, total)
        if memory:
            block.lines.append(call(f"{memory.name}.set", name, block.positions(memory, {})) + ";")


class SharedAccumulator(CudaAccumulator):
    """A reduction across rows. Each piece of the rows gives a part of it."""

    def __init__(self, context: Context, step: Reduce, place: Place) -> None:
        super().__init__(context, step, place)
        #: The kept rows that it reduces all the same.
        self._across = tuple(axis for axis in self._grid.kept if axis not in step.kept)
        #: Whether each row hands in its own part, and not each piece.
        self.is_by_row = self._grid.is_beside_pieces(step)
        path = context.schedule.paths[step]
        is_cut = self._grid.cut is not Cut.NONE
        self._has_tiles = is_cut and path[-1].is_innermost and not self.columns
        #: Whether the first tile of a row takes all its terms.
        self.is_of_first_tile = is_cut and not path[-1].is_innermost

    def _type(self) -> str:
        is_short = self.columns and super()._type() == "Sum<Real>"
        return "ShortSum<Real>" if is_short else super()._type()

    def _partials_type(self) -> str:
        return f"Partials<Real, {self._type()}, {len(self._held)}{', true' * bool(self.columns)}>"

    def _has_buffer(self) -> bool:
        return self._step not in self._place.merged_later

    def members(self, namer: Namer) -> Iterator[str]:
        yield from super().members(namer)
        self._context.buffers.setdefault(self._node, Memory(self._partials, self._held))

    @property
    def scratch_elements(self) -> list[str]:
        return []

    @property
    def partial_elements(self) -> str:
        return self._product(self.columns)

    @property
    def parts(self) -> str:
        return f"{self._partials}.parts()"

    def before_launch(self, wanted: str) -> Iterator[str]:
        pieces = "1" if self.is_by_row else "grid.pieces"
        counts = pieces, *self._sizes(self._across), *["grid.tiles.size"] * self._has_tiles
        parts = f"{wanted} ? {' * '.join(counts)} : 0" if wanted else " * ".join(counts)
        sizes = self._sizes(self._held)
        yield (
            call(f"{self._partials}.allocate", "device", parts, self._divisor or "1", *sizes) + ";"
        )
        if len(self.columns) == 1 and not self._is_lanewise:
            most = "grid.tile_width" if self._has_tiled_columns else sizes[-1]
            yield f"{f'if ({wanted}) ' * bool(wanted)}{self._partials}.reserve(grid, {most});"

    def after_launch(self, wanted: str) -> Iterator[str]:
        if self._buffer:
            guard = f"if ({wanted}) " * bool(wanted)
            yield guard + call(f"{self._buffer}.allocate", "device", *self._sizes(self._held)) + ";"
            yield f"{guard}{self._partials}.finish(device, {self._buffer});"

    def _where(self, loops: Mapping[str, str]) -> list[str]:
        """Return the number of the team's part, and the position of its first result."""
        part = "0" if self.is_by_row else "piece"
        steps = [(self._context.sizes[axis], loops[axis]) for axis in self._across]
        for size, own in (*steps, *[("grid.tiles.size", "tile.number")] * self._has_tiles):
            part = f"{f'({part})' if ' ' in part else part} * {size} + {own}"
        return [part, *("0" if axis in self.columns else loops[axis] for axis in self._held)]

    def _address(self, block: Block) -> str:
        return call(f"{self._partials}.address", *self._where(block.loops))

    def begin(self, block: Block, wanted: str) -> None:
        if self.is_in_register:
            return super().begin(block, wanted)
        rows, _ = self._extent(wanted, self._context.sizes.__getitem__)
        text = call(f"{self._partials}.columns", self._address(block), rows, self._span())
        self.name = block.define("auto", f"{self._word}_so_far", text)
        return None

    def hand_in(self, block: Block, wanted: str) -> None:
        """After the last row of its part."""
        if not self.columns:
            text = call(f"{self._partials}.put", self.name, *self._where(block.loops))
        else:
            pack = f"own_pack<Real>({self._span()})" * self._is_lanewise
            text = call(f"{self.name}.hand_in", pack, self._address(block))
        block.lines.append(f"{f'if ({wanted}) ' * bool(wanted)}{text};")


class CudaGrouping(CudaAccumulator):
    """The kernel stores the positions of a scatter's terms, and the host has them sorted."""

    def __init__(self, context: Context, step: Reduce, place: Place) -> None:
        super().__init__(context, step, place)
        self._terms, self.is_split, self._is_lanewise = step.node.over[1:], False, False

    def _partials_type(self) -> str:
        return f"Positions<Real, {len(self._terms)}>"

    def before_launch(self, wanted: str) -> Iterator[str]:
        guard = f"if ({wanted}) " * bool(wanted)
        for name, axes in ((self._buffer, self._held), (self._partials, self._terms)):
            yield guard + call(f"{name}.allocate", "device", *self._sizes(axes)) + ";"

    def after_launch(self, wanted: str) -> Iterator[str]:
        sizes = self._product(self._terms), self._context.sizes[self._node.name]
        sort = call(f"{self._partials}.sort", "device", self._buffer, *sizes)
        yield f"{f'if ({wanted}) ' * bool(wanted)}{sort};"

    def target(self, outer: Block, inner: Block) -> str:
        places = inner.positions(Memory(self._partials, self._terms), {}, "kAlong")
        return outer.define("auto", "positions", f"{self._partials}.line({places})")

    def add(self, block: Block, value: str, target: str) -> str:
        if not block.lane:
            places = block.positions(Memory(self._partials, self._terms), {})
            return f"{self._partials}.set({value}, {places});"
        return f"{target}.store({block.loops[block.lane]}, as_some<Real>(lanes), {value});"
