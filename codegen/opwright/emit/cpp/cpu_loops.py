"""Prints a tensor formula's loops for the CPU."""

from collections.abc import Callable

from opwright.compiler.forms.topk import TOP
from opwright.compiler.loops.nest import For, Pass, Threads, When
from opwright.compiler.loops.nesting import bundle_of
from opwright.compiler.loops.steps import Reduce
from opwright.emit.cpp.accumulators import Accumulator
from opwright.emit.cpp.blocks import Block, Context
from opwright.emit.cpp.nests import NestWriter
from opwright.emit.cpp.rankings import Ranking
from opwright.emit.cpp.scans import ScanState
from opwright.emit.cpp.spelling import Namer, axis_word, literal


def _writer_of(step: Reduce) -> type[Accumulator]:
    return ScanState if step.is_scan else Ranking if step.op is TOP else Accumulator


class CpuWriter(NestWriter):
    def __init__(self, context: Context, namer: Namer) -> None:
        steps = context.schedule.producers.values()
        own = {s: _writer_of(s)(context, s) for s in steps}
        super().__init__(context, namer, dict(own.items()))
        #: The arrays that threads add to side by side. Their terms are counted once all have ended.
        self._shared: set[Accumulator] = set()

    def functions(self) -> list[str]:
        top, run = (Block(self._context, self._namer, {}, {}) for _ in range(2))
        self._body(self._context.planner.plan(), run)
        top.enclose("void run(const Threads& threads) const {", run)
        return top.lines

    def _work(self, threads: Threads, sizes: Callable[[str], str]) -> str:
        """Return that of one turn. Each tile is part of its axis, and does not count by itself."""
        return " + ".join(
            " * ".join([*(sizes(a) for a in axes if a not in self._schedule.tiles), str(cost)])
            for axes, cost in threads.work.items()
        )

    def _extent(self, loop: For | Pass, block: Block) -> str:
        span = block.span(loop.axis, loop.bounds)
        return f"threads, {span}, {self._work(loop.threads, block.size)}" if loop.threads else span

    def _twice(self, lines: list[str], lighter: When) -> list[str]:
        """In the first copy, constants hide the members that it assumes, so their tests fold."""
        flags = {self._context.wants[name]: True for name in lighter.outputs}
        flags |= {self._context.uniforms.member(test): holds for test, holds in lighter.options}
        test = " && ".join(name if holds else f"!{name}" for name, holds in flags.items())
        constants = [f"  constexpr bool {name} = {literal(each)};" for name, each in flags.items()]
        inside = [f"  {line}" for line in lines]
        return [f"if ({test}) {{", *constants, *inside, "} else {", *inside, "}"]

    def _pass(self, loop: Pass, block: Block) -> None:
        extent = self._extent(loop, block)
        inner, writer = self._turn(loop, block)
        writer.prefetch(loop.prefetch)
        own = [self._accumulators[step] for step in loop.steps if step in self._accumulators]
        totals = [each for each in own if each.is_in_register]
        parameters = [f"int64_t {inner.loops[loop.axis]}", "auto lanes"]
        parameters += (f"auto& {each.name}" for each in totals)
        vectors = "kSpaced" if writer.is_spaced else loop.unroll
        function = "for_lanes<Real>" if vectors == 1 else f"for_lanes<Real, {vectors}>"
        if loop.direction == "backward":
            function = f"for_lanes_backward<Real, {vectors}>"
        test = "are_plain" if writer.is_spaced else "are_dense"
        first = len(block.lines)
        if loop.is_copy:
            span = block.span(loop.axis, loop.bounds)
            block.lines.append(f"if (!copy_line({span}, {', '.join(writer.touched)}))")
        block.lines.append(f"{function}({extent}, {test}({', '.join(writer.touched)}),")
        opening, closing = "[=](", "}"
        if inner.skips:
            opening, closing = "math::skippable([=](auto any_lane, ", "})"
        elif writer.shifted and not loop.direction:
            opening, closing = f"sliding(in_range({', '.join(writer.shifted)}), [=](", "})"
        lambda_ = f"{'':{len(function)}} {opening}{', '.join(parameters)}) OPWRIGHT_STEP {{"
        block.enclose(lambda_, inner, f"{', '.join([closing, *(each.name for each in totals)])});")
        if loop.lighter:
            block.lines[first:] = self._twice(block.lines[first:], loop.lighter)
        size = block.size(loop.axis)
        carries = [f"{e.name}.carry();" for e in totals if len(e.start) < len(block.loops)]
        if carries and self._schedule.nesting.bundles:  # as for the groups of quantised weights
            *_, (axis, line) = block.loops.items()
            test = f"ends_block<Real>({line}, {block.size(axis)}, {size})"
            carries = [f"if ({test}) {{", *(f"  {each}" for each in carries), "}"]
        block.lines += carries
        sums = (each for each in own if not (each.is_scatter or isinstance(each, ScanState)))
        arrays = (each for each in sums if each.columns and each not in self._shared)
        block.lines += (f"{each.name}.count({size});" for each in arrays)

    def _tiles(self, loop: For, block: Block) -> tuple[str, Block, str]:
        """Return the extent of a loop over tiles, its scope, and the variable that counts them."""
        tile, sizes = self._schedule.tiles[loop.axis], self._context.sizes
        nesting = self._schedule.nesting
        bundle = (str(nesting.counts[a]) for a in nesting.bundles if bundle_of(a) == tile.axis)
        across = " * ".join([*(sizes[axis] for axis in tile.across), *bundle])
        given = ", ".join(filter(None, (sizes[tile.axis], across)))
        is_lane = tile.axis == nesting.lane
        made = (
            f"of_lanes({given}, {literal(tile.is_read_again)})" if is_lane else f"of_rows({given})"
        )
        if any(isinstance(each, For) and each.direction for each in loop.body):
            made += ".for_all(threads.available())"  # only they can share a scan
        tiles = block.define("Tiles", f"{axis_word(tile.axis)}_tiles", f"Tiles::{made}")
        inner = block.inner(loop.axis)
        turn = inner.namer.fresh("tile")
        inner.lines.append(f"const Tile {inner.loops[loop.axis]} = {tiles}[{turn}];")
        assert loop.threads
        work = self._work(
            loop.threads, lambda a: f"{tiles}.width" if a == tile.axis else block.size(a)
        )
        return f"threads, {tiles}.count, {work}", inner, turn

    def _for(self, loop: For, block: Block) -> None:
        if loop.axis in self._schedule.tiles:
            extent, inner, turn = self._tiles(loop, block)
        elif loop.threads:
            extent, inner = self._extent(loop, block), block.inner(loop.axis)
            turn = inner.loops[loop.axis]
        else:
            super()._for(loop, block)
            return
        assert loop.threads
        shared = [self._accumulators[step] for step in loop.threads.shared]
        self._shared.update(shared)
        self._inside(loop, inner)
        names = [self._accumulators[step].name for step in loop.threads.private]
        parameters = ", ".join([f"int64_t {turn}", *(f"auto& {n}" for n in names)])
        # With its own copy of the members, a row need not read them again after each store.
        function, captures = ("for_each", "=") if block.loops else ("for_each_row", "=, *this")
        captures += "".join(f", &{each.name}" for each in shared)
        opening = f"{function}({extent}, [{captures}]({parameters}) OPWRIGHT_STEP {{"
        block.enclose(opening, inner, f"{', '.join(['}', *names])});")
        for each in shared:
            axes = each.columns[each.columns.index(loop.axis) :]
            block.lines.append(f"{each.name}.count({' * '.join(map(block.size, axes))});")
