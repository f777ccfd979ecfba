"""Writes the start, each turn and the end of one reduction."""

from opwright.emit.cpp.blocks import LANE_TYPES, Block, Context, Memory
from opwright.formula.expr import Kind, along
from opwright.schedule.steps import Reduce

_TYPES = {"amax": "Max", "amin": "Min", "peak": "Peak", "argmax": "ArgMax", "argmin": "ArgMin"}


class Accumulator:
    """It is a register, unless loops of axes that it keeps run inside those that it reduces."""

    def __init__(self, context: Context, step: Reduce) -> None:
        self._context = context
        self._step = step
        self._node = node = step.node
        schedule = context.schedule
        self._kind = schedule.program.typer.kind_of(node)
        self.start, self.home = schedule.start_of(step), schedule.homes[step]
        self.is_scatter = step.is_scatter
        #: The axes of its array.
        self.columns = context.frame.ordered(step.kept - {loop.axis for loop in self.start})
        self._result = along("load", node, over=())
        output, *others = schedule.serves[step]
        owner = f"{output}_" if output and not others and len(context.frame.outputs) > 1 else ""
        self._word = schedule.names.get(self._result, owner + step.word)
        self.name = ""

    def _product(self, axes: tuple[str, ...]) -> str:
        return " * ".join(self._context.sizes[axis] for axis in axes) or "1"

    def _buffer_type(self, axes: tuple[str, ...]) -> str:
        if self.is_scatter:
            return f"Scatter<Real, {len(axes)}>"
        element = "Real" if self._kind == Kind.FLOATING else "int64_t"
        return f"Temporary<Real, {element}, {len(axes)}>"

    def _extent(self, wanted: str) -> tuple[str, str]:
        """The rows and the width of its array."""
        rows, width = self._product(self.columns[:-1]), self._product(self.columns[-1:])
        return f"{wanted} ? {rows} : 0" if wanted else rows, width

    @property
    def _divisor(self) -> str:
        count = self._product(self._context.frame.ordered(self._node.over))
        return count * (self._node.op in ("mean", "centre"))

    def allocate(self, block: Block, wanted: str) -> None:
        """Make the buffer for its result, if it needs one. `wanted` tests whether it is used."""
        if not (axes := self._context.schedule.held_axes(self._step)):
            return
        sizes = ", ".join(self._context.sizes[axis] for axis in axes)
        memory = block.namer.fresh(f"{self._word}_memory")
        block.lines.append(f"{self._buffer_type(axes)} {memory}({sizes});")
        name = block.define("auto", self._word, f"{memory}.view()")
        self._context.buffers[self._node] = Memory(name, axes)
        if self.is_scatter:
            block.lines.append(f"{f'if ({wanted}) ' * bool(wanted)}{memory}.clear();")

    def _type(self) -> str:
        op, given = self._node.op, self._context.schedule.program.typer.kind_of(self._node.args[0])
        if op in _TYPES:
            return f"{_TYPES[op]}<Real, {LANE_TYPES[given]}>"
        centre = "ExactSum" if self.columns else "Centre"
        return f"{'Count' if given == Kind.INTEGER else centre if op == 'centre' else 'Sum'}<Real>"

    def begin(self, block: Block, wanted: str) -> None:
        self.name = block.namer.fresh(f"{self._word}_so_far")
        if not self.columns:
            block.lines.append(f"{self._type()} {self.name};")
            return
        rows, width = self._extent(wanted)
        block.lines.append(f"Columns<{self._type()}> {self.name}({{{rows}, {width}}});")

    def _row(self, block: Block) -> str:
        row = ""
        for axis in self.columns[:-1]:
            outer = f"({row})" if "+" in row else row
            row = f"{outer} * {self._context.sizes[axis]} + " * bool(row) + block.loops[axis]
        return row or "0"

    def _position(self, block: Block) -> dict[str, str]:
        return {self._node.over[0]: block.position(self._node.args[1])}

    def target(self, outer: Block, inner: Block) -> str:
        """Return what the innermost loop `inner` adds to. A line of memory is found before it."""
        if self.is_scatter:
            memory = self._context.buffers[self._node]
            if inner.lane not in self._step.kept or inner.lane in self._node.args[1].axes:
                return ""
            places = inner.positions(memory, self._position(outer), "kAlong")
            return outer.define("auto", f"{memory.name}_line", f"{memory.name}.line({places})")
        if self.columns:
            return outer.define(
                "auto", f"{self._word}_line", f"{self.name}.row({self._row(inner)})"
            )
        return self.name

    def add(self, block: Block, value: str, target: str) -> str:
        """Return the statement for one turn. Outside an innermost loop, only one lane counts."""
        lane, node = block.lane, self._node
        if self.is_scatter and not target:
            memory = self._context.buffers[node]
            places = block.positions(
                memory, self._position(block), block.index(lane) if lane else ""
            )
            return f"{memory.name}.scatter_add({'lanes' if lane else 'kFirst'}, {value}, {places});"
        terms = f"{value}, {block.index(node.over[0])}" if node.op.startswith("arg") else value
        if lane:
            column = f"{block.loops[lane]}, " * (self.is_scatter or bool(self.columns))
            return f"{target}.add({column}lanes, {terms});"
        if self.columns:
            place = f"{self._row(block)}, {block.loops[self.columns[-1]]}"
            return f"{self.name}.add_one({place}, {terms});"
        return f"add_one({self.name}, {terms});"

    def finish(self, block: Block) -> None:
        memory, divisor = self._context.buffers.get(self._node), self._divisor
        if memory and self.columns:
            first = block.positions(memory, dict.fromkeys(self.columns, "0"))
            arguments = filter(None, (f"{memory.name}.address({first})", divisor))
            block.lines.append(f"{self.name}.finish({', '.join(arguments)});")
        elif memory:
            places = block.positions(memory, {})
            block.lines.append(f"{memory.name}.set({self.name}.total({divisor}), {places});")
        else:
            total = f"{self.name}.total({divisor})"
            block.known[self._result] = block.define(LANE_TYPES[self._kind], self._word, total)
