"""Prints graphs and loops for people, with one node or statement on a line."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import assert_never

from opwright.compiler.forms.leaves import ATTRIBUTE, CONSTANT, INPUT
from opwright.compiler.forms.reductions import is_source
from opwright.compiler.forms.scan import Running
from opwright.compiler.forms.stack import UNSTACK
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.ir.frame import Frame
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
from opwright.compiler.loops.planner import Planner
from opwright.compiler.loops.schedule import Schedule
from opwright.compiler.loops.steps import Reduce, Step, Store, scans_among
from opwright.compiler.passes.types import Typer


class _Names:
    """Gives each node with arguments the author's name for it, or else a number."""

    def __init__(self, written: Mapping[Expr, str]) -> None:
        self._written, self._numbers = written, count(1)
        self._names: dict[Expr | Line, str] = {}

    def of(self, node: Expr | Line) -> str:
        if isinstance(node, Expr) and not node.args:
            if node.op in (CONSTANT, INPUT, ATTRIBUTE):
                return node.name or repr(node.value)
            parts = filter(None, (node.name, *node.over, node.text and repr(node.text)))
            return f"{node.op}({', '.join(parts)})"
        if node not in self._names:
            written = node.purpose if isinstance(node, Line) else self._written.get(node, "")
            self._names[node] = f"{written}%{next(self._numbers)}"
        return self._names[node]

    def definition(self, node: Expr) -> str:
        parts = [
            *map(self.of, node.args),
            *filter(None, (node.text, node.name and f"{node.name}.dtype")),
        ]
        parts += [f"over={' '.join(node.over)}"] * bool(node.over)
        parts += [f"at={node.value}"] * (node.op is UNSTACK)
        parts += ["reverse"] if isinstance(node.op, Running) and node.value else []
        return f"{self.of(node)} = {node.op}({', '.join(parts)})"


def graph_lines(
    outputs: Sequence[Expr], written: Mapping[Expr, str], frame: Frame, typer: Typer | None = None
) -> Iterator[str]:
    """Each node is followed by its axes, and with a `typer` by its dtype class."""
    names = _Names(written)
    for node in (each for each in postorder(outputs) if each.args):
        kind = f"{typer.kind_of(node).label} " if typer else ""
        yield f"{names.definition(node)} : {kind}[{' '.join(frame.ordered(node.axes))}]"
    for output, value in zip(frame.outputs, outputs, strict=True):
        yield f"{output} = {names.of(value)}"


class _Loops:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._names = schedule, _Names(schedule.names)

    def _computed(self, roots: Iterable[Expr], known: set[Expr]) -> Iterator[str]:
        new = postorder(roots, lambda node: node in known or not node.args or is_source(node))
        known.update(new)
        return map(self._names.definition, new)

    def _test(self, when: When) -> str:
        if when.either:
            return " or ".join(map(self._test, when.either))
        tests = [f"wants({' or '.join(when.outputs)})"] * bool(when.outputs)
        tests += ("not " * (not holds) + self._names.of(each) for each, holds in when.options)
        tests += [" is not ".join(when.apart)] * bool(when.apart)
        return " and ".join(tests)

    def _steps(self, steps: Mapping[Step, When], known: set[Expr]) -> Iterator[str]:
        for scan in (scans := scans_among(steps)):
            yield from self._computed(scan.values, known)
            yield self._names.definition(scan.node)
        steps = {step: when for step, when in steps.items() if step not in scans}
        yield from self._computed((each for step in steps for each in step.values), known)
        yield from self._computed(
            (test for each in steps.values() for test, _ in each.options), known
        )
        for step, when in steps.items():
            if isinstance(step, Reduce):
                action = f"{step.op.word} into {self._names.of(step.node)}"
            else:
                action = f"store {step.output}" if isinstance(step, Store) else "check index"
            values = ", ".join(map(self._names.of, step.values))
            yield f"{f'if {self._test(when)}: ' * bool(when)}{action} <- {values}"

    def _turn(self, loop: Pass, known: set[Expr]) -> Iterator[str]:
        name = self._names.of
        yield from self._computed(loop.keeps, known)
        yield from (f"keep {name(line)} <- {name(node)}" for node, line in loop.keeps.items())
        yield from self._steps(loop.steps, known)

    def _loop(self, loop: For | Pass, known: set[Expr]) -> Iterator[str]:
        is_pass = isinstance(loop, Pass)
        yield from self._computed((each.limit for each in loop.bounds), known)
        words = [
            loop.axis,
            *(
                f"{'before' if b.is_upper else 'from'} {self._names.of(b.limit)}"
                for b in loop.bounds
            ),
            *filter(None, [loop.direction]),
            *["in vectors"] * is_pass,
            *["on threads"] * bool(loop.threads),
        ]
        yield f"for {', '.join(words)}:"
        name = self._names.of
        yield from (f"  {name(node)} = read {name(line)}" for node, line in loop.reads.items())
        known.update(loop.reads)
        inside = self.lines(loop.body, known) if isinstance(loop, For) else self._turn(loop, known)
        yield from (f"  {line}" for line in inside)

    def lines(self, body: Body, known: set[Expr]) -> Iterator[str]:
        name, schedule = self._names.of, self._schedule
        for statement in body:
            match statement:
                case Let(values):
                    yield from self._computed(values, known)
                case Line():
                    yield f"allocate {name(statement)} [{' '.join(statement.axes)}]"
                case Allocate(step):
                    if axes := schedule.held_axes(step):
                        yield f"allocate {name(step.node)} [{' '.join(axes)}]"
                case Begin(step):
                    yield f"begin {name(step.node)} [{' '.join(schedule.columns_of(step))}]"
                case Finish(step):
                    yield f"finish {name(step.node)}"
                case Do(step, when):
                    yield from self._steps({step: when}, known)
                case Pass() | For():
                    yield from self._loop(statement, set(known))
                case If(when, inside):
                    tests = (test for each in (when, *when.either) for test, _ in each.options)
                    yield from self._computed(tests, known)
                    yield from [f"if {self._test(when)}:"] * bool(when)
                    yield from ("  " * bool(when) + line for line in self.lines(inside, set(known)))
                case Barrier():
                    yield "barrier"
                case _:
                    assert_never(statement)


def loop_lines(planner: Planner) -> Iterator[str]:
    return _Loops(planner.schedule).lines(planner.plan(), set())
