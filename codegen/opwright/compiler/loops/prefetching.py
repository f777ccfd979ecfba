"""Decides what each pass of a CPU kernel asks the memory for, ahead of its use."""

from collections.abc import Container, Iterator, Sequence

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import GROUPS, LOAD
from opwright.compiler.forms.leaves import INPUT, constant, index
from opwright.compiler.forms.reductions import is_source
from opwright.compiler.ir.dtypes import DTYPES
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.ir.primitive import Primitive
from opwright.compiler.loops.nest import Prefetch
from opwright.compiler.loops.nesting import bundle_of
from opwright.compiler.loops.planner import Planner
from opwright.compiler.loops.schedule import Loop, Path, cost_of
from opwright.compiler.loops.steps import Store
from opwright.compiler.loops.tiles import tile_of

# In additions. A turn that costs more hides the wait for a line of memory.
LONG_TURN = 10
# The terms of a scatter are often short, so one turn hides too little of the wait.
_TERMS_AHEAD = 8
# So does a short line that an index picks. A pass looks this far ahead, within both limits.
_ELEMENTS_AHEAD, _MOST_LINES_AHEAD = 512, 32


def is_in_tile(loop: Loop, path: Path) -> bool:
    return any(each.axis == tile_of(loop.axis) for each in path)


def _stores(loop: Loop) -> list[Store]:
    """Return those that walk their outputs in order, which a `put` does not."""
    return [step for step in loop.steps if type(step) is Store]


def _sources_of(values: Sequence[Expr]) -> set[Primitive]:
    loads = (each for each in postorder(values, is_source) if each.op is LOAD)
    return {each.args[0].op for each in loads}


