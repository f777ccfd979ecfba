"""One C++ scope of a tensor formula's kernel: the values that it knows, and how it gets others.

Every value is a vector. One that does not vary along the innermost loop is the same in all lanes,
so that it has the same bits wherever it is computed.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import LOAD
from opwright.compiler.forms.leaves import CONSTANT, INDEX, INPUT
from opwright.compiler.ir.expr import Expr, Kind
from opwright.compiler.ir.frame import Frame
from opwright.compiler.loops.cpu import CpuPlanner
from opwright.compiler.loops.masks import Bound
from opwright.compiler.loops.nest import When
from opwright.compiler.loops.planner import Planner
from opwright.compiler.loops.schedule import Schedule
from opwright.compiler.loops.shifts import computed_along
from opwright.compiler.loops.tiles import tile_of
from opwright.emit.cpp.spelling import CppStatements, Namer, axis_word
from opwright.emit.cpp.uniforms import Uniforms

LANE_TYPES = dict(zip(Kind, ("Bool", "Long", "Float"), strict=False))


@dataclass(frozen=True, slots=True)
class Memory:
    """A tensor or a buffer, by its name in C++."""

    name: str
    axes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Context:
    """What all scopes of one kernel share."""

    planner: Planner
    uniforms: Uniforms
    #: The C++ name of each tensor and of each size, and the type that each tensor is stored as.
    operands: Mapping[str, str]
    sizes: Mapping[str, str]
    types: Mapping[str, str]
    #: The flag of each output, if a call may want only some of them.
    wants: Mapping[str, str]
    #: The nodes that work on integers of 32 bits.
    narrow: Set[Expr] = frozenset()
    #: The C++ names of the tensors whose lines the runtime makes dense.
    dense: Set[str] = frozenset()
    is_gradient: bool = False
    #: The results of reductions that are held in memory.
    buffers: dict[Expr, Memory] = field(default_factory=dict)

    @property
    def schedule(self) -> Schedule:
        return self.planner.schedule

    @property
    def frame(self) -> Frame:
        return self.schedule.frame

    def test(self, when: When) -> str:
        """Return "" if it always holds."""
        if when.either:
            sides = map(self.test, when.either)
            return " || ".join(f"({each})" if "&&" in each else each for each in sides)
        wanted = " || ".join(self.wants[name] for name in when.outputs)
        tests = ["!" * (not holds) + self.uniforms.member(each) for each, holds in when.options]
        if when.apart:
            tests.append("!{}.is_at({})".format(*(self.operands[name] for name in when.apart)))
        wanted = f"({wanted})" if tests and len(when.outputs) > 1 else wanted
        return " && ".join(filter(None, [wanted, *tests]))

    def guard(self, node: Expr) -> str:
        return self.test(When(options=self.planner.options(node)))

    def if_used(self, node: Expr, text: str) -> str:
        return f"({guard} ? {text} : Float(0))" if (guard := self.guard(node)) else text

    def joining(
        self, outer: str, inner: str, tensors: Iterable[str], tests: Sequence[str] = ()
    ) -> Iterator[str]:
        """Yield the lines that give the inner axis the work of both, if the tensors allow it."""
        patterns, own = {**self.frame.outputs, **self.frame.inputs}, [*tests]
        sizes = self.sizes[outer], self.sizes[inner]
        for name in tensors:
            place = patterns[name].index(outer)
            test = f"{self.operands[name]}.continues({place}, {', '.join(sizes)})"
            own.append(f"(!{self.wants[name]} || {test})" if name in self.wants else test)
        condition = " &&\n    ".join(own) or "true"
        yield from f"if ({condition}) {{".splitlines()
        yield from (f"  {sizes[1]} *= std::exchange({sizes[0]}, 1);", "}")

    def memory(self, source: Expr) -> Memory:
        is_tensor = source.op is INPUT
        return (
            Memory(self.operands[source.name], source.over) if is_tensor else self.buffers[source]
        )


def _is_small(count: Expr) -> bool:
    given = count.args[0] if count.op is fn.TO_LONG else count
    return given.op is CONSTANT and abs(given.value) < 2**31


class Block(CppStatements):
    """`loops` has the variable of each open loop, and the vectors' lanes run along `lane`."""

    def __init__(
        self,
        context: Context,
        namer: Namer,
        known: Mapping[Expr, str],
        loops: Mapping[str, str],
        lane: str | None = None,
    ) -> None:
        typer = context.schedule.program.typer
        super().__init__(typer, LANE_TYPES, self._operand, namer, context.uniforms.dtypes)
        self.context = context
        self.namer = namer
        self.known = dict(known)
        self.loops = loops
        self.lane = lane
        self.may_skip = bool(lane) and isinstance(context.planner, CpuPlanner)

    def inner(self, axis: str = "", *, is_lane: bool = False) -> "Block":
        """A scope inside this one, which is a loop if it has an `axis`."""
        # An innermost loop shares its names with the lines that are found just before it.
        namer = self.namer if is_lane else self.namer.scope()
        loops = {**self.loops, **({axis: namer.fresh(axis_word(axis))} if axis else {})}
        return Block(self.context, namer, self.known, loops, axis if is_lane else None)

    def enclose(self, opening: str, inner: "Block", closing: str = "}") -> None:
        self.lines += [opening, *(f"  {line}".rstrip() for line in inner.lines), closing]

    def define(self, type_: str, wanted: str, text: str) -> str:
        self.lines.append(f"const {type_} {(name := self.namer.fresh(wanted))} = {text};")
        return name

    def values(self, roots: Sequence[Expr]) -> list[str]:
        self._text = {}  # what was only spelt, and not declared, belongs to its statement
        return self.compute(roots, self.context.schedule.names)

    def bind(self, roots: Iterable[Expr]) -> None:
        """Compute each of these here, and give it a name."""
        wanted = [each for each in dict.fromkeys(roots) if each not in self.known]
        self._text, names = {}, {each: self.name_for(each) for each in wanted}
        texts = self.compute(wanted, {**self.context.schedule.names, **names})
        for node, text in zip(wanted, texts, strict=True):
            if node not in self.known:
                self.known[node] = self.define(self._type(node), names[node], text)
                self._outer_symbol.pop(node, None)

    def type_of(self, node: Expr) -> str:
        kind = self._typer.kind_of(node)
        return "Int" if kind == Kind.INTEGER and node in self.context.narrow else LANE_TYPES[kind]

    def in_width(self, node: Expr, text: str, *, is_narrow: bool = False) -> str:
        """Return the text of an integer as that of an `Int` or a `Long`."""
        own, wanted = self.type_of(node), "Int" if is_narrow else "Long"
        if self._typer.kind_of(node) != Kind.INTEGER or own == wanted:
            return text
        return wanted + text.removeprefix(own) if node.uniform else f"{wanted}({text})"

    def loaded(self, load: Expr, text: str) -> str:
        """Return what a tensor gave as a value. The width of the kernel's own dtype may vary."""
        is_own = self.context.types.get(load.args[0].name) == "T" and load.args[0].op is INPUT
        is_integer = self._typer.kind_of(load) == Kind.INTEGER
        return f"{self.type_of(load)}({text})" if is_own and is_integer else text

    def size(self, axis: str) -> str:
        """Return the number of positions that the open loops leave of an axis."""
        tile = self.loops.get(tile_of(axis))
        return f"{tile}.size()" if tile else self.context.sizes[axis]

    def start(self, axis: str) -> str:
        return f"{tile}.begin" if (tile := self.loops.get(tile_of(axis))) else "0"

    def span(self, axis: str, bounds: Sequence[Bound] = ()) -> str:
        """Return the positions that a loop along the axis takes."""
        size = self.context.sizes[axis]
        whole = self.loops.get(tile_of(axis)) or (f"Span({size})" if bounds else size)
        cuts = (f".{'before' if b.is_upper else 'from'}({self.number(b.limit)})" for b in bounds)
        return whole + "".join(cuts)

    def number(self, node: Expr) -> str:
        """Return an integer that is the same in all lanes, as an int64."""
        self.bind([] if node.uniform else [node])
        return self.position(node) + "[0]" * (not node.uniform)

    def buffer(self, type_: str, word: str, axes: tuple[str, ...]) -> tuple[str, Memory]:
        """Make memory for what the open loops leave of these axes. Return its name and its view."""
        name = self.namer.fresh(f"{word}_memory")
        self.lines.append(f"{type_} {name}({', '.join(map(self.size, axes))});")
        starts = [(at, self.start(axis)) for at, axis in enumerate(axes)]
        moves = "".join(f".from({at}, {start})" for at, start in starts if start != "0")
        return name, Memory(self.define("auto", word, f"{name}.view(){moves}"), axes)

    def name_for(self, node: Expr) -> str:
        if node in self.context.schedule.names:
            return self.context.schedule.names[node]
        if node.op is LOAD:
            source = node.args[0]
            return (
                f"{source.name if source.op is INPUT else self.context.memory(source).name}_value"
            )
        return f"{axis_word(node.over[0])}_index" if node.op is INDEX else "t"

    def positions(self, memory: Memory, given: Mapping[str, str], lane: str = "") -> str:
        """Where the loops are in `memory`, but for the `given` axes and the `lane` axis."""
        here = {**self.loops, **({self.lane: lane} if self.lane and lane else {}), **given}
        return ", ".join(here[axis] for axis in memory.axes)

    def placed(self, load: Expr) -> dict[str, str]:
        """The positions that a load names. They must have been bound."""
        return {
            axis: self.position(each) for axis, each in zip(load.over, load.args[1:], strict=True)
        }

    def position(self, node: Expr) -> str:
        if node.op is fn.TO_LONG and node.args[0].op is CONSTANT:
            return str(node.args[0].value)
        return self.context.uniforms.member(node) if node.uniform else self.known[node]

    def index(self, axis: str) -> str:
        return (
            f"Long::from({self.loops[axis]})" if axis == self.lane else f"Long({self.loops[axis]})"
        )

    def _operand(self, node: Expr) -> str | None:
        if node.uniform:
            return self.context.uniforms.operand(node)
        if node.op is INPUT or node in self.context.buffers:
            return self.context.memory(node).name
        return self.known.get(node)

    def _type(self, node: Expr) -> str:
        return self.type_of(node)

    def _declare(self, node: Expr, name: str, text: str) -> str:
        self.known[node] = name
        return super()._declare(node, name, text)

    def _load(self, node: Expr) -> str:
        memory = self.context.memory(node.args[0])
        pairs = zip(node.over, node.args[1:], strict=True)
        given = {axis: self.position(n) if n.uniform else self._text[n] for axis, n in pairs}
        if self.lane not in node.axes:
            return f"{memory.name}.at({self.positions(memory, given)})"
        assert self.lane
        places = self.positions(memory, given, self.index(self.lane))
        is_float = self._typer.kind_of(node) == Kind.FLOATING
        is_on_cpu = isinstance(self.context.planner, CpuPlanner)
        if not (is_float and is_on_cpu and (axis := computed_along(node, self.lane))):
            return f"{memory.name}.gather(lanes, {places})"
        line = f"{memory.name}.line({self.positions(memory, given | {axis: 'kAlong'})})"
        near = f"{line}, {self.context.sizes[axis]}, Long({given[axis]})"
        return f"{memory.name}.gather_near(lanes, {near}, {places})"

    def _spell(self, node: Expr) -> str:
        if node.op is LOAD:
            return self.loaded(node, self._load(node))
        is_narrow = node in self.context.narrow
        keeps_count = is_narrow and node.op is fn.SHIFT_RIGHT and not _is_small(node.args[1])
        given = {arg: self._text[arg] for arg in node.args[: 1 if keeps_count else None]}
        self._text |= {a: self.in_width(a, text, is_narrow=is_narrow) for a, text in given.items()}
        text = self._computed(node)
        self._text |= given
        return text

    def _fused(self, node: Expr) -> str:
        """A bundled product fuses a factor such as `code * scale + zero`, as it does its terms."""
        if not (self.context.schedule.nesting.bundles and self.lane in node.axes):
            return ""
        for product, other in (node.args, node.args[::-1]):
            parts = [self._text.get(each, "") for each in (*product.args, other)]
            if product.op is fn.MULTIPLY and product.axes == node.axes and all(parts):
                return f"at::vec::fmadd({', '.join(parts)})"
        return ""

    def _test_for_call(self, where: Expr) -> str:
        """Return the condition as a C++ bool, if it is the same throughout a call."""
        test = where.args[0]
        if test.uniform:
            return self.context.uniforms.member(test)
        is_worth_it = self.lane in where.axes and self._typer.kind_of(where) == Kind.FLOATING
        return f"math::any_lane({self._text[test]})" if is_worth_it and not test.axes else ""

    def _computed(self, node: Expr) -> str:
        op, args, kind = node.op, [self._text[arg] for arg in node.args], self._typer.kind_of(node)
        if op is INDEX:
            return self.index(node.over[0])
        if op is fn.WHERE and (test := self._test_for_call(node)):  # C++ then skips the other side
            sides = args[1:]
            if self.context.schedule.nesting.on_gpu and all(map(str.isidentifier, sides)):
                # nvcc would otherwise pick an address.
                sides = [f"{self.type_of(node)}({each})" for each in sides]
            return f"({test} ? {sides[0]} : {sides[1]})"
        if op is fn.TRUNCATED:
            return f"Long::truncated({args[0]})"
        if op is fn.TO_FLOATING and self._typer.kind_of(node.args[0]) == Kind.INTEGER:
            return f"to_floats({args[0]})"
        if op in fn.DIVISIONS and kind == Kind.INTEGER and self.lane in node.args[1].axes:
            return f"math::{op}({args[0]}, padded({args[1]}, lanes, 1))"  # a spare lane may hold 0
        if op is fn.ADD and kind == Kind.FLOATING and (fused := self._fused(node)):
            return fused
        is_dear = kind == Kind.FLOATING and op.cost > 2 and bool(self.lane)
        if is_dear and self.context.guard(node):
            text = self.context.if_used(node, super()._spell(node))
            self._outer_symbol.pop(node, None)
            return text
        return super()._spell(node)
