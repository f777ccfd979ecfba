"""Turns a schedule into statements. A subclass for each device says how one loop is run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import LOAD
from opwright.compiler.forms.leaves import index
from opwright.compiler.forms.reductions import is_source
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.loops.masks import Bound
from opwright.compiler.loops.nest import Allocate, Begin, Body, Do, Finish, If, Let, Statement, When
from opwright.compiler.loops.schedule import Loop, Path, Schedule, steps_in
from opwright.compiler.loops.shifts import Shift, shift_of
from opwright.compiler.loops.steps import Reduce, Step, Store


class Planner(ABC):
    """With `has_mask`, a call may want only some of the outputs."""

    def __init__(self, schedule: Schedule, *, has_mask: bool) -> None:
        self.schedule = schedule
        self._masked = tuple(schedule.frame.outputs) if has_mask else schedule.frame.saved

    @abstractmethod
    def plan(self) -> Body:
        """Return the whole kernel."""

    @abstractmethod
    def _innermost(self, loop: Loop, path: Path) -> Iterator[Statement]: ...

    @abstractmethod
    def _outer(self, loop: Loop, path: Path) -> Iterator[Statement]: ...

    def _kept_for(self, loop: Loop) -> Mapping[Expr, Loop]:
        """Return the values that this pass reads from an earlier one."""
        return {}

    def options(self, part: Expr | Step | Loop, path: Path = ()) -> tuple[tuple[Expr, bool], ...]:
        """Return the options that `part` is used under, beyond what its loops have tested."""
        demand = self.schedule.demand(part)
        asked = demand - self.schedule.demand(path[-1]) if path and demand else demand
        return tuple(self.schedule.in_order(asked))

    def when(self, part: Step | Loop, path: Path) -> When:
        serves = self.schedule.serves[part]
        around = self.schedule.serves[path[-1]] if path else set(self.schedule.frame.outputs)
        is_asked = serves.issubset(self._masked) and serves != around
        outputs = tuple(name for name in self._masked if is_asked and name in serves)
        first = steps_in(part)[0]
        copy = first if isinstance(first, Store) and first.copies and not path else None
        return When(outputs, self.options(part, path), (copy.output, copy.copies) if copy else ())

    def _step_when(self, step: Step, path: Path) -> When:
        """A register may as well take terms that nobody wants, unless an option leaves them out."""
        if isinstance(step, Reduce) and step.is_scan:
            return When()  # the rest of its turn reads it
        is_register = isinstance(step, Reduce) and self.schedule.is_in_register(step)
        return When() if is_register and not self.options(step) else self.when(step, path)

    def _steps(self, loop: Loop, path: Path) -> dict[Step, When]:
        return {step: self._step_when(step, (*path, loop)) for step in loop.steps}

    def _points(self, loop: Loop) -> Iterator[tuple[Expr, Expr]]:
        for test in (node for node in loop.varying if node.op is fn.EQUAL):
            for moving, fixed in (test.args, test.args[::-1]):
                if moving is index(loop.axis) and loop.axis not in fixed.axes:
                    yield test, fixed

    def _edges(self, loop: Loop) -> dict[Expr, Bound]:
        found = {test: self.schedule.elements.masks.edge(test, True) for test in loop.varying}
        return {test: edge for test, edge in found.items() if edge and edge.axis == loop.axis}

    def _sliding(self, loop: Loop) -> dict[Expr, Shift | None]:
        return {node: shift_of(node, loop.axis) for node in loop.varying if node.op is LOAD}

    def _shifts(self, loop: Loop) -> dict[Expr, Shift]:
        def as_long(node: Expr) -> Expr:
            return self.schedule.program.typer.lower(fn.TO_LONG(node))

        return {
            node: at._replace(step=as_long(at.step), offset=as_long(at.offset))
            for node, at in self._sliding(loop).items()
            if at
        }

    def _hoisted(self, loop: Loop, path: Path) -> Let:
        """Return what is the same in all turns of the loop."""
        found, kept, around = list[Expr](), self._kept_for(loop), {each.axis for each in path}

        def stops(node: Expr) -> bool:
            is_outside = node.uniform or is_source(node) or node in kept
            if not is_outside and node.axes <= around:
                found.append(node)
                return True
            return is_outside

        postorder((root for step in loop.steps for root in step.roots), stops)
        return Let(tuple(dict.fromkeys(found)))

    def _loop(self, loop: Loop, path: Path) -> Iterator[Statement]:
        hoisted, when = self._hoisted(loop, path), self.when(loop, path)
        own = (self._innermost if loop.is_innermost else self._outer)(loop, path)
        if when:
            yield If(when, (hoisted, *own))
            return
        yield hoisted  # the next pass may need the same
        # A pass has a scope of its own, so that each can call its lines by their tensors' names.
        has_scope = loop.is_innermost and len((path[-1] if path else self.schedule).body) > 1
        yield from [If(when, tuple(own))] if has_scope else own

    def _run(self, part: Step | Loop, path: Path) -> Iterator[Statement]:
        if isinstance(part, Loop):
            yield from self._loop(part, path)
        else:
            yield Do(part, self._step_when(part, path))

    def _part(self, part: Step | Loop, path: Path) -> Iterator[Statement]:
        """Yield `part`, between the start and the end of the reductions that it completes."""
        own = [step for step in steps_in(part) if isinstance(step, Reduce)]
        started = [s for s in own if self.schedule.start_of(s) == path and not s.is_scatter]
        for step in own:
            if self.schedule.homes[step] == path:
                yield Allocate(step, self.when(step, path))
            if step in started:
                yield Begin(step, self.when(step, path))
        yield from self._run(part, path)
        yield from map(Finish, started)

    def _body(self, parts: Sequence[Step | Loop], path: Path) -> Body:
        return tuple(statement for part in parts for statement in self._part(part, path))
