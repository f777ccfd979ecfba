"""The part of `opwright explain` that shows the loops of a tensor formula and of its backward."""

from collections.abc import Collection, Iterator, Sequence
from itertools import count

from opwright.cli.explain_blocks import block_lines
from opwright.compiler.forms.gather import LOAD
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.ir.expr import Kind
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.loops.cpu import CpuPlanner
from opwright.compiler.loops.cuda import CudaPlanner
from opwright.compiler.loops.nesting import nestings_of
from opwright.compiler.loops.schedule import Loop, Schedule, schedule_of
from opwright.compiler.loops.steps import Check, Overwrite, Reduce, Step, Store, scans_among
from opwright.compiler.loops.traffic import bytes_moved
from opwright.compiler.printer import graph_lines, loop_lines
from opwright.spec.link.block_ops import blocked_formulas
from opwright.spec.model import Op
from opwright.spmd.from_formula import FromFormula
from opwright.spmd.stages import AllReduce, RunStage, Staging, steps_of


def _result(schedule: Schedule, step: Reduce) -> str:
    node = step.node
    name = schedule.names.get(LOAD(node, over=()))
    text = f"{step.op.word} over {' '.join(schedule.nesting.ordered(node.over[step.is_serial :]))}"
    return f"{name} ({text})" if name else text


def _work(schedule: Schedule, steps: Sequence[Step]) -> str:
    sources = (load.args[0] for step in steps for load in step.loads)
    parts = {
        "reads": list(dict.fromkeys(each.name for each in sources if each.op is INPUT)),
        "checks": list(dict.fromkeys(s.index.subject for s in steps if isinstance(s, Check))),
        "advances": [_result(schedule, step) for step in scans_among(steps)],
        "adds to": [_result(schedule, s) for s in steps if isinstance(s, Reduce) and not s.is_scan],
        "writes": [s.output for s in steps if type(s) is Store and not s.copies],
        "unless in place, copies to": [s.output for s in steps if type(s) is Store and s.copies],
        "puts into": [step.output for step in steps if isinstance(step, Overwrite)],
    }
    return "; ".join(f"{verb} {', '.join(names)}" for verb, names in parts.items() if names)


def _lines(schedule: Schedule, part: Step | Loop, passes: Iterator[int]) -> Iterator[str]:
    if isinstance(part, Step):
        yield f"once: {_work(schedule, [part])}"
    elif part.is_innermost:
        yield f"pass {next(passes)} along {part.axis}: {_work(schedule, part.steps)}"
    else:
        yield f"for each {part.axis}"
        yield from (f"  {line}" for each in part.body for line in _lines(schedule, each, passes))


def _kernel(op: Op, itemsize: int) -> Iterator[str]:
    assert op.formula
    if blocked := blocked_formulas([op]).get(op.name):
        yield from block_lines(op.name, blocked.by_kind[max(blocked.by_kind)])
        return
    schedule = schedule_of(op.formula, max(op.formula.programs))
    yield f"kernel    {op.name}"
    for number, stage in enumerate(schedule.body, 1):
        first, *others = _lines(schedule, stage, count(1))
        yield f"{f'stage {number}':<9} {first}"
        yield from (f"{'':<9} {line}" for line in others)
    terms = (
        f"{size} x [{' '.join(axes)}]" for axes, size in bytes_moved(schedule, itemsize).items()
    )
    yield f"bytes     {' + '.join(terms)}, at {itemsize} an element"


def schedule_lines(op: Op, itemsize: int) -> Iterator[str]:
    """Nothing for an op that is no tensor formula."""
    if not (op.formula and op.formula.has_axes):
        return
    yield from ("", *_kernel(op, itemsize))
    if backward := op.backward:
        needed = frozenset().union(*(each.needs for each in backward.gradients))
        saved = [
            each.name
            for each, origin in zip(backward.op.arguments, backward.origins, strict=True)
            if origin.of in ("input", "output") and each.name in needed
        ]
        yield f"saves     {', '.join(saved) or 'nothing'}"
        if reader := backward.reader:
            when = "in an eager call" if backward.saver else "in an eager call, for long rows"
            yield f"{'':<9} and {when}: {', '.join(reader.reductions)}"
        elif backward.saver:
            yield f"{'':<9} and in an eager call, the gradients, which the forward computes"
        if backward.op.formula and backward.op.formula.has_axes:
            yield from ("", *_kernel(backward.op, itemsize))
        if reader:
            yield from ("", *_kernel(reader.op, itemsize))


def _compiler_steps(op: Op, kernel: FormulaKernel) -> Iterator[tuple[str, Iterator[str]]]:
    kind = Kind.FLOATING if Kind.FLOATING in kernel.programs else max(kernel.programs)
    formula, program, frame = kernel.formulas[kind], kernel.programs[kind], kernel.frame
    if formula.text:
        yield "as parsed", graph_lines(formula.outputs, formula.names, frame)
    yield (
        f"typed for {kind.label} operands",
        graph_lines(program.outputs, program.names, frame, program.typer),
    )
    for device, planner in {"cpu": CpuPlanner, "cuda": CudaPlanner}.items():
        if kernel.has_axes and device in kernel.dtypes:
            schedule = schedule_of(kernel, kind, nestings_of(kernel, device)[0])
            lines = loop_lines(planner(schedule, has_mask=bool(op.output_mask)))
            yield f"as loops for {device}", lines


def ir_lines(op: Op) -> Iterator[str]:
    """Show each step of the compiler, for the formulas of an op and of its backward."""
    for each in (op, *([op.backward.op] if op.backward else [])):
        for title, lines in _compiler_steps(each, each.formula) if each.formula else ():
            yield from ("", f"{each.name}, {title}:", *(f"  {line}" for line in lines))


def stage_line(staging: Staging, step: RunStage) -> str:
    values = (value for at, value in enumerate(step.stage.gives) if step.mask >> at & 1)
    gives = ", ".join(f"{value.name} [{' '.join(value.axes)}]" for value in values)
    return f"stage {staging.stages.index(step.stage) + 1} gives {gives or 'the results'}"


def sharded_lines(name: str, line: FromFormula, known: Collection[str] = ()) -> Iterator[str]:
    """Show the stages and the all-reduces when every axis is sharded that can be."""
    staging = line.stagings[-1]
    sharding = {axis: (dim,) for dim, axis in enumerate(staging.axes)}
    if staging.values:
        yield from ("", f"on shards {name}")
        if reused := [each.name for each in staging.values if each.name in known]:
            yield f"{'':<9} has {', '.join(reused)} from the forward"
        for step in steps_of(staging, sharding, -1, known):
            if isinstance(step, AllReduce):
                names, axis = ", ".join(v.name for v in step.values), staging.axes[step.mesh_dim]
                yield f"{'':<9}   {step.collective} of {names}, if {axis} is sharded"
            else:
                yield f"{'':<9} {stage_line(staging, step)}"
