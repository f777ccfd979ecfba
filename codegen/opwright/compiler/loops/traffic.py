"""What a schedule reads from main memory and writes to it. A row's later passes hit the cache."""

from collections import Counter
from collections.abc import Iterator, Sequence

from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.ir.dtypes import DTYPES
from opwright.compiler.ir.expr import Expr
from opwright.compiler.loops.schedule import Schedule, steps_in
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
    for step in steps:
        for load in step.loads:
            loads.setdefault(load.args[0], []).append(load)
        if isinstance(step, Store) and step is whole[step.output]:
            word = schedule.program.stored[list(frame.outputs).index(step.output)]
            yield frame.outputs[step.output], _element_bytes(schedule, word, itemsize)
        elif isinstance(step, Reduce):
            yield from _held(schedule, step, itemsize)
    for source, own in loads.items():
        if source.op is not INPUT:
            yield from _held(schedule, schedule.producers[source], itemsize)
            continue
        is_whole = any(frame.counts.keys() >= set(load.over) for load in own)
        for axes in [source.over] if is_whole else [(*each.axes,) for each in set(own)]:
            yield axes, _element_bytes(schedule, source.name, itemsize)


def bytes_moved(schedule: Schedule, itemsize: int) -> dict[tuple[str, ...], int]:
    """For each set of axes, the bytes for each of its elements. The largest set comes first."""
    total = Counter[tuple[str, ...]]()
    for stage in schedule.body:
        for axes, count in _moved(schedule, steps_in(stage), itemsize):
            total[schedule.nesting.ordered(axes)] += count
    return dict(sorted(total.items(), key=lambda pair: (-len(pair[0]), pair[0])))
