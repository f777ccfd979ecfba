"""Writes the start, each turn and the end of one reduction."""

from collections.abc import Callable

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import GROUPS, LOAD, SCATTER_ADD, SCATTER_MAX, SCATTER_MIN
from opwright.compiler.forms.reductions import CENTRE, SUM
from opwright.compiler.ir.expr import Expr, Kind
from opwright.compiler.ir.primitive import Primitive, Role, axes_with
from opwright.compiler.loops.shifts import follows_lane
from opwright.compiler.loops.steps import Reduce
from opwright.emit.cpp.blocks import LANE_TYPES, Block, Context

_RULES: dict[Primitive, str] = {
    SCATTER_ADD: "Summing",
    SCATTER_MAX: "Largest",
    SCATTER_MIN: "Smallest",
}


def _addends(term: Expr) -> list[Expr]:
    return [each for arg in term.args for each in _addends(arg)] if term.op is fn.ADD else [term]


class Accumulator:
    """It is a register, unless loops of axes that it keeps run inside those that it reduces."""

    def __init__(self, context: Context, step: Reduce) -> None:
        self._context = context
        self._step = step
        self._node = node = step.node
        schedule = context.schedule
        self._kind = schedule.program.typer.kind_of(node)
        self.start, self.home = schedule.start_of(step), schedule.homes[step]
        self.is_scatter, self.is_in_register = step.is_scatter, schedule.is_in_register(step)
        self._is_compensated = node.op is SCATTER_ADD and self._kind == Kind.FLOATING
        #: The axes of its array.
        self.columns = schedule.columns_of(step)
        self._result = LOAD(node, over=())
        output, *others = schedule.serves[step]
        owner = f"{output}_" if output and not others and len(context.frame.outputs) > 1 else ""
        self._word = schedule.names.get(self._result, owner + step.op.word)
        self.name = ""
        self._is_bundled = bool(schedule.nesting.bundles) and self._kind == Kind.FLOATING
        #: For the terms that a scatter has sorted to one position, the axis that counts them.
        self._group = next((axis for axis in node.over if axis in schedule.extents), "")

    def _product(self, axes: tuple[str, ...]) -> str:
        return " * ".join(self._context.sizes[axis] for axis in axes) or "1"

    def _buffer_type(self, axes: tuple[str, ...]) -> str:
        if self._is_compensated:
            return f"Scatter<Real, {len(axes)}>"
        element = "Real" if self._kind == Kind.FLOATING else "int64_t"
        if self.is_scatter:
            return f"Picked<Real, {element}, {_RULES[self._node.op]}, {len(axes)}>"
        return f"Temporary<Real, {element}, {len(axes)}>"

    def _extent(self, wanted: str, size: Callable[[str], str]) -> tuple[str, str]:
        """The rows and the width of its array."""
        rows, width = (
            " * ".join(map(size, e)) or "1" for e in (self.columns[:-1], self.columns[-1:])
        )
        return f"{wanted} ? {rows} : 0" if wanted else rows, width

    @property
    def _divisor(self) -> str:
        count = self._product(self._context.schedule.nesting.ordered(self._node.over))
        return count * self._step.op.averages

    def allocate(self, block: Block, wanted: str) -> None:
        """Make the buffer for its result, if it needs one. `wanted` tests whether it is used."""
        if not (axes := self._context.schedule.held_axes(self._step)):
            return
        memory, view = block.buffer(self._buffer_type(axes), self._word, axes)
        self._context.buffers[self._node] = view
        if self.is_scatter:
            block.lines.append(f"{f'if ({wanted}) ' * bool(wanted)}{memory}.clear();")

    def terms(self) -> list[Expr]:
        """Return what `add` takes: the term, or the pairs of factors whose products it sums."""
        term = self._step.values[0]
        addends = _addends(term)
        is_fused = self._is_bundled and all(each.op is fn.MULTIPLY for each in addends)
        return [factor for each in addends for factor in each.args] if is_fused else [term]

    def _type(self) -> str:
        if self._is_bundled:
            return "SumOfProducts<Real>"
        sums_group = self._group and self._node.op is SUM and self._kind == Kind.FLOATING
        if self.columns and (self._node.op is CENTRE or sums_group):
            return "ExactSum<Real>"
        kind_of = self._context.schedule.program.typer.kind_of
        return self._step.op.accumulators[kind_of(self._node.args[0])]

    def begin(self, block: Block, wanted: str) -> None:
        self.name = block.namer.fresh(f"{self._word}_so_far")
        if self._node.op is GROUPS:
            memory, size = (
                self._context.buffers[self._node].name,
                self._context.sizes[self._node.name],
            )
            arguments = f"{memory}.address(0), {size}, {self._product(self._node.over[1:])}"
            block.lines.append(f"{self._type()} {self.name}({arguments});")
        elif self.columns:
            if self._context.schedule.is_unwritten_when_empty(self._step):
                span = block.span(self._group, self._step.bounds_on(self._group))
                wanted = " && ".join(filter(None, (wanted and f"({wanted})", f"{span}.size()")))
            parts = *self._extent(wanted, block.size), block.start(self.columns[-1])
            extent = ", ".join(parts).removesuffix(", 0")
            block.lines.append(f"Columns<{self._type()}> {self.name}({{{extent}}});")
        else:
            block.lines.append(f"{self._type()} {self.name};")

    def _row(self, block: Block) -> str:
        row = ""
        for axis in self.columns[:-1]:
            outer = f"({row})" if " " in row else row
            own = f"{block.loops[axis]} - {block.start(axis)}".removesuffix(" - 0")
            row = f"{outer} * {block.size(axis)} + " * bool(row) + own
        return row or "0"

    def _position(self, block: Block) -> dict[str, str]:
        return {self._node.over[0]: block.position(self._node.args[1])}

    def target(self, outer: Block, inner: Block) -> str:
        """Return what the innermost loop `inner` adds to. A line of memory is found before it."""
        if self.is_scatter:
            memory = self._context.buffers[self._node]
            is_line = inner.lane in self._step.kept - self._node.args[1].axes
            if not (is_line and self._is_compensated):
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
            arguments = f"{'lanes' if lane else 'kFirst'}, {value}, {places}"
            if self._is_compensated and self._context.schedule.nesting.is_tuned:
                if lane and lane in node.over[1:] and follows_lane(node.args[1], lane):
                    line = block.positions(memory, {node.over[0]: "kAlong"})
                    at = f"Long({block.position(node.args[1])})"
                    return f"{memory.name}.line({line}).add_near({at}, lanes, {value});"
                return f"{memory.name}.scatter_of({self._product(node.over[1:])}, {arguments});"
            return f"{memory.name}.scatter({arguments});"
        is_placed = not self._step.is_serial and axes_with(Role.INDEXED, node)
        terms = f"{value}, {block.index(node.over[0])}" if is_placed else value
        if lane:
            assert self.is_in_register or lane == self.columns[-1], "lanes must be columns"
            column = f"{block.loops[lane]}, " * (not self.is_in_register)
            return f"{target}.add({column}lanes, {terms});"
        if self.columns:
            place = f"{self._row(block)}, {block.loops[self.columns[-1]]}"
            return f"{self.name}.add_one({place}, {terms});"
        return f"add_one({self.name}, {terms});"

    def finish(self, block: Block) -> None:
        memory, divisor = self._context.buffers.get(self._node), self._divisor
        if self._node.op is GROUPS:
            block.lines.append(f"{self.name}.finish();")
        elif memory and self.columns:
            first = block.positions(memory, {axis: block.start(axis) for axis in self.columns})
            arguments = filter(None, (f"{memory.name}.address({first})", divisor))
            block.lines.append(f"{self.name}.finish({', '.join(arguments)});")
        elif memory:
            places = block.positions(memory, {})
            block.lines.append(f"{memory.name}.set({self.name}.total({divisor}), {places});")
        else:
            total = f"{self.name}.total({divisor})"
            block.known[self._result] = block.define(LANE_TYPES[self._kind], self._word, total)
