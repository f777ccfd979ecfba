"""Writes a tensor formula's loops for the CPU, and decides which may be spread over threads."""

from collections.abc import Mapping, Sequence

from opwright.emit.cpp.accumulators import Accumulator
from opwright.emit.cpp.blocks import Block, Context, Memory
from opwright.emit.cpp.nests import NestWriter
from opwright.emit.cpp.passes import StepWriter
from opwright.emit.cpp.spelling import Namer
from opwright.formula.dtypes import DTYPES
from opwright.formula.expr import Expr
from opwright.schedule.invariants import shared_lines
from opwright.schedule.loops import Loop, Path, cost_of
from opwright.schedule.steps import Step, Store

# In additions. A turn that costs more hides the wait for a line of memory.
_LONG_TURN = 10
# In a turn that costs no more, the counting and the jump of the loop take a large share.
_SHORT_TURN = 16


def _for_lanes(
    block: Block,
    inner: Block,
    arguments: str,
    writer: StepWriter,
    totals: Sequence[str] = (),
    *,
    is_short: bool = False,
) -> None:
    assert inner.lane
    parameters = [
        f"int64_t {inner.loops[inner.lane]}",
        "auto lanes",
        *(f"auto& {n}" for n in totals),
    ]
    function = "for_lanes<Real, 2>" if is_short else "for_lanes<Real>"
    block.lines.append(f"{function}({arguments}, are_dense({', '.join(writer.touched)}),")
    lambda_ = f"{'':{len(function)}} [=]({', '.join(parameters)}) OPWRIGHT_STEP {{"
    block.enclose(lambda_, inner, f"{', '.join(['}', *totals])});")


