"""How a schedule moves its tensors: how many bytes, and along which axis its vectors walk."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opwright.compiler.forms.gather import LOAD
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.ir.dtypes import DTYPES
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.loops.schedule import Loop, Schedule, steps_in
from opwright.compiler.loops.shifts import shift_of, shift_of_sums
from opwright.compiler.loops.steps import Reduce, Step, Store

_ACCUMULATOR_BYTES = 4

_Moved = tuple[tuple[str, ...], int]


def _element_bytes(schedule: Schedule, word: str, itemsize: int) -> int:
    """The largest that the word of `infer_meta.dtypes` allows."""
    own = {"": itemsize, "accumulate": max(itemsize, _ACCUMULATOR_BYTES)}
    return max(own.get(each) or DTYPES[each].itemsize for each in schedule.frame.words(word))


def _held(schedule: Schedule, step: Reduce, itemsize: int) -> Iterator[_Moved]:
    """A result that outlives its stage."""
    if not schedule.homes[step] and (axes := schedule.held_axes(step)):
        yield axes, max(itemsize, _ACCUMULATOR_BYTES)


def _moved(schedule: Schedule, steps: Sequence[Step], itemsize: int) -> Iterator[_Moved]:
    frame, loads = schedule.frame, dict[Expr, list[Expr]]()
    # A store that a mask has cut into pieces counts once.
    whole = {step.output: step for step in schedule.steps if isinstance(step, Store)}
    for step in (each for each in steps if not (isinstance(each, Store) and each.copies)):
        for load in step.loads:
            loads.setdefault(load.args[0], []).append(load)
        if isinstance(step, Store) and step is whole[step.output]:
            word = schedule.program.stored[list(frame.outputs).index(step.output)]
            placed = (*(a for a in step.domain if a not in schedule.extents), *step.positions[0])
            yield (
                placed if step.turn else frame.outputs[step.output],
                _element_bytes(schedule, word, itemsize),
            )
        elif isinstance(step, Reduce):
            yield from _held(schedule, step, itemsize)
    for source, own in loads.items():
        if source.op is not INPUT:
            yield from _held(schedule, schedule.producers[source], itemsize)
            continue
        is_whole = any(schedule.nesting.counts.keys() >= set(load.over) for load in own)
        for axes in [source.over] if is_whole else [(*each.axes,) for each in set(own)]:
            yield axes, _element_bytes(schedule, source.name, itemsize)


def bytes_moved(schedule: Schedule, itemsize: int) -> dict[tuple[str, ...], int]:
    """For each set of axes, the bytes for each of its elements. The largest set comes first.

    A row's later passes hit the cache, and do not count.
    """
    total = Counter[tuple[str, ...]]()
    for stage in schedule.body:
        for axes, count in _moved(schedule, steps_in(stage), itemsize):
            total[schedule.nesting.ordered(axes)] += count
    return dict(sorted(total.items(), key=lambda pair: (-len(pair[0]), pair[0])))


class Walk(NamedTuple):
    """The lines of a tensor that the CPU's vectors run along, which a copy can make dense."""

    axis: str
    #: If an index takes only a part of the tensor, the axes of that part.
    part: tuple[str, ...] = ()
    #: Whether the loops take elements that lie apart, since no copy would serve them as well.
    is_spaced: bool = False


def _gathered_along(load: Expr, lane: str) -> str:
    """Return the axis of the one line from which all lanes of a gather come, if there is one."""
    moving = [axis for axis, at in zip(load.over, load.args[1:], strict=True) if lane in at.axes]
    is_walked_too = lane in load.args[0].over and lane not in load.over
    return moving[0] if len(moving) == 1 and not is_walked_too else ""


def _walks(schedule: Schedule) -> Iterator[tuple[str, Walk]]:
    for loop in (each for each in schedule.paths if isinstance(each, Loop) and each.is_innermost):
        if any(isinstance(step, Store) and step.copies for step in loop.steps):
            continue  # a copy of the target would cost more than a `put` does
        written = {step.output for step in loop.steps if isinstance(step, Store) and not step.turn}
        yield from ((name, Walk(loop.axis)) for name in written - {*schedule.frame.saved})
        for load in (each for each in loop.varying if each.op is LOAD and each.args[0].op is INPUT):
            name = load.args[0].name
            by = frozenset[str]().union(*(each.axes for each in load.args[1:]))
            if shift := shift_of(load, loop.axis):
                yield name, Walk(shift.axis)
            elif not by.isdisjoint(schedule.extents):  # the terms of a scatter, each read once
                yield name, Walk(loop.axis)
            elif loop.axis not in by:
                yield name, Walk(loop.axis, schedule.nesting.ordered(load.axes if by else by))
            elif axis := _gathered_along(load, loop.axis):
                yield name, Walk(axis, schedule.nesting.ordered(load.axes))


def walks_of(schedule: Schedule) -> dict[str, Walk]:
    patterns, found = {**schedule.frame.outputs, **schedule.frame.inputs}, dict[str, Walk]()
    unrolled = {*schedule.frame.counts, schedule.nesting.short}
    for name, walk in sorted(_walks(schedule)):
        after = patterns[name][patterns[name].index(walk.axis) + 1 :]
        is_unrolled = bool(after) and unrolled.issuperset(after)
        earlier = found.get(name, walk)
        is_spaced = is_unrolled or bool(walk.part) or earlier.is_spaced or earlier.axis != walk.axis
        found[name] = walk._replace(is_spaced=is_spaced)
    return found


def single_moves(schedule: Schedule) -> int:
    """Count the gathers by data for each element of the largest tensor. A scatter is three."""
    patterns = [*schedule.frame.inputs.values(), *schedule.frame.outputs.values()]
    rank, count = max(len(schedule.nesting.loops(each)) for each in patterns), 0
    for loop, path in schedule.paths.items():
        if isinstance(loop, Loop) and loop.is_innermost and len(path) + 1 >= rank > 1:
            loads = (n for n in loop.varying if n.op is LOAD and not shift_of(n, loop.axis))
            reads = ([n for n in postorder(load.args[1:]) if n.op is LOAD] for load in loads)
            count += sum(any(loop.axis in each.axes for each in own) for own in reads)
            scatters = (s for s in loop.steps if isinstance(s, Reduce) and s.is_scatter)
            moving = (s.node for s in scatters if loop.axis in s.values[1].axes)
            count += 3 * sum(not shift_of_sums(node, loop.axis) for node in moving)
    return count
