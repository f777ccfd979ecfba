"""What the op table says about the loops of a tensor formula."""

from collections.abc import Iterator
from dataclasses import replace

from opwright.base import op_table as table
from opwright.base.names import python_name
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.loops.cpu import shift_of
from opwright.compiler.loops.nesting import lane_group, nestings_of, row_axes
from opwright.compiler.loops.schedule import Loop, Schedule, schedule_of
from opwright.compiler.loops.steps import Store
from opwright.emit.cpp.kernel_lists import source_path
from opwright.spec.model import Op


def _lines(schedule: Schedule) -> Iterator[tuple[str, str]]:
    """Yield each tensor that a pass walks along, with the axis, unless it may skip most."""
    for loop in (each for each in schedule.paths if isinstance(each, Loop) and each.is_innermost):
        yield from ((step.output, loop.axis) for step in loop.steps if isinstance(step, Store))
        for load in (each for step in loop.steps for each in step.loads if not step.bounds):
            source, shift = load.args[0], shift_of(load, loop.axis)
            is_whole = all(each.uniform for each in load.args[1:]) and loop.axis in load.axes
            if source.op is INPUT and (shift or is_whole):
                yield source.name, shift[0] if shift else loop.axis


def _layouts(op: Op) -> Iterator[str]:
    """A gradient is like its own tensor, and any other output like the first with the same dims."""
    assert op.formula and op.infer_meta and op.infer_meta.axes
    axes, frame = op.infer_meta.axes, op.formula.frame
    patterns = dict(zip(frame.inputs, axes.inputs, strict=False))
    for name, pattern in zip(frame.outputs, axes.outputs, strict=True):
        models = [*frame.dtypes.get(name, ()), *patterns]
        yield python_name(next((each for each in models if patterns.get(each) == pattern), ""))


def with_loops(formula: table.Formula, op: Op) -> table.Formula:
    assert op.formula
    kernel, top = op.formula, max(op.formula.programs)
    nestings = nestings_of(kernel, "cpu") if "cpu" in kernel.dtypes else []
    entries = [
        table.Nesting(
            source_path(op, "cpu", number),
            tuple(each.factors or lane_group(kernel.programs[top], each, each.lane)),
            {n: a.rpartition("*")[2] for n, a in sorted(_lines(schedule_of(kernel, top, each)))},
            each.short,
            (each.least, each.counts.get(each.short, 0)),
            is_merged=bool(each.factors),
        )
        for number, each in enumerate(nestings)
    ]
    every = [*nestings, *nestings_of(kernel, "cuda")] if op.inplace else []
    schedules = [schedule_of(kernel, kind, each) for kind in kernel.programs for each in every]
    overwrites = (
        index
        for index, output in enumerate(op.outputs)
        if output.name in op.inplace
        and all(each.may_overwrite(output.name, op.inplace[output.name]) for each in schedules)
    )
    layouts = tuple(_layouts(op))
    return replace(
        formula,
        axes=kernel.frame.order,
        overwrites=tuple(overwrites),
        layouts=layouts * any(layouts),
        nestings=tuple(entries),
        rows=kernel.frame.ordered(row_axes(kernel.programs[top])) * (len(entries) > 1),
    )