class Prefetching:
    """The pass takes its `shared` values from a buffer, and so does not read what they are from."""

    def __init__(self, planner: Planner, shared: Container[Expr]) -> None:
        self._planner, self._schedule, self._shared = planner, planner.schedule, shared

    def _is_wide(self, store: Store) -> bool:
        """Whether it keeps the memory busy. A quantiser's single bytes do not."""
        words = self._schedule.frame.words(store.output)
        return any(each not in DTYPES or DTYPES[each].itemsize > 1 for each in words)

    def _uncached(self, loop: Loop, path: Path) -> frozenset[str]:
        """Return the tensors that this pass writes, or of which it is the first to read a row."""
        passes = path[-1].loops if path else [loop]
        # An option or an unwanted output may skip a pass.
        earlier = [
            each for each in passes[: passes.index(loop)] if not self._planner.when(each, path)
        ]
        older = {node for each in earlier for node in each.varying}
        outer = {each.axis for each in path}
        new = (node for node in loop.varying if node.op is LOAD and node not in older)
        read = (
            node.args[0].name for node in new if node.args[0].op is INPUT and outer <= node.axes
        )
        return frozenset([*read, *(step.output for step in _stores(loop))])

    def _next_loads(self, loop: Loop, around: Loop) -> tuple[Expr, ...]:
        """Return the loads that were new in the pass before this one."""
        passes = around.loops
        is_busy = any(isinstance(step, Store) and self._is_wide(step) for step in loop.steps)
        if is_busy or not (number := passes.index(loop)) or passes[number - 1].axis != loop.axis:
            return ()
        older = {node for each in passes[: number - 1] for node in each.varying}
        return tuple(
            node
            for node in passes[number - 1].varying
            if node.op is LOAD and node.args[0].op is INPUT and not node.over
            if node not in older and around.axis in node.axes
        )

    def _next_stores(self, loop: Loop, around: Loop) -> tuple[Store, ...]:
        """Return what the next pass writes, if this one computes for long and writes nothing."""
        if cost_of(loop.varying) <= LONG_TURN or any(isinstance(s, Store) for s in loop.steps):
            return ()
        after = around.loops[around.loops.index(loop) + 1 :][:1]
        alike = (each for each in after if each.axis == loop.axis and each.is_innermost)
        stores = (step for each in alike for step in _stores(each))
        return tuple(step for step in stores if not self._schedule.saves(step))

    def _lines_ahead(self, axis: str) -> Expr:
        shortest = constant(_ELEMENTS_AHEAD // _MOST_LINES_AHEAD)
        length = fn.MAXIMUM(self._schedule.elements.size(axis), shortest)
        return fn.MAXIMUM(fn.FLOOR_DIVIDE(constant(_ELEMENTS_AHEAD), length), constant(1))

    def _next_taken(self, loop: Loop, row: Loop) -> Iterator[Expr]:
        """Yield the lines that an index picks in a later turn. They may lie anywhere in memory."""
        elements = self._schedule.elements
        for load in (n for n in loop.varying if n.op is LOAD and n.args[0].op is INPUT):
            parts = postorder(load.args[1:])
            sources = [each for each in parts if is_source(each) and row.axis in each.axes]
            is_line = all(loop.axis not in each.axes for each in parts)
            if sources and is_line and all(each.op is INPUT for each in sources):
                ahead = self._lines_ahead(loop.axis)
                later = elements.clamped(fn.ADD(index(row.axis), ahead), row.axis)
                yield elements.at(load, row.axis, later)
            elif is_line and _sources_of(load.args[1:]) == {GROUPS}:
                ahead = fn.ADD(index(row.axis), constant(_TERMS_AHEAD))
                later = fn.MINIMUM(ahead, fn.SUBTRACT(elements.size(row.axis), constant(1)))
                yield elements.at(load, row.axis, elements.typed(later))

    def _next_bundle(self, loop: Loop, row: Loop) -> Iterator[Expr]:
        """Yield the lines of a matrix that meet a single row in the next turn."""
        elements, bundles = self._schedule.elements, self._schedule.nesting.bundles
        if [row.axis] == [*map(bundle_of, bundles)]:
            later = elements.typed(fn.ADD(index(row.axis), constant(1)))
            loads = (n for n in loop.varying if n.op is LOAD and row.axis in n.axes)
            yield from (elements.at(load, row.axis, later) for load in loads)

    def _apart(self, loop: Loop, row: Loop, own: Container[str]) -> Iterator[Expr | Store]:
        """Yield each access to a tensor with a third axis, which may lie between two lines."""
        accesses: dict[str, Expr | Store] = {
            **{n.args[0].name: n for n in loop.varying if n.op is LOAD and not n.over},
            **{s.output: s for s in _stores(loop) if not s.positions[0]},
        }
        frame, looped = self._schedule.frame, self._schedule.nesting.loops
        for name, axes in {**frame.inputs, **frame.outputs}.items():
            is_one_line = name in accesses and len(looped(axes)) == len(axes)
            if is_one_line and name in own and {loop.axis, row.axis} < {*axes}:
                yield accesses[name]

    def of(self, loop: Loop, path: Path) -> Prefetch:
        if "backward" in (each.direction for each in path):
            return Prefetch()
        own = self._uncached(loop, path)
        if loop.direction == "backward":
            return Prefetch(own, is_backward=True)
        if not path:
            return Prefetch(own)
        row = path[-1]
        if taken := (*self._next_taken(loop, row), *self._next_bundle(loop, row)):
            return Prefetch(own - {each.args[0].name for each in taken}, taken=taken)
        if is_in_tile(loop, path) and row.axis not in self._schedule.tiles:
            values = (value for step in loop.steps for value in step.values)
            read = set(postorder(values, lambda each: is_source(each) or each in self._shared))
            loads = (
                n for n in loop.varying if n in read and n.op is LOAD and n.args[0].op is INPUT
            )
            tiled: list[Expr | Store] = [
                *(each for each in loads if row.axis in each.axes and not each.over),
                *_stores(loop),
            ]
            names = {e.output if isinstance(e, Store) else e.args[0].name for e in tiled}
            return Prefetch(own - names, row=row.axis, tiled=tuple(tiled))
        loads_ahead, stores_ahead = self._next_loads(loop, row), self._next_stores(loop, row)
        apart = tuple(self._apart(loop, row, own))
        return Prefetch(own, loads_ahead, stores_ahead, row.axis, apart=apart)
