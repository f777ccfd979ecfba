"""Writes the loops of a tensor formula, and decides which of them may be spread over threads."""

from collections.abc import Sequence

from opwright.emit.cpp.accumulators import Accumulator
from opwright.emit.cpp.blocks import Block, Context, Memory
from opwright.emit.cpp.passes import StepWriter
from opwright.emit.cpp.spelling import Namer
from opwright.formula.expr import Expr, postorder
from opwright.schedule.elements import is_source
from opwright.schedule.loops import Loop, Path, cost_of
from opwright.schedule.steps import Step, Store


class LoopWriter:
    """If the kernel `is_selective`, a call may want only some of its outputs."""

    def __init__(self, context: Context, namer: Namer, *, is_selective: bool) -> None:
        self._context = context
        self._schedule = schedule = context.schedule
        self._accumulators: dict[Step, Accumulator] = {
            step: Accumulator(context, step) for step in schedule.producers.values()
        }
        self._kept: dict[tuple[Loop, Expr], Memory] = {}
        # The members are named first, so that no local variable hides one.
        for step in schedule.steps:
            for node in (*step.values, *(arg for each in step.nodes for arg in each.args)):
                if node.uniform:
                    context.uniforms.operand(node)
        self._top = Block(context, namer, {}, {})
        self._wants = {
            name: self._top.define("bool", f"wants_{name}", f"{context.operands[name]}.is_wanted()")
            for name in (context.frame.outputs if is_selective else ())
        }

    def lines(self) -> list[str]:
        self._body(self._schedule.body, self._top, ())
        return self._top.lines

    def _condition(self, part: Step | Loop, path: Path) -> str:
        """What must hold for `part` to be needed, if that is more than the loops around it ask."""
        serves = self._schedule.serves[part]
        around = self._schedule.serves[path[-1]] if path else self._wants.keys()
        if not self._wants or "" in serves or serves == around:
            return ""
        return " || ".join(flag for name, flag in self._wants.items() if name in serves)

    def _work(self, loop: Loop) -> str:
        """An estimate for one turn, in additions."""
        if loop.is_innermost:
            return str(cost_of(loop.varying) + len(loop.steps))
        inner = [(each.axis, self._work(each)) for each in loop.body if isinstance(each, Loop)]
        terms = []
        for axis in dict(inner):
            own = [work for each, work in inner if each == axis]
            total = (
                str(sum(map(int, own))) if all(map(str.isdigit, own)) else f"({' + '.join(own)})"
            )
            terms.append(f"{self._context.sizes[axis]} * {total}")
        return " + ".join(terms)

    def _hoist(self, loop: Loop, block: Block) -> None:
        """Compute before the loop what is the same in all its turns."""
        found: list[Expr] = []
        skipped = self._schedule.kept.get(loop, {})

        def stops(node: Expr) -> bool:
            is_outside = node.uniform or is_source(node) or node in skipped
            if not is_outside and node.axes <= block.loops.keys():
                found.append(node)
                return True
            return is_outside

        postorder((value for step in loop.steps for value in step.values), stops)
        block.bind(found)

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

    def _next_rows(self, loop: Loop, around: Loop) -> list[Expr]:
        """The tensors whose next row this pass asks for: those new in the pass before it."""
        passes = [each for each in around.body if isinstance(each, Loop)]
        stores = any(isinstance(step, Store) for step in loop.steps)  # which keep the memory busy
        if stores or not (number := passes.index(loop)) or passes[number - 1].axis != loop.axis:
            return []
        older = {node for each in passes[: number - 1] for node in each.varying}
        return [
            node
            for node in passes[number - 1].varying
            if node.op == "load" and node.args[0].op == "tensor" and not node.over
            if node not in older and around.axis in node.axes
        ]

    def _innermost(self, loop: Loop, block: Block, path: Path) -> None:
        inner, size = block.inner(loop.axis, is_lane=True), self._context.sizes[loop.axis]
        writer = StepWriter(
            block, inner, self._accumulators, lambda s: self._condition(s, (*path, loop))
        )
        reads = {node: self._kept[by, node] for node, by in self._schedule.kept[loop].items()}
        writer.write(
            loop.steps, reads, {node: m for (by, node), m in self._kept.items() if by is loop}
        )
        if path:
            writer.prefetch(self._next_rows(loop, path[-1]), path[-1].axis)
        own = [self._accumulators[step] for step in loop.steps if step in self._accumulators]
        totals = [each.name for each in own if not (each.is_scatter or each.columns)]
        # A loop further in has enough of them around it to keep the threads busy.
        splits = self._depth(path) < 2 and self._carried(loop, path) is not None
        arguments = f"threads, {size}, {self._work(loop)}" if splits else size
        parameters = [
            f"int64_t {inner.loops[loop.axis]}",
            "auto lanes",
            *(f"auto& {n}" for n in totals),
        ]
        opening = f"for_lanes<Real>({arguments}, are_dense({', '.join(writer.touched)}),"
        block.lines.append(opening)
        lambda_ = f"                [=]({', '.join(parameters)}) OPWRIGHT_STEP {{"
        block.enclose(lambda_, inner, f"{', '.join(['}', *totals])});")
        block.lines += (
            f"{each.name}.carry();" for each in own if each.name in totals and each.start != path
        )
        block.lines += (
            f"{each.name}.count({size});" for each in own if each.columns and not each.is_scatter
        )

    def _outer(self, loop: Loop, block: Block, path: Path) -> None:
        inner, size = block.inner(loop.axis), self._context.sizes[loop.axis]
        self._body(loop.body, inner, (*path, loop))
        turn = inner.loops[loop.axis]
        is_usually_one_turn = bool(path) and loop.axis in self._schedule.joinable
        if is_usually_one_turn or (carried := self._carried(loop, path)) is None:
            block.enclose(f"for (int64_t {turn} = 0; {turn} < {size}; ++{turn}) {{", inner)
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
            memory = block.namer.fresh("kept_memory")
            block.lines.append(
                f"Temporary<Real, Real, 1> {memory}({self._context.sizes[loop.axis]});"
            )
            self._kept[loop, node] = Memory(
                block.define("auto", "kept", f"{memory}.view()"), (loop.axis,)
            )

    def _loop(self, loop: Loop, block: Block, path: Path) -> None:
        self._keep_for_later(loop, block)
        condition = self._condition(loop, path)
        if not condition:
            self._hoist(loop, block)  # the next pass may need the same
        # A pass has a scope of its own, so that each can call its lines by their tensors' names.
        has_scope = bool(condition) or (
            loop.is_innermost and len((path[-1] if path else self._schedule).body) > 1
        )
        scope = block.inner() if has_scope else block
        self._hoist(loop, scope)
        (self._innermost if loop.is_innermost else self._outer)(loop, scope, path)
        if has_scope:
            block.enclose(f"if ({condition}) {{" if condition else "{", scope)

    def _body(self, body: Sequence[Step | Loop], block: Block, path: Path) -> None:
        for part in body:
            steps = part.steps if isinstance(part, Loop) else [part]
            own = {step: self._accumulators[step] for step in steps if step in self._accumulators}
            started = [each for each in own.values() if each.start == path and not each.is_scatter]
            for step, each in own.items():
                if each.home == path:
                    each.allocate(block, self._condition(step, path))
                if each in started:
                    each.begin(block, self._condition(step, path))
            if isinstance(part, Loop):
                self._loop(part, block, path)
            else:
                writer = StepWriter(
                    block, block, self._accumulators, lambda s: self._condition(s, path)
                )
                writer.write([part], {}, {})
            for each in started:
                each.finish(block)
