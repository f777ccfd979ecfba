"""Writes the steps of a tensor formula: in an innermost loop, or one at a time outside one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.gather import LOAD
from opwright.compiler.forms.reductions import is_source
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.loops.nest import When
from opwright.compiler.loops.steps import Check, Reduce, Step, Store
from opwright.emit.cpp.accumulators import Accumulator
from opwright.emit.cpp.blocks import Block, Memory
from opwright.emit.cpp.spelling import string_literal


class StepWriter:
    """Writes into `block`. If that is an innermost loop, its lines are found in `outer`."""

    def __init__(
        self, outer: Block, block: Block, accumulators: Mapping[Step, Accumulator]
    ) -> None:
        self._outer = outer
        self._block = block
        self._context = block.context
        self._accumulators = accumulators
        self._lines: dict[str, str] = {}
        #: The lines that the loop reads or writes a vector at a time, and where each lies.
        self.touched: dict[str, Memory] = {}

    def _is_paired(self, memory: Memory, kind: Kind) -> bool:
        """Whether the lanes run along a dim `d*pair`, whose neighbours are loaded together."""
        counts, last = self._context.frame.counts, memory.axes[-2:]
        return kind == Kind.FLOATING and last[0] == self._block.lane and counts.get(last[-1]) == 2

    def line(self, memory: Memory, given: Mapping[str, str], *, is_paired: bool = False) -> str:
        own = Memory(memory.name, memory.axes[:-1]) if is_paired else memory
        places = self._block.positions(own, given, "kAlong")
        if (
            text := f"{memory.name}.{'pairs' if is_paired else 'line'}({places})"
        ) not in self._lines:
            name = self._lines[text] = self._outer.define("auto", f"{memory.name}_line", text)
            self.touched[name] = memory
        return self._lines[text]

    def _at_lanes(self) -> str:
        assert self._block.lane
        return f"{self._block.loops[self._block.lane]}, lanes"

    def _loads(self, loads: Sequence[Expr]) -> None:
        """All of them come before any store, which may go to the same memory."""
        block, pairs = self._block, dict[str, str]()
        for load in loads:
            if not block.lane or any(block.lane in each.axes for each in load.args[1:]):
                block.bind([load])
                continue
            memory, given = self._context.memory(load.args[0]), block.placed(load)
            kind = self._context.schedule.program.typer.kind_of(load)
            line = self.line(memory, given, is_paired=(is_paired := self._is_paired(memory, kind)))
            text = f"{line}.load({self._at_lanes()})"
            if is_paired and line not in pairs:
                pairs[line] = block.define("auto", f"{memory.name}_pair", text)
            if is_paired:
                block.known[load] = f"{pairs[line]}[{given[memory.axes[-1]]}]"
            else:
                block.known[load] = block.define(block.type_of(load), block.name_for(load), text)

    def prefetch(self, loads: Sequence[Expr], stores: Sequence[Store], row: str) -> None:
        """While this pass leaves the memory idle, ask for what later ones read and write."""
        block, context = self._block, self._context
        later = [(context.memory(each.args[0]), {row: f"{block.loops[row]} + 1"}) for each in loads]
        for step in (each for each in stores if not each.positions[0]):
            axes = context.frame.outputs[step.output]
            later += [(Memory(context.operands[step.output], axes), {})] * (axes[-1] == block.lane)
        for memory, given in later:
            text = f"{memory.name}.line({block.positions(memory, given, 'kAlong')})"
            line = self._outer.define("auto", f"next_{memory.name}", text)
            block.lines.append(f"{line}.prefetch({block.loops[block.lane or '']});")

    def look_ahead(self, tensors: Iterable[str]) -> None:
        """Ask for what the loop will soon reach in these."""
        names = {self._context.operands[each] for each in tensors}
        if lines := [line for line, memory in self.touched.items() if memory.name in names]:
            self._block.lines.append(f"look_ahead({self._at_lanes()}, {', '.join(lines)});")

    def _unrounded(self, value: Expr, step: Store) -> Expr:
        """Storing a value rounds it, so a last cast to that dtype need not."""
        stored = self._context.schedule.program.stored[
            list(self._context.frame.outputs).index(step.output)
        ]
        if value.op is not CAST or not stored or stored != (value.text or value.name):
            return value
        inner = value.args[0]
        is_short = self._context.frame.words(stored) in ({"int8"}, {"uint8"}, {"int16"})
        return inner.args[0] if inner.op is fn.TRUNCATED and is_short else inner

    def _store(self, step: Store, texts: Sequence[str]) -> Iterator[str]:
        block = self._block
        memory = Memory(
            self._context.operands[step.output], self._context.frame.outputs[step.output]
        )
        places = [{axis: str(at) for axis, at in each.items()} for each in step.positions]
        kind = self._context.schedule.program.typer.kind_of(step.values[0])
        if not block.lane:
            for given, text in zip(places, texts, strict=True):
                arguments = filter(None, (text, block.positions(memory, given)))
                yield f"{memory.name}.set({', '.join(arguments)});"
        elif self._is_paired(memory, kind):
            for first in range(0, len(places), 2):
                line = self.line(memory, places[first], is_paired=True)
                yield f"{line}.store({self._at_lanes()}, {texts[first]}, {texts[first + 1]});"
        else:
            for given, text in zip(places, texts, strict=True):
                yield f"{self.line(memory, given)}.store({self._at_lanes()}, {text});"

    def _statements(self, step: Step, texts: Sequence[str]) -> list[str]:
        block = self._block
        if isinstance(step, Store):
            return list(self._store(step, texts))
        if isinstance(step, Check):
            words = ", ".join(map(string_literal, (step.index.subject, step.index.axis)))
            size, lanes = self._context.sizes[step.index.axis], "lanes" if block.lane else "kFirst"
            return [f"check_index({lanes}, {texts[0]}, {texts[1]}, {size}, {words});"]
        accumulator = self._accumulators[step]
        target = accumulator.target(self._outer, block) if block.lane else ""
        if target and isinstance(step, Reduce) and step.is_scatter:
            self.touched[target] = self._context.buffers[step.node]
        return [accumulator.add(block, texts[0], target)]

    def _values(self, step: Step) -> list[Expr]:
        if isinstance(step, Store):
            return [self._unrounded(value, step) for value in step.values]
        return list(step.values[:1] if isinstance(step, Reduce) else step.values)

    def write(
        self, steps: Mapping[Step, When], reads: Mapping[Expr, Memory], keeps: Mapping[Expr, Memory]
    ) -> None:
        """It `reads` values that an earlier pass has kept, and `keeps` some for a later pass."""
        block = self._block
        for node, memory in reads.items():
            text = f"{self.line(memory, {})}.load({self._at_lanes()})"
            guarded = self._context.if_used(node, text)
            block.known[node] = block.define("Float", block.name_for(node), guarded)
        roots = [*(value for step in steps for value in step.values), *keeps]
        nodes = postorder(roots, lambda node: node in block.known or is_source(node))
        self._loads([node for node in nodes if node.op is LOAD])
        scatters = (step for step in steps if isinstance(step, Reduce) and step.is_scatter)
        block.bind([*keeps, *(s.values[1] for s in scatters if not s.values[1].uniform)])
        for node, memory in keeps.items():
            store = f"{self.line(memory, {})}.store({self._at_lanes()}, {block.known[node]});"
            guard = self._context.guard(node)
            block.lines += [f"if ({guard}) {{", f"  {store}", "}"] if guard else [store]
        values = [self._values(step) for step in steps]
        texts = iter(block.values([each for own in values for each in own]))
        statements = [
            (self._context.test(steps[step]), statement)
            for step, own in zip(steps, values, strict=True)
            for statement in self._statements(step, [next(texts) for _ in own])
        ]
        for condition, group in groupby(statements, key=itemgetter(0)):
            lines = [statement for _, statement in group]
            block.lines += (
                [f"if ({condition}) {{", *(f"  {s}" for s in lines), "}"] if condition else lines
            )
