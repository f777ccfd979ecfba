"""Fuses the steps of a formula into as few loops as their dependencies allow.

Loops nest as a `Nesting` says. A loop at the top is a *stage*, and the loops in one of its rows
are that row's *passes*. Two steps share a loop unless one reads a result that needs all its turns.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product, takewhile
from math import inf

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import ZERO
from opwright.compiler.forms.reductions import is_source, parts_along
from opwright.compiler.forms.topk import TOP
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.loops.elements import Elements
from opwright.compiler.loops.masks import Bound
from opwright.compiler.loops.nesting import Nesting, joinable_axes, nestings_of
from opwright.compiler.loops.steps import (
    Check,
    Overwrite,
    Reduce,
    Step,
    Store,
    direction_of,
    scans_among,
    steps_of,
)
from opwright.compiler.loops.tiles import Tiling
from opwright.compiler.passes.lower import Program
from opwright.compiler.passes.usage import demands_of

# A value that costs this many additions is kept from one pass to the next, and not computed again.
WORTH_KEEPING = 10
# The same for many lines at once, which may outgrow the cache.
_WORTH_A_TABLE = 28

#: The options of a call without which a part can be skipped.
Options = frozenset[tuple[Expr, bool]]
ALWAYS: Options = frozenset()


@dataclass(frozen=True, eq=False)
class Loop:
    axis: str
    body: tuple["Step | Loop", ...]

    @cached_property
    def steps(self) -> list[Step]:
        return [s for each in self.body for s in steps_in(each)]

    @cached_property
    def loops(self) -> list["Loop"]:
        """Those directly inside it."""
        return [each for each in self.body if isinstance(each, Loop)]

    @property
    def bounds(self) -> tuple[Bound, ...]:
        return self.steps[0].bounds_on(self.axis)

    @property
    def is_innermost(self) -> bool:
        return not self.loops

    @property
    def direction(self) -> str:
        """Whether the scans along it run "forward" or "backward". With none, it is empty."""
        found = (direction_of(step, self.axis) for step in scans_among(self.steps))
        return max(found, default="")

    @cached_property
    def varying(self) -> list[Expr]:
        """What its own steps compute anew in each turn."""
        own = (node for step in self.body if isinstance(step, Step) for node in step.nodes)
        return [node for node in dict.fromkeys(own) if self.axis in node.axes]


#: The loops around a place, the outermost first.
Path = tuple[Loop, ...]


def steps_in(part: Step | Loop) -> list[Step]:
    return part.steps if isinstance(part, Loop) else [part]


def cost_of(nodes: Sequence[Expr]) -> int:
    return sum(node.op.cost for node in nodes)


def _places(body: Sequence[Step | Loop], path: Path) -> Iterator[tuple[Step | Loop, Path]]:
    for each in body:
        yield each, path
        if isinstance(each, Loop):
            yield from _places(each.body, (*path, each))


def _common(first: Path, second: Path) -> Path:
    return tuple(
        a for a, _ in takewhile(lambda pair: pair[0] is pair[1], zip(first, second, strict=False))
    )


def _results(step: Step, elements: Elements) -> Iterator[Expr]:
    """Yield what a step needs for its own sake. It stores nothing beyond a short axis."""
    if isinstance(step, Store) and elements.nesting.short in step.positions[0]:
        yield from (each.limit for each in step.bounds)
        exist = elements.exists(tuple(step.positions[0]))
        yield from (fn.WHERE(e, value, ZERO) for e, value in zip(exist, step.values, strict=True))
    elif not isinstance(step, Reduce):
        yield from step.roots


def _two_passes(first: Step | Loop, second: Step | Loop) -> tuple[Loop, Loop] | None:
    """Return both, if they are innermost loops along one axis that have no scan."""
    if scans_among([*steps_in(first), *steps_in(second)]):
        return None
    if isinstance(first, Loop) and isinstance(second, Loop) and first.axis == second.axis:
        return (first, second) if first.is_innermost and second.is_innermost else None
    return None


class Schedule:
    """Unless it `checks_indices`, an index out of range reads the nearest position."""

    def __init__(
        self, program: Program, nesting: Nesting, *, checks_indices: bool, most_copies: float = inf
    ) -> None:
        self.program, self.nesting, self.frame = program, nesting, program.typer.frame
        elements = Elements(program, nesting, most_copies)
        tiling = Tiling(steps_of(program, elements, checks_indices=checks_indices), nesting)
        self.steps, self.tiles = tiling.steps, tiling.tiles
        self.elements, self.names, self.extents = elements, elements.names, elements.extents
        self._results = [each for step in self.steps for each in _results(step, elements)]
        self.joinable = joinable_axes(program, nesting)
        self.producers = {step.node: step for step in self.steps if isinstance(step, Reduce)}
        self.body = self._arrange(self.steps, 0)
        self.paths = dict(_places(self.body, ()))

    def _reads(self, step: Step) -> list[tuple[Expr, Reduce]]:
        found = ((load, self.producers.get(load.args[0])) for load in step.loads)
        return [(load, producer) for load, producer in found if producer]

    def _awaited(self, step: Step) -> list[tuple[tuple[str, ...], Reduce]]:
        """Return the reductions that it waits for, each with the axes that it reads anywhere."""
        read = ((load.over, producer) for load, producer in self._reads(step))
        return [*read, *(((), self.producers[node]) for node in step.after)]

    def _fusion_key(self, step: Step, depth: int) -> object:
        """Steps share a loop only if this is the same for them.

        Indices are checked before anything is written, and a scatter holds up no other's threads.
        What is saved for the backward has a pass of its own, which most calls skip. The steps of
        a `put` and the row of a `topk` have their own loops too.
        """
        axis = step.domain[depth]
        scatters = isinstance(step, Reduce) and step.is_serial and axis not in step.kept
        is_first = isinstance(step, Check) and not self._reads(step)
        saves = self.saves(step) and axis == self.nesting.lane
        alone: object = None
        if isinstance(step, Overwrite):
            alone = step.turn, step.domain, step.ordered, step.is_by_lines
        elif isinstance(step, Store) and step.copies:
            alone = step.output
        elif isinstance(step, Reduce) and step.op is TOP and scatters:
            alone = step.node
        return axis, is_first, scatters, saves, alone, frozenset(step.bounds_on(axis))

    def _sharing(self, seed: Step, waiting: Sequence[Step], depth: int) -> list[Step]:
        axis, joined = seed.domain[depth], list[Step]()
        for step in waiting:
            if (
                len(step.domain) > depth
                and self._fusion_key(step, depth) == self._fusion_key(seed, depth)
                and len({direction_of(each, axis) for each in (step, *joined)} - {""}) <= 1
                and all(
                    producer in joined
                    and (axis in producer.kept or producer.is_scan)
                    and axis not in indexed
                    and producer not in self._across_rows
                    for indexed, producer in self._awaited(step)
                    if producer in waiting
                )
            ):
                joined.append(step)
        return joined

    @cached_property
    def _across_rows(self) -> set[Reduce]:
        """The sums of the rows of a norm or a scan, such as a gradient for each sample. On a GPU
        their readers wait for a later stage, since one team would otherwise take all those rows."""
        if not self.nesting.on_gpu or self.nesting.is_pinned:
            return set()
        stored = {step.domain for step in self.steps if isinstance(step, Store)}
        plain = [s for s in self.producers.values() if s.domain in stored and not s.is_serial]
        normed = {s.domain for s in plain if s.domain[-1] not in s.kept and not s.is_scan}
        sums = [s for s in self.producers.values() if not (s.is_serial or s.is_scan)]
        sums = [s for s in sums if s.domain and s.domain[-1] in s.kept]
        scanned = {s.domain for s in scans_among(self.steps) if s.node.over[0] == s.domain[-1]}

        def reduces_a_row(step: Reduce) -> bool:
            depth = len([*takewhile(step.kept.__contains__, step.domain)]) + 1
            alike = (own for own in stored if own[-1:] == step.domain[-1:])
            return any(own[:depth] == step.domain[:depth] for own in alike)

        return {s for s in sums if s.domain in normed or (s.domain in scanned and reduces_a_row(s))}

    def saves(self, step: Step) -> bool:
        return isinstance(step, Store) and step.output in self.frame.saved

    def _arrange(self, steps: Sequence[Step], depth: int) -> tuple[Step | Loop, ...]:
        waiting, body = list(steps), list[Step | Loop]()
        while waiting:
            ready = [s for s in waiting if not any(p in waiting for _, p in self._awaited(s))]
            ready = [step for step in ready if step.turn == min(each.turn for each in waiting)]
            # What is saved for the backward comes last, so that it keeps no two passes apart.
            ready = [step for step in ready if not self.saves(step)] or ready
            if done := [step for step in ready if len(step.domain) == depth]:
                body += sorted(done, key=lambda step: not isinstance(step, Check))
            else:
                # The cheap loop goes first, so that its results are there for the others to share.
                done = min(
                    (self._sharing(seed, waiting, depth) for seed in ready),
                    key=lambda each: (
                        not isinstance(each[0], Check),
                        max(len(s.domain) for s in each),
                    ),
                )
                body.append(Loop(done[0].domain[depth], self._arrange(done, depth + 1)))
                if len(body) > 1 and (passes := _two_passes(*body[-2:])):
                    body[-2:] = self._sparing_reads(*passes)
            waiting = [step for step in waiting if step not in done]
        return tuple(body)

    def _sparing_reads(self, first: Loop, second: Loop) -> list[Loop]:
        """Move a step to the next pass if that reads its tensors anyway, and this one need not.

        A store moves too if the next pass has its values, and can then overwrite what was read.
        """
        needed = {producer for step in second.steps for _, producer in self._reads(step)}
        tensors = {
            step: {n for n in step.loads if first.axis in n.axes}
            for step in (*first.steps, *second.steps)
        }
        early = set[Expr]().union(*(tensors[step] for step in first.steps if step in needed))
        late = set[Expr]().union(*(tensors[step] for step in second.steps))
        known = set(second.varying)
        key = self._fusion_key(second.steps[0], len(second.steps[0].domain) - 1)
        moved = [
            step
            for step in first.steps
            if early and tensors[step] <= late
            if not tensors[step] <= early or (isinstance(step, Store) and {*step.values} <= known)
            if self._fusion_key(step, len(step.domain) - 1) == key
            and not self._is_read_in(step, first)
        ]
        stay = tuple(step for step in first.steps if step not in moved)
        return [Loop(first.axis, stay), Loop(first.axis, (*moved, *second.body))]

    def _is_read_in(self, step: Step, loop: Loop) -> bool:
        return any(producer is step for each in loop.steps for _, producer in self._reads(each))

    def start_of(self, step: Reduce) -> Path:
        """Where its accumulator starts: outside the first loop that it reduces."""
        return tuple(takewhile(lambda loop: loop.axis in step.kept, self.paths[step]))

    def columns_of(self, step: Reduce) -> tuple[str, ...]:
        """The axes of its accumulator: those that it keeps, but whose loops run inside it."""
        return self.nesting.ordered(step.kept - {loop.axis for loop in self.start_of(step)})

    def is_unwritten_when_empty(self, step: Reduce) -> bool:
        """Whether it is an array for the terms of one position, and nothing reads it with none."""
        groups = self.extents.keys() & {*step.node.over} - self.elements.read_when_empty
        return bool(groups and self.columns_of(step)) and not step.is_serial

    def is_in_register(self, step: Reduce) -> bool:
        return not (step.is_scatter or self.columns_of(step))

    @cached_property
    def homes(self) -> Mapping[Reduce, Path]:
        """Where each result is held: the innermost place that all its readers are in."""
        homes = {
            step: self.paths[step] if step.is_scan else self.start_of(step)
            for step in self.producers.values()
        }
        for step in self.steps:
            for _, producer in self._reads(step):
                homes[producer] = _common(homes[producer], self.paths[step])
        return homes

    def held_axes(self, step: Reduce) -> tuple[str, ...]:
        """The axes of the buffer that holds its result. With none, a register does."""
        return self.nesting.ordered(step.node.axes - {loop.axis for loop in self.homes[step]})

    @cached_property
    def serves(self) -> Mapping[Step | Loop, frozenset[str]]:
        """The outputs that each part works for. A check has "", since it is always made."""
        found: dict[Step | Loop, frozenset[str]] = {}
        for step in reversed(self.steps):
            own = found.setdefault(
                step, frozenset({step.output if isinstance(step, Store) else ""})
            )
            parts: list[Step | Loop] = [producer for _, producer in self._reads(step)]
            for part in (*parts, *self.paths[step]):
                found[part] = found.get(part, frozenset()) | own
        return found

    @cached_property
    def _demands(self) -> Mapping[Expr, Options]:
        kind_of = self.program.typer.kind_of
        # An integer division raises at a zero, which is what a value reads as if it was skipped.
        found = demands_of(
            self._results,
            lambda node: node.op in fn.DIVISIONS and kind_of(node) == Kind.INTEGER,
            lambda node: kind_of(node) == Kind.BOOL,
        )
        return {node: frozenset(demand) for node, demand in found.items()}

    def demand(self, part: Expr | Step | Loop) -> Options:
        """The options without which this part can be skipped."""
        if isinstance(part, Loop):
            return frozenset.intersection(*map(self.demand, part.steps))
        node = part.node if isinstance(part, Reduce) else part
        return self._demands.get(node, ALWAYS) if isinstance(node, Expr) else ALWAYS

    def in_order(self, demand: Options) -> list[tuple[Expr, bool]]:
        """The order of a set differs from one process to the next, and generated code must not."""
        return sorted(demand, key=lambda each: (self._ranks[each[0]], each[1]))

    @cached_property
    def _ranks(self) -> Mapping[Expr, int]:
        nodes = postorder([*(root for step in self.steps for root in step.roots), *self._results])
        return {node: rank for rank, node in enumerate(nodes)}

    @cached_property
    def kept(self) -> Mapping[Loop, Mapping[Expr, Loop]]:
        """For each pass, the values that it reads from an earlier pass, with that pass."""
        passes = [each for each in self.paths if isinstance(each, Loop) and each.is_innermost]
        kept: dict[Loop, dict[Expr, Loop]] = {loop: {} for loop in passes}
        computed: dict[Loop, list[Expr]] = {}
        for number, loop in enumerate(passes):
            earlier = {
                node: other
                for other in reversed(passes[:number])
                if self._are_alike(other, loop)
                and self.serves[loop] <= self.serves[other]
                and {*other.bounds} <= {*loop.bounds}
                for node in computed[other]
                if self.demand(other) <= self.demand(node)
                and self._pays_across(node, other, loop, computed[other])
            }

            def stops(node: Expr, loop: Loop = loop, earlier: dict[Expr, Loop] = earlier) -> bool:
                if node in earlier and self._is_expensive(node, loop.axis):
                    kept[loop][node] = earlier[node]
                return node in kept[loop] or is_source(node) or loop.axis not in node.axes

            computed[loop] = postorder((v for step in loop.steps for v in step.values), stops)
        return kept

    def own_loops(self, first: Loop, second: Loop) -> Path:
        """Return the loops around the first pass that the second does not share."""
        return self.paths[first][len(_common(self.paths[first], self.paths[second])) :]

    def _are_alike(self, first: Loop, second: Loop) -> bool:
        """Whether two passes visit the same positions, within one turn of the loops they share."""
        if first.axis != second.axis or self.paths[first] == self.paths[second]:
            return first.axis == second.axis
        one, other = self.own_loops(first, second), self.own_loops(second, first)
        axes = [each.axis for each in one]
        return (
            axes == [each.axis for each in other]
            and one != self.paths[first]
            and not any(each.bounds or each.direction for each in (*one, *other))
            and any({*axes, first.axis}.issubset(own) for own in self.frame.inputs.values())
        )

    def _pays_across(self, node: Expr, by: Loop, reader: Loop, computed: Sequence[Expr]) -> bool:
        """Whether a value is worth keeping for all the turns of the loops around its pass."""
        if not (axes := {each.axis for each in self.own_loops(by, reader)}):
            return True
        parts = {*parts_along([node], by.axis)}.intersection(computed)
        usual = [each for each in parts if self.demand(each) <= self.demand(node)]
        return axes <= node.axes and cost_of(usual) >= _WORTH_A_TABLE

    def _is_expensive(self, node: Expr, axis: str) -> bool:
        """A part that only some options use does not count, or the other calls would pay too."""
        parts = parts_along([node], axis)
        dearest = max(p.op.cost for p in parts if self.demand(p) <= self.demand(node))
        return self.program.typer.kind_of(node) == Kind.FLOATING and dearest >= WORTH_KEEPING

    def may_overwrite(self, output: str, argument: str) -> bool:
        """Whether the output can go straight to the memory of a tensor that is still being read."""
        stores = [s for s in self.steps if isinstance(s, Store) and s.output == output]
        order = [each for each in self.paths if isinstance(each, Step)]
        for store, step in product((s for s in stores if s.copies != argument), order):
            around = self.paths[store]
            loads = [each for each in step.loads if each.args[0].name == argument]
            if isinstance(store, Overwrite):  # it comes after the checks
                is_done = order.index(step) < order.index(store) and step.turn < store.turn
                if loads and not is_done:
                    return False
                continue
            # The other pieces of the store reach other elements.
            is_later = order.index(step) > order.index(store) and step not in stores
            # An innermost loop computes all its values before it stores any.
            is_beside = bool(around) and self.paths[step] == around and around[-1].is_innermost
            if isinstance(step, Check) and (is_later or _common(around, self.paths[step])):
                return False
            if loads and is_later and not is_beside:
                return False
            if any(not self.nesting.counts.keys() >= set(load.over) for load in loads):
                return False
        return self.frame.inputs[argument] == self.frame.outputs[output]


def schedule_of(kernel: FormulaKernel, kind: Kind, nesting: Nesting | None = None) -> Schedule:
    """A derived kernel leaves its indices unchecked, since its forward has checked them."""
    nesting = nesting or nestings_of(kernel, "cpu")[0]
    known: dict[Hashable, Schedule] = kernel.schedules
    if (kind, nesting) not in known:
        program, is_written = nesting.kernel_for(kernel).programs[kind], kernel.formulas[kind].text
        known[kind, nesting] = Schedule(program, nesting, checks_indices=bool(is_written))
    return known[kind, nesting]
