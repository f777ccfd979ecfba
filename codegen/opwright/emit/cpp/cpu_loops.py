"""Prints a tensor formula's loops for the CPU."""

from opwright.compiler.loops.nest import For, Pass, Threads
from opwright.emit.cpp.accumulators import Accumulator
from opwright.emit.cpp.blocks import Block, Context
from opwright.emit.cpp.nests import NestWriter
from opwright.emit.cpp.spelling import Namer


class CpuWriter(NestWriter):
    def __init__(self, context: Context, namer: Namer) -> None:
        steps = context.schedule.producers.values()
        super().__init__(context, namer, {step: Accumulator(context, step) for step in steps})

    def functions(self) -> list[str]:
        top, run = (Block(self._context, self._namer, {}, {}) for _ in range(2))
        self._body(self._context.planner.plan(), run)
        top.enclose("void run(const Threads& threads) const {", run)
        return top.lines

    def _extent(self, axis: str, threads: Threads | None) -> str:
        sizes = self._context.sizes
        if not threads:
            return sizes[axis]
        terms = (
            " * ".join([*(sizes[a] for a in axes), str(n)]) for axes, n in threads.work.items()
        )
        return f"threads, {sizes[axis]}, {' + '.join(terms)}"

    def _pass(self, loop: Pass, block: Block) -> None:
        (inner, writer), prefetch = self._turn(loop, block), loop.prefetch
        writer.look_ahead(prefetch.own)
        writer.prefetch(prefetch.next_loads, prefetch.next_stores, prefetch.row)
        own = [self._accumulators[step] for step in loop.steps if step in self._accumulators]
        totals = [each for each in own if each.is_in_register]
        parameters = [f"int64_t {inner.loops[loop.axis]}", "auto lanes"]
        parameters += (f"auto& {each.name}" for each in totals)
        function = f"for_lanes<Real, {loop.unroll}>" if loop.unroll > 1 else "for_lanes<Real>"
        extent = self._extent(loop.axis, loop.threads)
        block.lines.append(f"{function}({extent}, are_dense({', '.join(writer.touched)}),")
        lambda_ = f"{'':{len(function)}} [=]({', '.join(parameters)}) OPWRIGHT_STEP {{"
        block.enclose(lambda_, inner, f"{', '.join(['}', *(each.name for each in totals)])});")
        block.lines += (f"{e.name}.carry();" for e in totals if len(e.start) < len(block.loops))
        size = self._context.sizes[loop.axis]
        block.lines += (f"{e.name}.count({size});" for e in own if e.columns and not e.is_scatter)

    def _for(self, loop: For, block: Block) -> None:
        if not loop.threads:
            return super()._for(loop, block)
        inner = self._body(loop.body, block.inner(loop.axis))
        names = [self._accumulators[step].name for step in loop.threads.private]
        parameters = ", ".join(
            [f"int64_t {inner.loops[loop.axis]}", *(f"auto& {n}" for n in names)]
        )
        # With its own copy of the members, a row need not read them again after each store.
        function, captures = ("for_each", "=") if block.loops else ("for_each_row", "=, *this")
        lambda_ = f"[{captures}]({parameters}) OPWRIGHT_STEP {{"
        opening = f"{function}({self._extent(loop.axis, loop.threads)}, {lambda_}"
        return block.enclose(opening, inner, f"{', '.join(['}', *names])});")
