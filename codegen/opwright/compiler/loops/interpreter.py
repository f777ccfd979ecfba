"""Runs the loop IR on Python's numbers, so that a plan can be checked with no C++ compiler.

Floats are doubles, and integers have 64 bits. A result is there only once its reduction has
finished: memory that was not written reads as NaN or zero.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, assert_never

from opwright.compiler.forms.bits import BITS_OF, FROM_BITS
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.gather import LOAD
from opwright.compiler.forms.leaves import INDEX, INPUT, SIZE
from opwright.compiler.forms.random import ROUNDED_AT_RANDOM
from opwright.compiler.forms.scan import CUMSUM
from opwright.compiler.ir import ieee
from opwright.compiler.ir.dtypes import DTYPES
from opwright.compiler.ir.expr import Expr, Kind
from opwright.compiler.loops.nest import (
    Allocate,
    Barrier,
    Begin,
    Body,
    Do,
    Finish,
    For,
    If,
    Let,
    Line,
    Pass,
    When,
)
from opwright.compiler.loops.nesting import bundle_of
from opwright.compiler.loops.planner import Planner
from opwright.compiler.loops.schedule import Schedule
from opwright.compiler.loops.steps import Check, Overwrite, Reduce, Step, Store, scans_among
from opwright.compiler.loops.tiles import tile_of
from opwright.compiler.passes.evaluate import evaluated

#: A tensor or a buffer. A key has a position for each axis, and `...` is one axis.
Array = dict[tuple[int, ...], Any]
_TILE_WIDTH = 2


@dataclass(frozen=True)
class Operands:
    sizes: Mapping[str, int]
    #: An `Array` for each tensor, and the attributes. What is absent is None.
    arguments: Mapping[str, Any]
    #: The outputs that the call wants.
    wanted: Container[str]
    #: Rounds a number to the dtype of that name.
    rounded: Callable[[Any, str], Any]
    #: Give the bits that a float has in that dtype, and the float that has an integer's low bits.
    bits_of: Callable[[float, str], int] = BITS_OF.never
    from_bits: Callable[[int, str], float] = FROM_BITS.never


@dataclass(frozen=True, slots=True)
class _Place:
    positions: Mapping[str, int]
    known: dict[Expr, Any]
    #: The state of each reduction that has begun, by its position along the accumulator's axes.
    states: dict[Reduce, Array]

    def inner(self, **positions: int) -> "_Place":
        return _Place({**self.positions, **positions}, dict(self.known), self.states)

    def along(self, axes: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(self.positions[axis] for axis in axes)


class _Interpreter:
    def __init__(self, schedule: Schedule, operands: Operands) -> None:
        self._schedule, self._operands = schedule, operands
        self._kind_of = schedule.program.typer.kind_of
        self._numbers: dict[Expr, Any] = {}
        self._buffers: dict[Expr | Line, Array] = {}
        self._held = {node: schedule.held_axes(step) for node, step in schedule.producers.items()}
        self._columns = {step: schedule.columns_of(step) for step in schedule.producers.values()}
        self._sizes = dict(operands.sizes)
        for axis, extent in schedule.extents.items():
            self._sizes[axis] = self._value(extent, _Place({}, {}, {}))
        for axis, tile in schedule.tiles.items():
            self._sizes[axis] = -(-self._sizes[tile.axis] // _TILE_WIDTH)
        self.outputs: dict[str, Array] = {name: {} for name in schedule.frame.outputs}

    def _load(self, node: Expr, placed: list[int], place: _Place) -> Any:
        source, here = node.args[0], {**place.positions}
        here.update(zip(node.over, placed, strict=True))
        if source.op is not INPUT:
            unwritten = math.nan if self._kind_of(node) == Kind.FLOATING else 0
            return self._buffers[source].get(tuple(here[a] for a in self._held[source]), unwritten)
        array = self._operands.arguments[source.name]
        return array[tuple(here[axis] for axis in source.over)] if array else 0

    def _computed(self, node: Expr, place: _Place) -> Any:
        args = [self._value(arg, place) for arg in node.args[node.op is LOAD :]]
        if node.op is LOAD:
            return self._load(node, args, place)
        if node.op is INDEX:
            return place.positions[node.over[0]]
        if node.op in (CAST, BITS_OF, FROM_BITS, ROUNDED_AT_RANDOM):
            frame = self._schedule.frame
            chosen = frame.choice_of(node.name) and self._operands.arguments[node.name]
            (word,) = [chosen] if chosen else frame.words(node.name or node.text)
            if node.op is ROUNDED_AT_RANDOM:
                return ROUNDED_AT_RANDOM.evaluate(args[0], args[1], word)
            if node.op is not CAST:
                read = self._operands.bits_of if node.op is BITS_OF else self._operands.from_bits
                return read(args[0], word if word in DTYPES else "float64")
            return self._operands.rounded(args[0], word) if word in DTYPES else args[0]
        leaves = self._operands.sizes if node.op is SIZE else self._operands.arguments
        value = evaluated(node, args, leaves)
        return ieee.wrapped(value) if type(value) is int and not node.uniform else value

    def _value(self, node: Expr, place: _Place) -> Any:
        known = self._numbers if node.uniform else place.known
        if node not in known:
            known[node] = self._computed(node, place)
        return known[node]

    def _holds(self, when: When, place: _Place) -> bool:
        if when.either:
            return any(self._holds(each, place) for each in when.either)
        is_wanted = not when.outputs or any(name in self._operands.wanted for name in when.outputs)
        return is_wanted and all(self._value(test, place) == truth for test, truth in when.options)

    def _states(self, step: Reduce) -> Array:
        return defaultdict(lambda: step.op.start(self._kind_of(step.values[0])))

    def _turns(self, axis: str, place: _Place) -> range:
        turns = range(self._sizes[axis])
        tile = place.positions.get(tile_of(axis))
        return turns if tile is None else turns[tile * _TILE_WIDTH :][:_TILE_WIDTH]

    def _everywhere(self, axes: tuple[str, ...], place: _Place) -> Iterator[tuple[int, ...]]:
        """An empty axis has room for one element, since an unused index is still read."""
        return product(*(self._turns(axis, place) or [0] for axis in axes))

    def _begin(self, step: Reduce, place: _Place) -> None:
        place.states[step] = self._states(step)

    def _allocate(self, step: Reduce, place: _Place) -> None:
        held = self._everywhere(self._held[step.node], place) if step.is_scatter else ()
        self._buffers[step.node] = dict.fromkeys(held, step.op.start(self._kind_of(step.node)))

    def _finish(self, step: Reduce, place: _Place) -> None:
        node, states, columns = step.node, place.states.pop(step), self._columns[step]
        if step.is_scan or (not states and self._schedule.is_unwritten_when_empty(step)):
            return
        if step.is_serial:
            numbers = step.op.laid_out(states[()], self._sizes[node.name or node.over[0]])
            for at, each in enumerate(numbers):
                self._buffers[node][place.inner(**{node.over[0]: at}).along(self._held[node])] = (
                    each
                )
            return
        count = math.prod(self._sizes[axis] for axis in node.over)
        for column in self._everywhere(columns, place):
            result = step.op.finish(states[column])
            where = place.inner(**dict(zip(columns, column, strict=True))).along(self._held[node])
            self._buffers[node][where] = ieee.divide(result, count) if step.op.averages else result

    def _do(self, step: Step, values: list[Any], place: _Place) -> None:
        if isinstance(step, Overwrite):
            at = place.inner(**step.positions[0], **{step.axis: values[1]})
            if values[2]:
                axes = self._schedule.frame.outputs[step.output]
                self.outputs[step.output][at.along(axes)] = values[0]
        elif isinstance(step, Store):
            axes = self._schedule.frame.outputs[step.output]
            nesting = self._schedule.nesting
            first = {a: place.positions.get(bundle_of(a), 0) * n for a, n in nesting.counts.items()}
            for own, value in zip(step.positions, values, strict=True):
                fixed = {axis: first[axis] + at for axis, at in own.items()}
                if all(at < self._sizes[axis] for axis, at in fixed.items()):
                    self.outputs[step.output][place.inner(**fixed).along(axes)] = value
        elif isinstance(step, Check):
            if values[0]:
                raise IndexError(f"{step.index.subject} has {values[1]}, which is out of range")
        elif isinstance(step, Reduce) and step.is_scatter:
            where = place.inner(**{step.node.over[0]: values[1]}).along(self._held[step.node])
            results = self._buffers[step.node]
            results[where] = step.op.step(results[where], values[0], 0)
        else:
            assert isinstance(step, Reduce)
            states, column = place.states[step], place.along(self._columns[step])
            position = place.positions[step.node.over[-1]]
            states[column] = step.op.step(states[column], values[0], position)

    def _advance(self, steps: Iterable[Step], place: _Place) -> None:
        for step in scans_among(steps):
            states, column = place.states[step], place.along(self._columns[step])
            before, terms = states[column], [self._value(each, place) for each in step.values]
            after = step.op.step(before, terms, 0)
            states[column] = after = ieee.wrapped(after) if type(after) is int else after
            results = self._buffers.setdefault(step.node, {})
            results[place.along(self._held[step.node])] = after if step.op is CUMSUM else before

    def _steps(self, steps: Mapping[Step, When], place: _Place) -> None:
        steps = {step: when for step, when in steps.items() if not scans_among([step])}
        values = {step: [self._value(each, place) for each in step.values] for step in steps}
        for step, when in steps.items():
            if self._holds(when, place):
                self._do(step, values[step], place)

    def _turn(self, loop: For | Pass, place: _Place) -> None:
        here = place.positions[loop.axis]
        for node, line in loop.reads.items():
            place.known[node] = self._buffers[line].get(place.along(line.axes), math.nan)
        if isinstance(loop, For):
            return self.run(loop.body, place)
        for test, edge in loop.edges.items():
            place.known[test] = (here < self._value(edge.limit, place)) == edge.is_upper
        is_in_range = True
        for load, (axis, _, step, offset) in loop.shifts.items():
            wanted = here * self._value(step, place) + self._value(offset, place)
            at = max(0, min(wanted, self._sizes[axis] - 1))
            is_in_range &= 0 <= wanted < self._sizes[axis]
            if load.op is not LOAD:
                continue
            pairs = zip(load.over, load.args[1:], strict=True)
            placed = [at if own == axis else self._value(each, place) for own, each in pairs]
            place.known.setdefault(load, self._load(load, placed, place))
        place.known.update(loop.in_range if is_in_range else {})
        self._advance(loop.steps, place)
        for node, line in loop.keeps.items():
            self._buffers[line][place.along(line.axes)] = self._value(node, place)
        return self._steps(loop.steps, place)

    def _loop(self, loop: For | Pass, place: _Place) -> None:
        """If threads may share a loop, its second half runs first, with its own reductions."""
        whole = self._turns(loop.axis, place)
        for bound in loop.bounds:
            limit = self._value(bound.limit, place)
            start, stop = (0, limit) if bound.is_upper else (limit, whole.stop)
            whole = range(max(start, whole.start), min(stop, whole.stop))
        whole = whole[::-1] if loop.direction == "backward" else whole
        private = loop.threads.private if loop.threads else ()
        middle = len(whole) // 2 if loop.threads else len(whole)
        later = {step: self._states(step) for step in private}
        for turns, own in ((whole[middle:], later), (whole[:middle], {})):
            thread = replace(place, states=place.states | own)
            for turn in turns:
                self._turn(loop, thread.inner(**{loop.axis: turn}))
        for step, states in later.items():
            for column, state in states.items():
                place.states[step][column] = step.op.merged(place.states[step][column], state)

    def run(self, body: Body, place: _Place) -> None:
        for statement in body:
            match statement:
                case Let(values):
                    for each in values:
                        self._value(each, place)
                case Line():
                    self._buffers[statement] = {}
                case Allocate(step):
                    self._allocate(step, place)
                case Begin(step):
                    self._begin(step, place)
                case Finish(step):
                    self._finish(step, place)
                case Do(step, when):
                    self._advance([step], place)
                    self._steps({step: when}, place)
                case Pass() | For():
                    self._loop(statement, place)
                case If(when, inside):
                    self.run(inside if self._holds(when, place) else (), place.inner())
                case Barrier():
                    pass
                case _:
                    assert_never(statement)


def interpret(planner: Planner, operands: Operands) -> dict[str, Array]:
    """Return each output. One that is not wanted may lack elements."""
    interpreter = _Interpreter(planner.schedule, operands)
    interpreter.run(planner.plan(), _Place({}, {}, {}))
    return interpreter.outputs