class CpuWriter(NestWriter):
    def __init__(self, context: Context, namer: Namer, wants: Mapping[str, str]) -> None:
        steps = context.schedule.producers.values()
        accumulators: dict[Step, Accumulator] = {s: Accumulator(context, s) for s in steps}
        super().__init__(context, namer, wants, accumulators)
        self._kept: dict[tuple[Loop, Expr], Memory] = {}
        self._shared: dict[Loop, dict[Expr, Memory]] = {}

    def functions(self) -> list[str]:
        top, run = (Block(self._context, self._namer, {}, {}) for _ in range(2))
        self._body(self._schedule.body, run, ())
        top.enclose("void run(const Threads& threads) const {", run)
        return top.lines

    def _kept_for(self, loop: Loop) -> Mapping[Expr, Loop]:
        return self._schedule.kept.get(loop, {})

    def _work(self, loop: Loop) -> str:
        """An estimate for one turn, in additions."""
        if loop.is_innermost:
            return str(cost_of(loop.varying) + len(loop.steps))
        inner = [(each.axis, self._work(each)) for each in loop.loops]
        terms = []
        for axis in dict(inner):
            own = [work for each, work in inner if each == axis]
            total = (
                str(sum(map(int, own))) if all(map(str.isdigit, own)) else f"({' + '.join(own)})"
            )
            terms.append(f"{self._context.sizes[axis]} * {total}")
        return " + ".join(terms)

    def _carried(self, loop: Loop, path: Path) -> list[Accumulator] | None:
        """The accumulators of which each thread needs its own. None if threads cannot help."""
        carried = []
        for step in loop.steps:
            if not (each := self._accumulators.get(step)) or len(each.start) > len(path):
                continue
            if each.is_scatter:
                if loop.axis not in each.columns:
                    return None
            elif not each.columns or each.start == path:
                carried.append(each)
            elif not loop.is_innermost:
                return None
        return carried

    def _depth(self, path: Path) -> int:
        return sum(loop.axis not in self._schedule.joinable for loop in path)

    def _is_wide(self, store: Store) -> bool:
        """Whether it keeps the memory busy. A quantiser's single bytes do not."""
        words = self._context.frame.words(store.output)
        return any(each not in DTYPES or DTYPES[each].itemsize > 1 for each in words)

    def _uncached(self, loop: Loop, path: Path) -> set[str]:
        """The tensors that this pass writes, and those of which it is the first to read a row."""
        passes = path[-1].loops if path else [loop]
        # An option or an unwanted output may skip a pass.
        earlier = [p for p in passes[: passes.index(loop)] if not self._condition(p, path)]
        older = {node for each in earlier for node in each.varying}
        outer = {each.axis for each in path}
        new = (node for node in loop.varying if node.op == "load" and node not in older)
        read = {
            node.args[0].name for node in new if node.args[0].op == "tensor" and outer <= node.axes
        }
        return read | {step.output for step in loop.steps if isinstance(step, Store)}

    def _next_rows(self, loop: Loop, around: Loop) -> list[Expr]:
        """The tensors whose next row this pass asks for: those new in the pass before it."""
        passes = around.loops
        is_busy = any(isinstance(step, Store) and self._is_wide(step) for step in loop.steps)
        if is_busy or not (number := passes.index(loop)) or passes[number - 1].axis != loop.axis:
            return []
        older = {node for each in passes[: number - 1] for node in each.varying}
        return [
            node
            for node in passes[number - 1].varying
            if node.op == "load" and node.args[0].op == "tensor" and not node.over
            if node not in older and around.axis in node.axes
        ]

    def _next_stores(self, loop: Loop, around: Loop) -> list[Store]:
        """What the next pass writes, if this one computes for long and writes nothing."""
        passes = around.loops
        after = passes[passes.index(loop) + 1 :][:1]
        is_idle = cost_of(loop.varying) > _LONG_TURN and not any(
            isinstance(s, Store) for s in loop.steps
        )
        alike = (each for each in after if is_idle and each.axis == loop.axis and each.is_innermost)
        return [step for each in alike for step in each.steps if isinstance(step, Store)]

    def _innermost(self, loop: Loop, block: Block, path: Path) -> None:
        inner, size = block.inner(loop.axis, is_lane=True), self._context.sizes[loop.axis]
        writer = self._writer(block, inner, (*path, loop))
        reads = {node: self._kept[by, node] for node, by in self._schedule.kept[loop].items()}
        keeps = {node: memory for (by, node), memory in self._kept.items() if by is loop}
        writer.write(loop.steps, reads | self._shared.get(loop, {}), keeps)
        writer.look_ahead(self._uncached(loop, path))
        if path:
            around = path[-1]
            writer.prefetch(
                self._next_rows(loop, around), self._next_stores(loop, around), around.axis
            )
        own = [self._accumulators[step] for step in loop.steps if step in self._accumulators]
        totals = [each.name for each in own if not (each.is_scatter or each.columns)]
        # A loop further in has enough of them around it to keep the threads busy.
        splits = self._depth(path) < 2 and self._carried(loop, path) is not None
        arguments = f"threads, {size}, {self._work(loop)}" if splits else size
        _for_lanes(
            block, inner, arguments, writer, totals, is_short=int(self._work(loop)) <= _SHORT_TURN
        )
        block.lines += (
            f"{each.name}.carry();" for each in own if each.name in totals and each.start != path
        )
        block.lines += (
            f"{each.name}.count({size});" for each in own if each.columns and not each.is_scatter
        )

    def _row_buffer(self, block: Block, name: str, axis: str) -> Memory:
        memory = block.namer.fresh(f"{name}_memory")
        block.lines.append(f"Temporary<Real, Real, 1> {memory}({self._context.sizes[axis]});")
        return Memory(block.define("auto", name, f"{memory}.view()"), (axis,))

    def _share_lines(self, loop: Loop, block: Block, path: Path) -> None:
        """Fill a buffer with each line that this pass would compute again in every outer turn."""
        nodes = shared_lines(self._schedule, path[-1], loop)
        self._shared[loop] = {node: self._row_buffer(block, "shared", loop.axis) for node in nodes}
        if nodes:
            scope, condition = block.inner(), self._condition(loop, path)
            inner = scope.inner(loop.axis, is_lane=True)
            writer = self._writer(scope, inner, path)
            writer.write([], {}, self._shared[loop])
            _for_lanes(scope, inner, self._context.sizes[loop.axis], writer)
            block.enclose(f"if ({condition}) {{" if condition else "{", scope)

    def _outer(self, loop: Loop, block: Block, path: Path) -> None:
        if self._depth(path) and loop.axis not in self._schedule.joinable:
            for each in loop.loops:
                if each.is_innermost:
                    self._share_lines(each, block, (*path, loop))
        inner, size = block.inner(loop.axis), self._context.sizes[loop.axis]
        self._body(loop.body, inner, (*path, loop))
        turn = inner.loops[loop.axis]
        is_usually_one_turn = bool(path) and loop.axis in self._schedule.joinable
        if is_usually_one_turn or (carried := self._carried(loop, path)) is None:
            self._serial(loop, block, inner)
            return
        names = [each.name for each in carried]
        parameters = ", ".join([f"int64_t {turn}", *(f"auto& {name}" for name in names)])
        # With its own copy of the members, a row need not read them again after each store.
        function, captures = ("for_each", "=") if path else ("for_each_row", "=, *this")
        lambda_ = f"[{captures}]({parameters}) OPWRIGHT_STEP {{"
        opening = f"{function}(threads, {size}, {self._work(loop)}, {lambda_}"
        block.enclose(opening, inner, f"{', '.join(['}', *names])});")

    def _keep_for_later(self, loop: Loop, block: Block) -> None:
        later = (
            node for kept in self._schedule.kept.values() for node, by in kept.items() if by is loop
        )
        for node in dict.fromkeys(later):
            self._kept[loop, node] = self._row_buffer(block, "kept", loop.axis)

    def _loop(self, loop: Loop, block: Block, path: Path) -> None:
        self._keep_for_later(loop, block)
        super()._loop(loop, block, path)
