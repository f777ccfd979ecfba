"""Plans the loops for a CPU: which get threads, and what they keep."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, takewhile

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import LOAD, SCATTER_ADD
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.forms.reductions import is_source, parts_along
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.loops.invariants import row_values, shared_values
from opwright.compiler.loops.nest import (
    Body,
    For,
    If,
    Let,
    Line,
    Pass,
    Statement,
    Threads,
    When,
    Work,
)
from opwright.compiler.loops.planner import Planner
from opwright.compiler.loops.prefetching import LONG_TURN, Prefetching, is_in_tile
from opwright.compiler.loops.schedule import Loop, Path, Schedule, cost_of
from opwright.compiler.loops.shifts import Shift, range_tests, shift_of_sums
from opwright.compiler.loops.steps import Reduce, Step, Store

# In additions. In a turn that costs no more, the counting and the jump take a large share.
_SHORT_TURN = 16
# A turn that costs more gains too little by a second copy, for the time that it takes to compile.
_COPIED_TURN = 64


def _work(loop: Loop) -> Work:
    """Return that of one turn."""
    if loop.is_innermost:
        return {(): cost_of(loop.varying) + len(loop.steps)}
    total = Counter[tuple[str, ...]]()
    for inner in loop.loops:
        total.update({(inner.axis, *axes): cost for axes, cost in _work(inner).items()})
    return total


class CpuPlanner(Planner):
    def __init__(self, schedule: Schedule, *, has_mask: bool) -> None:
        super().__init__(schedule, has_mask=has_mask)
        #: The buffers that each pass fills for later ones, and those that are filled for it.
        self._kept: dict[Loop, dict[Expr, Line]] = {}
        self._shared: dict[Loop, dict[Expr, Line]] = {}
        #: Those of the first kind again, by the loop before which they are made.
        self._made: dict[Loop, list[Line]] = {}
        spans: dict[tuple[Expr, Loop], Path] = {}
        for reader, kept in schedule.kept.items():
            for node, by in kept.items():
                own = *schedule.own_loops(by, reader), by
                spans[node, by] = max(own, spans.get((node, by), ()), key=len)
        for (node, by), loops in spans.items():
            line = Line("kept", tuple(each.axis for each in loops))
            self._kept.setdefault(by, {})[node] = line
            self._made.setdefault(loops[0], []).append(line)

    def plan(self) -> Body:
        self._shared.clear()
        return self._body(self.schedule.body, ())

    def _kept_for(self, loop: Loop) -> Mapping[Expr, Loop]:
        return self.schedule.kept.get(loop, {})

    def _sliding(self, loop: Loop) -> dict[Expr, Shift | None]:
        kind_of, held = self.schedule.program.typer.kind_of, self.schedule.held_axes
        sums = (s for s in loop.steps if isinstance(s, Reduce) and s.node.op is SCATTER_ADD)
        along_lines = (s.node for s in sums if held(s)[-1] == s.node.over[0])
        floats = (node for node in along_lines if kind_of(node) == Kind.FLOATING)
        return super()._sliding(loop) | {node: shift_of_sums(node, loop.axis) for node in floats}

    def _splits_columns(self, step: Reduce, loop: Loop) -> bool:
        """Whether each turn adds once to rows of its own, in the array of a reduction."""
        *outer, last = self.schedule.paths[step]
        inside = takewhile(lambda each: each.axis in step.kept, reversed(outer))
        rows = [each for each in inside if each.axis not in self.schedule.joinable]
        is_plain = last.is_innermost and last.axis in step.kept and not self.schedule.tiles
        return is_plain and rows[-1:] == [loop]

    def _threads(self, loop: Loop, path: Path) -> Threads | None:
        if loop.direction or any(loop.axis in step.ordered for step in loop.steps):
            return None
        private, shared = list[Reduce](), list[Reduce]()
        joinable = self.schedule.joinable  # such a loop usually has one turn
        for step in loop.steps:
            if not isinstance(step, Reduce) or len(self.schedule.start_of(step)) > len(path):
                continue
            start, columns = self.schedule.start_of(step), self.schedule.columns_of(step)
            if self.schedule.nesting.bundles:  # its sums must stay in registers
                return None
            if step.is_serial or step.is_scan:
                if loop.axis not in columns:
                    return None
            elif not columns or all(each.axis in joinable for each in path[len(start) :]):
                private.append(step)
            elif self._splits_columns(step, loop):
                shared.append(step)
            elif not loop.is_innermost:
                return None
        return Threads(_work(loop), tuple(private), tuple(shared))

    def _depth(self, path: Path) -> int:
        return sum(loop.axis not in self.schedule.joinable for loop in path)

    def _is_copy(self, loop: Loop) -> bool:
        (step, *others), nodes = loop.steps, loop.varying
        is_store = isinstance(step, Store) and not (others or step.positions[0])
        is_load = len(nodes) == 1 and nodes[0].op is LOAD and nodes[0].args[0].op is INPUT
        is_line = is_load and nodes[0].args[0].axes.isdisjoint(self.schedule.nesting.counts)
        return is_store and is_line and not self._shared.get(loop)

    def _lighter(self, loop: Loop, path: Path) -> When | None:
        """Return the call that turns off a dear function, and the optional sums beside it.

        Even where they are skipped, they take registers and branches from the rest of a turn.
        """
        inside, assumed = (*path, loop), dict[Expr, bool]()
        dear = [n for n in loop.varying if n.op.cost >= LONG_TURN and self.options(n, inside)]
        if not dear or cost_of(loop.varying) > _COPIED_TURN:
            return None
        parts: list[Expr | Step] = [dear[0], *(s for s in loop.steps if isinstance(s, Reduce))]
        for part in parts:
            # The gradient of an output is optional too, but is usually there.
            options = (e for e in self.options(part, inside) if not e[0].name.endswith("_grad"))
            for test, holds in islice(options, 1):
                assumed.setdefault(test, not holds)
        if not assumed:
            return None
        tests = {node.args[0]: None for node in loop.varying if node.op is fn.WHERE}
        assumed |= {
            t: not assumed[t.args[0]] for t in tests if t.op is fn.NOT and t.args[0] in assumed
        }
        stores = (self.when(step, inside) for step in loop.steps if isinstance(step, Store))
        outputs = {name for when in stores for name in when.outputs}
        # Of several gradients, a call often wants only some.
        return When(tuple(outputs) if len(outputs) == 1 else (), tuple(assumed.items()))

    def _innermost(self, loop: Loop, path: Path) -> Iterator[Statement]:
        reads = {node: self._kept[by][node] for node, by in self._kept_for(loop).items()}
        # A loop further in has enough of them around it to keep the threads busy.
        has_threads = self._depth(path) < 2 and not is_in_tile(loop, path)
        yield Pass(
            loop.axis,
            self._steps(loop, path),
            reads | self._shared.get(loop, {}),
            self._kept.get(loop, {}),
            self._threads(loop, path) if has_threads else None,
            Prefetching(self, self._shared.get(loop, {})).of(loop, path),
            unroll=2 if _work(loop)[()] <= _SHORT_TURN else 1,
            bounds=loop.bounds,
            is_copy=bool(path) and self._is_copy(loop),
            edges=self._edges(loop),
            points=dict(self._points(loop)),
            lighter=self._lighter(loop, path),
            shifts=(shifts := self._shifts(loop)),
            in_range=range_tests(loop.varying, shifts.values()),
            direction=loop.direction,
        )

    def _filled(self, lines: Mapping[Expr, Line], axes: Sequence[str], path: Path) -> Body:
        """Return the loops that compute these values at each position of `axes`."""
        *outer, lane = axes
        parts = parts_along(lines, lane)
        given = (arg for part in parts for arg in part.args if not (arg.uniform or is_source(arg)))
        fixed = Let(tuple(dict.fromkeys(each for each in given if lane not in each.axes)))
        # Each loop has threads, since those around it may have joined it.
        threads = [
            None if path else Threads({tuple(axes[at + 1 :]): cost_of(parts)}, ())
            for at in range(len(axes))
        ]
        body: Body = fixed, Pass(lane, {}, keeps=lines, threads=threads.pop())
        for axis in reversed(outer):
            body = (For(axis, body, threads.pop()),)
        return body

    def _share(self, loop: Loop, path: Path) -> Iterator[Statement]:
        """Fill a buffer with each value that a pass would compute again in every turn of `loop`."""
        is_inner = bool(self._depth(path)) and loop.axis not in self.schedule.joinable
        for inner in dict.fromkeys(self.schedule.paths[step][-1] for step in loop.steps):
            loops = (*self.schedule.paths[inner], inner)[len(path) :]
            if not inner.is_innermost or any(each.bounds for each in loops[1:]):
                continue
            shared, tables = self._shared.setdefault(inner, {}), dict[tuple[str, ...], list[Expr]]()
            for node in shared_values(self.schedule, loops, shared, is_inner=is_inner):
                axes = tuple(each.axis for each in loops if each.axis in node.axes)
                is_integer = self.schedule.program.typer.kind_of(node) == Kind.INTEGER
                shared[node] = Line("shared", axes, is_integer)
                tables.setdefault(axes, []).append(node)
            for axes, nodes in tables.items():
                lines = {node: shared[node] for node in nodes}
                yield from lines.values()
                yield If(self.when(inner, (*path, loop)), self._filled(lines, axes, path))

    def _outer(self, loop: Loop, path: Path) -> Iterator[Statement]:
        is_joinable = loop.axis in self.schedule.joinable
        if loop.axis not in self.schedule.tiles:
            yield from self._share(loop, path)
        is_usually_one_turn = bool(path) and is_joinable
        threads = None if is_usually_one_turn else self._threads(loop, path)
        nodes = [] if is_usually_one_turn else row_values(self.schedule, loop)
        if lines := {node: Line("of_rows", (loop.axis,)) for node in nodes}:
            work = Threads({(): cost_of(postorder(nodes))}, ()) if threads and not path else None
            yield from lines.values()
            yield If(When(), (Pass(loop.axis, {}, keeps=lines, threads=work),))
        body = self._body(loop.body, (*path, loop))
        yield For(loop.axis, body, threads, loop.bounds, lines, loop.direction)

    def _loop(self, loop: Loop, path: Path) -> Iterator[Statement]:
        yield from self._made.get(loop, ())
        yield from super()._loop(loop, path)
