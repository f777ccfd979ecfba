"""Writes the steps of a tensor formula: in an innermost loop, or one at a time outside one."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.gather import LOAD
from opwright.compiler.forms.reductions import is_source
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.loops.nest import Prefetch, When
from opwright.compiler.loops.nesting import bundle_of
from opwright.compiler.loops.shifts import Shift
from opwright.compiler.loops.steps import Check, Overwrite, Reduce, Step, Store, scans_among
from opwright.compiler.loops.tiles import tile_of
from opwright.emit.cpp.accumulators import Accumulator
from opwright.emit.cpp.blocks import Block, Memory
from opwright.emit.cpp.scans import ScanState
from opwright.emit.cpp.spelling import string_literal

# How far ahead of itself a loop prefetches that runs from the end of a row.
_ELEMENTS_BEHIND = 512


class StepWriter:
    """Writes into `block`. If that is an innermost loop, its lines are found in `outer`."""

    def __init__(
        self,
        outer: Block,
        block: Block,
        accumulators: Mapping[Step, Accumulator],
        shifts: Mapping[Expr, Shift],
    ) -> None:
        self._outer = outer
        self._block = block
        self._context = block.context
        self._accumulators, self._shifts = accumulators, shifts
        self._lines: dict[str, str] = {}
        #: Those that are neither shifted nor interlaced.
        self._plain: set[str] = set()
        #: For a load that only some outputs need, the test for whether the call wants one of them.
        self._wanted: dict[Expr, str] = {}
        #: The lines that the loop reads or writes a vector at a time, and where each lies.
        self.touched: dict[str, Memory] = {}
        #: Those of them that slide with the loop.
        self.shifted: dict[str, None] = {}
        #: Whether the elements of one of them lie apart, even if its tensor is contiguous.
        self.is_spaced = False

    def _interlaced(self, memory: Memory, kind: Kind) -> int:
        """If the lanes run along a dim `d*pair`, return how many neighbours are moved together."""
        nesting = self._context.schedule.nesting
        if nesting.is_tuned:
            return nesting.interlaced(memory.axes, self._block.lane or "")
        is_next = kind == Kind.FLOATING and memory.axes[-2:-1] == (self._block.lane,)
        return 2 if is_next and nesting.counts.get(memory.axes[-1]) == 2 else 0

    def _named(self, memory: Memory, text: str) -> str:
        if text not in self._lines:
            name = self._lines[text] = self._outer.define("auto", f"{memory.name}_line", text)
            self.touched[name] = memory
        return self._lines[text]

    def line(self, memory: Memory, given: Mapping[str, str], together: int = 0) -> str:
        own = Memory(memory.name, memory.axes[:-1]) if together else memory
        self.is_spaced |= own.axes[-1] != self._block.lane and own.name not in self._context.dense
        function = {0: "line", 2: "pairs"}.get(together, f"template pairs<{together}>")
        text = f"{memory.name}.{function}({self._block.positions(own, given, 'kAlong')})"
        name = self._named(memory, text)
        self._plain |= set() if together else {name}
        return name

    def _shifted_line(self, load: Expr, memory: Memory) -> str:
        (axis, _, step, offset), block = self._shifts[load], self._block
        pairs = zip(load.over, load.args[1:], strict=True)
        given = {own: "kAlong" if own == axis else block.position(each) for own, each in pairs}
        self.is_spaced |= memory.axes[-1] != axis and memory.name not in self._context.dense
        distance = f"{self._outer.number(offset)}, {self._context.sizes[axis]}"
        if (factor := self._outer.number(step)) != "1":
            distance += f", {factor}"
        text = f"{memory.name}.line({block.positions(memory, given)}).shifted({distance})"
        self.shifted[name := self._named(memory, text)] = None
        return name

    def _shifted_sums(self, scatter: Expr) -> str:
        (axis, _, step, offset), sizes = self._shifts[scatter], self._context.sizes
        memory = self._context.buffers[scatter]
        passes = " * ".join(sizes[a] for a in scatter.over[1:] if a != self._block.lane) or "1"
        distance = self._outer.number(offset), sizes[axis], self._outer.number(step), passes
        line = f"{memory.name}.line({self._block.positions(memory, {axis: 'kAlong'})})"
        self.shifted[name := self._named(memory, f"{line}.sliding({', '.join(distance)})")] = None
        return name

    def _at_lanes(self) -> str:
        assert self._block.lane
        return f"{self._block.loops[self._block.lane]}, lanes"

    def _loads(self, loads: Sequence[Expr]) -> None:
        """All of them come before any store, which may go to the same memory."""
        block, context, groups = self._block, self._context, dict[str, str]()
        for load in loads:
            memory = context.memory(load.args[0])
            kind = context.schedule.program.typer.kind_of(load)
            if load in self._shifts:
                text = f"{self._shifted_line(load, memory)}.load({self._at_lanes()})"
            elif not block.lane or any(block.lane in each.axes for each in load.args[1:]):
                block.bind([load])
                continue
            elif together := self._interlaced(memory, kind):
                line = self.line(memory, given := block.placed(load), together)
                if line not in groups:
                    text = f"{line}.load({self._at_lanes()})"
                    groups[line] = block.define("auto", f"{memory.name}_parts", text)
                block.known[load] = block.loaded(load, f"{groups[line]}[{given[memory.axes[-1]]}]")
                continue
            else:
                text = f"{self.line(memory, block.placed(load))}.load({self._at_lanes()})"
            nesting = context.schedule.nesting
            if (nesting.short or nesting.on_gpu) and kind == Kind.FLOATING:
                text = context.if_used(load, text)
            if wanted := self._wanted.get(load):
                text = f"({wanted} ? {text} : {block.type_of(load)}(0))"
            text = block.loaded(load, text)
            block.known[load] = block.define(block.type_of(load), block.name_for(load), text)

    def _memory(self, access: Expr | Store) -> Memory:
        context = self._context
        if isinstance(access, Expr):
            return context.memory(access.args[0])
        return Memory(context.operands[access.output], context.frame.outputs[access.output])

    def _fetch(
        self, access: Expr | Store, row: str, rows_ahead: str, lanes_ahead: str = ""
    ) -> None:
        block, memory = self._block, self._memory(access)
        if isinstance(access, Store) and access.positions[0]:
            return
        given = {row: f"{block.loops[row]} + {rows_ahead}"} if rows_ahead else {}
        text = f"{memory.name}.line({block.positions(memory, given, 'kAlong')})"
        line = self._outer.define("auto", f"next_{memory.name}", text)
        place = " + ".join(filter(None, (block.loops[block.lane or ""], lanes_ahead)))
        block.lines.append(f"{line}.prefetch({place}, lanes);")

    def prefetch(self, wanted: Prefetch) -> None:
        """Ask for what this pass will soon reach, and for what later ones read and write."""
        block, names = self._block, {self._context.operands[each] for each in wanted.own}
        apart = dict.fromkeys(map(self._memory, wanted.apart))
        lines = [
            line for line, own in self.touched.items() if own.name in names and own not in apart
        ]
        for memory in apart:
            arguments = f"{block.size(block.lane or '')}, {block.positions(memory, {}, 'kAlong')}"
            text = f"{memory.name}.template lookout<{memory.axes.index(wanted.row)}>({arguments})"
            lines.append(self._outer.define("auto", f"{memory.name}_lookout", text))
        if wanted.is_backward:
            place = f"{block.loops[block.lane or '']} - {_ELEMENTS_BEHIND}"
            plain = (line for line in lines if line in self._plain)
            block.lines += (f"{line}.prefetch({place}, lanes);" for line in plain)
        elif lines:
            block.lines.append(f"look_ahead({self._at_lanes()}, {', '.join(lines)});")
        for load in wanted.next_loads:
            self._fetch(load, wanted.row, "1")
        for step in (
            each for each in wanted.next_stores if self._memory(each).axes[-1] == block.lane
        ):
            self._fetch(step, wanted.row, "")
        for load in wanted.taken:
            self._outer.bind(each for each in load.args[1:] if not each.uniform)
            memory = self._memory(load)
            if memory.axes[-1] == block.lane:
                places = block.positions(memory, self._outer.placed(load), "kAlong")
                text = f"{memory.name}.line({places})"
                line = self._outer.define("auto", f"next_{memory.name}", text)
                block.lines.append(f"{line}.prefetch({self._at_lanes()});")
        for access in wanted.tiled:
            tile = block.loops[tile_of(block.lane or "")]
            self._fetch(access, wanted.row, f"{tile}.rows_ahead", f"{tile}.lanes_ahead")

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

    def _unrolled_position(self, axis: str, at: int) -> str:
        nesting, turn = self._context.schedule.nesting, self._block.loops.get(bundle_of(axis))
        return f"{turn} * {nesting.counts[axis]} + {at}" if turn else str(at)

    def _store(self, step: Store, texts: Sequence[str]) -> Iterator[str]:
        block, memory, nesting = self._block, self._memory(step), self._context.schedule.nesting
        kind = self._context.schedule.program.typer.kind_of(step.values[0])
        together = self._interlaced(memory, kind) if block.lane else 0
        for first in range(0, len(texts), together or 1):
            own = step.positions[first]
            given = {axis: self._unrolled_position(axis, at) for axis, at in own.items()}
            values = ", ".join(texts[first : first + (together or 1)])
            if block.lane:
                text = f"{self.line(memory, given, together)}.store({self._at_lanes()}, {values});"
            else:
                arguments = filter(None, (values, block.positions(memory, given)))
                text = f"{memory.name}.set({', '.join(arguments)});"
            doubtful = (axis for axis, at in own.items() if nesting.may_lack(axis, at))
            test = " && ".join(f"{self._context.sizes[axis]} > {given[axis]}" for axis in doubtful)
            yield f"if ({test}) {text}" if test else text

    def _overwrite(self, step: Overwrite, texts: Sequence[str]) -> str:
        block, memory, (_, position, counts) = self._block, self._memory(step), step.values
        given = {axis: str(at) for axis, at in step.positions[0].items()}
        given[step.axis] = block.position(position)
        if step.is_by_lines:
            return f"{self.line(memory, given)}.store({self._at_lanes()}, {texts[0]});"
        lanes, lane = ("lanes", block.index(block.lane)) if block.lane else ("kFirst", "")
        places = block.in_width(counts, texts[1]), block.positions(memory, given, lane)
        return f"put<Real>({lanes}, {memory.name}, {texts[0]}, {', '.join(places)});"

    def _statements(self, step: Step, texts: Sequence[str]) -> list[str]:
        block = self._block
        if isinstance(step, Overwrite):
            return [self._overwrite(step, texts)]
        if isinstance(step, Store):
            return list(self._store(step, texts))
        texts = list(map(block.in_width, self._values(step), texts))
        if isinstance(step, Check):
            words = ", ".join(map(string_literal, (step.index.subject, step.index.axis)))
            size, lanes = self._context.sizes[step.index.axis], "lanes" if block.lane else "kFirst"
            return [f"check_index({lanes}, {texts[0]}, {texts[1]}, {size}, {words});"]
        if isinstance(step, Reduce) and step.node in self._shifts:
            return [f"{self._shifted_sums(step.node)}.add({self._at_lanes()}, {texts[0]});"]
        accumulator = self._accumulators[step]
        target = accumulator.target(self._outer, block) if block.lane else ""
        if target and isinstance(step, Reduce) and step.is_scatter:
            self.touched[target] = self._context.buffers[step.node]
        return [accumulator.add(block, ", ".join(texts), target)]

    def _values(self, step: Step) -> list[Expr]:
        if isinstance(step, Overwrite):
            value, _, counts = step.values
            return [self._unrounded(value, step), *[counts] * (not step.is_by_lines)]
        if isinstance(step, Store):
            return [self._unrounded(value, step) for value in step.values]
        return self._accumulators[step].terms() if isinstance(step, Reduce) else list(step.values)

    def load_for(self, roots: Sequence[Expr]) -> None:
        nodes = postorder(roots, lambda node: node in self._block.known or is_source(node))
        self._loads([node for node in nodes if node.op is LOAD])

    def _advance(self, step: Reduce, roots: Sequence[Expr]) -> None:
        """Take a step of a scan, and store its value if another loop reads that."""
        block, state = self._block, self._accumulators[step]
        assert isinstance(state, ScanState)
        self.load_for(step.values)
        others = postorder(roots, lambda node: is_source(node) or node in step.nodes)
        shared = {*roots, *(arg for node in others for arg in node.args)}
        block.bind(node for node in step.nodes if node in shared)
        terms = list(map(block.in_width, step.values, block.values(step.values)))
        value = state.advance(self._outer, block, terms)
        if not (memory := self._context.buffers.get(step.node)):
            return
        if block.lane:
            block.lines.append(f"{self.line(memory, {})}.store({self._at_lanes()}, {value});")
        else:
            block.lines.append(f"{memory.name}.set({value}, {block.positions(memory, {})});")

    def _find_wanted(self, steps: Mapping[Step, When]) -> None:
        kind_of, whens = self._context.schedule.program.typer.kind_of, dict[Expr, list[When]]()
        for step, when in steps.items():
            for load in (each for each in step.loads if kind_of(each) == Kind.FLOATING):
                whens.setdefault(load, []).append(when)
        for load, own in whens.items():
            outputs = dict.fromkeys(name for when in own for name in when.outputs)
            if all(when.outputs for when in own):
                self._wanted[load] = self._context.test(When(tuple(outputs)))

    def write(
        self, steps: Mapping[Step, When], reads: Mapping[Expr, Memory], keeps: Mapping[Expr, Memory]
    ) -> None:
        """It `reads` values that an earlier pass has kept, and `keeps` some for a later pass."""
        block = self._block
        if self._context.schedule.nesting.on_gpu:
            self._find_wanted(steps)
        for node, memory in reads.items():
            text = f"{self.line(memory, {})}.load({self._at_lanes()})"
            guarded = self._context.if_used(node, text)
            type_ = block.type_of(node)
            typed = f"Int({guarded})" if type_ == "Int" else guarded
            block.known[node] = block.define(type_, block.name_for(node), typed)
        for scan in (scans := scans_among(steps)):
            self._advance(scan, [*(v for s in steps if s is not scan for v in s.values), *keeps])
        steps = {step: when for step, when in steps.items() if step not in scans}
        self.load_for([*(value for step in steps for value in step.values), *keeps])
        scatters = (
            step for step in steps if step.turn or (isinstance(step, Reduce) and step.is_scatter)
        )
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
