"""What the op table says about the loops of a tensor formula."""

from collections.abc import Iterator
from dataclasses import replace

from opwright.base import op_table as table
from opwright.base.names import python_name
from opwright.compiler.kernel import Tuning
from opwright.compiler.loops.nesting import Nesting, is_symmetric, lane_group, nestings_of, row_axes
from opwright.compiler.loops.schedule import schedule_of
from opwright.compiler.loops.traffic import single_moves, walks_of
from opwright.emit.cpp.kernel_lists import compiled_devices, source_path
from opwright.spec.model import Op


def _entry(op: Op, number: int, nesting: Nesting) -> table.Nesting:
    assert op.formula
    schedule = schedule_of(op.formula, max(op.formula.programs), nesting)
    walks = walks_of(schedule)
    around = nesting.loops(nesting.order)[:-1]
    lanes = tuple(nesting.factors or lane_group(schedule.program, nesting, nesting.lane))
    programs = nesting.kernel_for(op.formula).programs.values()
    may_swap = len(lanes) > 1 and op.formula.tuning is Tuning.SEVERAL and not nesting.factors
    return table.Nesting(
        source_path(op, "cpu", number),
        lanes,
        {name: walk.axis.rpartition("*")[2] for name, walk in walks.items()},
        {name: walk.part for name, walk in walks.items() if walk.part and not nesting.factors},
        nesting.short,
        (nesting.least, nesting.counts.get(nesting.short, 0)),
        is_merged=bool(nesting.factors),
        saves=bool(op.formula.saving) and nesting.saves,
        spaced=tuple(name for name, walk in walks.items() if walk.is_spaced),
        bundles={axis: nesting.counts[axis] for axis in nesting.bundles},
        long=nesting.long,
        around=around if len(around) > 1 else (),
        single_moves=single_moves(schedule),
        is_symmetric=may_swap and all(is_symmetric(each, nesting, lanes) for each in programs),
    )


def _overwrites(op: Op, *nestings: Nesting) -> set[int]:
    """Return the outputs that all these nestings can write straight to their targets."""
    assert op.formula
    kinds = op.formula.programs if op.inplace else ()
    schedules = [schedule_of(op.formula, kind, each) for kind in kinds for each in nestings]
    return {
        index
        for index, output in enumerate(op.outputs)
        if output.name in op.inplace
        and all(each.may_overwrite(output.name, op.inplace[output.name]) for each in schedules)
    }


def _layouts(op: Op) -> Iterator[str]:
    """A gradient is like its own tensor, and any other output like the first with the same dims."""
    assert op.formula and op.infer_meta and op.infer_meta.axes
    axes, frame = op.infer_meta.axes, op.formula.frame
    patterns = dict(zip(frame.inputs, axes.inputs, strict=False))
    for name, pattern in zip(frame.outputs, axes.outputs, strict=True):
        models = [*frame.dtypes.get(name, ()), *patterns]
        yield python_name(next((each for each in models if patterns.get(each) == pattern), ""))


def _saved(op: Op) -> Iterator[table.Saved]:
    if op.formula and op.formula.saving and op.backward and op.backward.reader:
        frame = op.formula.saving.frame
        for name, node in op.backward.reader.reductions.items():
            yield table.Saved(frame.outputs[name], node.over, *frame.dtypes[name])


def with_loops(formula: table.Formula, op: Op) -> table.Formula:
    assert op.formula
    kernel, top = op.formula, max(op.formula.programs)
    nestings = nestings_of(kernel, "cpu") if "cpu" in compiled_devices(op) else []
    overwrites = _overwrites(op, *nestings_of(kernel, "cuda"), *nestings[:1])
    entries = [
        replace(_entry(op, number, each), may_overwrite=overwrites <= _overwrites(op, each))
        for number, each in enumerate(nestings)
    ]
    layouts, rows = tuple(_layouts(op)), row_axes(kernel.programs[top], of_maps=False)
    return replace(
        formula,
        axes=kernel.frame.order,
        overwrites=tuple(sorted(overwrites)),
        writes_positions=op.writes_positions,
        layouts=layouts * any(layouts),
        nestings=tuple(entries),
        saved=tuple(_saved(op)),
        rows=kernel.frame.ordered(rows)
        * (len(entries) > 1 or any(e.is_symmetric for e in entries)),
    )
