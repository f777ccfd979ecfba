"""Prints the statements of a tensor formula. A subclass for each device prints its loops."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import assert_never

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
)
from opwright.compiler.loops.steps import Step
from opwright.emit.cpp.accumulators import Accumulator
from opwright.emit.cpp.blocks import Block, Context, Memory
from opwright.emit.cpp.passes import StepWriter
from opwright.emit.cpp.spelling import Namer, axis_word, literal


class NestWriter(ABC):
    def __init__(
        self, context: Context, namer: Namer, accumulators: Mapping[Step, Accumulator]
    ) -> None:
        self._context, self._namer, self._accumulators = context, namer, accumulators
        self._schedule = schedule = context.schedule
        self._lines: dict[Line, Memory] = {}
        #: What it adds to the formula's struct.
        self.members: list[str] = []
        # The members are named first, so that no local variable hides one.
        for step in schedule.steps:
            for node in (*step.roots, *(arg for each in step.nodes for arg in each.args)):
                if node.uniform:
                    context.uniforms.operand(node)
            for demand in (schedule.demand(step), *map(schedule.demand, step.nodes)):
                for condition, _ in schedule.in_order(demand):
                    context.uniforms.reserve_name(condition)

    @abstractmethod
    def functions(self) -> list[str]:
        """Return the lines of `run`, and of the member functions that it needs."""

    @abstractmethod
    def _pass(self, loop: Pass, block: Block) -> None: ...

    def _inside(self, loop: For, block: Block) -> Block:
        for node, line in loop.reads.items():
            text = f"{self._lines[line].name}.at({block.loops[loop.axis]})"
            block.known[node] = block.define("Float", block.name_for(node), text)
        return self._body(loop.body, block)

    def _for(self, loop: For, block: Block) -> None:
        first, end = "0", block.span(loop.axis, loop.bounds)
        if end != self._context.sizes[loop.axis]:
            span = block.define("Span", f"{axis_word(loop.axis)}_span", end)
            first, end = f"{span}.begin", f"{span}.end"
        inner = self._inside(loop, block.inner(loop.axis))
        turn = inner.loops[loop.axis]
        counting = f"{first}; {turn} < {end}; ++{turn}"
        if loop.direction == "backward":
            counting = f"{end} - 1; {turn} >= {first}; --{turn}"
        block.enclose(f"for (int64_t {turn} = {counting}) {{", inner)

    def _begin_turn(self, loop: Pass, block: Block) -> Block:
        return block.inner(loop.axis, is_lane=True)

    def _turn(self, loop: Pass, block: Block) -> tuple[Block, StepWriter]:
        limits = {test: block.number(edge.limit) for test, edge in loop.edges.items()}
        points = {test: block.number(position) for test, position in loop.points.items()}
        inner = self._begin_turn(loop, block)
        for test, position in points.items():
            inner.known[test] = f"only_lane<Real>({position} - {inner.loops[loop.axis]})"
        for test, edge in loop.edges.items():
            side = "lanes_before" if edge.is_upper else "lanes_from"
            inner.known[test] = f"{side}<Real>({limits[test]} - {inner.loops[loop.axis]})"
        inner.bind(loop.in_range)
        for test, holds in loop.in_range.items():
            text = f"if_in_range<{literal(holds)}>(lanes, {inner.known[test]})"
            inner.known[test] = inner.define("Bool", "test", text)
        writer = StepWriter(block, inner, self._accumulators, loop.shifts)
        reads, keeps = (
            {n: self._lines[line] for n, line in each.items()} for each in (loop.reads, loop.keeps)
        )
        writer.write(loop.steps, reads, keeps)
        return inner, writer

    def _body(self, body: Body, block: Block) -> Block:
        test = self._context.test
        for statement in body:
            match statement:
                case Let(values):
                    block.bind(values)
                case Line(purpose, axes, holds_integers):
                    type_ = (
                        f"Temporary<Real, {'int64_t' if holds_integers else 'Real'}, {len(axes)}>"
                    )
                    _, self._lines[statement] = block.buffer(type_, purpose, axes)
                case Allocate(step, when):
                    self._accumulators[step].allocate(block, test(when))
                case Begin(step, when):
                    self._accumulators[step].begin(block, test(when))
                case Finish(step):
                    self._accumulators[step].finish(block)
                case Do(step, when):
                    StepWriter(block, block, self._accumulators, {}).write({step: when}, {}, {})
                case Pass():
                    self._pass(statement, block)
                case For():
                    self._for(statement, block)
                case If(when, inside):
                    opening = f"if ({test(when)}) {{" if when else "{"
                    block.enclose(opening, self._body(inside, block.inner()))
                case Barrier():
                    block.lines.append("team::barrier();")
                case _:
                    assert_never(statement)
        return block
