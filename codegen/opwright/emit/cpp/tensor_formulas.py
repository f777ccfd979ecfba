"""The view of a tensor formula's source file: its operands, its sizes, and its loops."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from opwright.axes.model import ELLIPSIS
from opwright.base.names import nesting_name
from opwright.compiler.ir.dtypes import DTYPES
from opwright.compiler.ir.expr import Kind, postorder
from opwright.compiler.ir.frame import Frame
from opwright.compiler.loops.cpu import CpuPlanner
from opwright.compiler.loops.cuda import CudaPlanner
from opwright.compiler.loops.nesting import Nesting, nestings_of
from opwright.compiler.loops.planner import Planner
from opwright.compiler.loops.schedule import Schedule, schedule_of
from opwright.compiler.loops.steps import Store
from opwright.compiler.loops.traffic import walks_of
from opwright.compiler.loops.widths import dtype_range, fits_32_bits, narrow_nodes
from opwright.compiler.passes.lower import Program
from opwright.emit.cpp.blocks import LANE_TYPES, Context
from opwright.emit.cpp.cpu_loops import CpuWriter
from opwright.emit.cpp.cuda_loops import CudaWriter
from opwright.emit.cpp.formulas import DRIVERS, functor_name
from opwright.emit.cpp.kernel_lists import KernelGroup, kernel_groups
from opwright.emit.cpp.nests import NestWriter
from opwright.emit.cpp.spelling import Namer, axis_word
from opwright.emit.cpp.uniforms import Uniforms
from opwright.emit.text import comment, origin
from opwright.spec.model import Op

_TARGETS: Mapping[str, tuple[type[Planner], Callable[[Context, Namer], NestWriter]]] = {
    "cpu": (CpuPlanner, CpuWriter),
    "cuda": (CudaPlanner, CudaWriter),
}
_WIDEST = {Kind.BOOL: "bool", Kind.INTEGER: "int64_t", Kind.FLOATING: "Real"}
_MOST_TYPES = 5


@dataclass(frozen=True, slots=True)
class StagesView:
    """A tensor formula for one dtype class."""

    name: str
    formula: tuple[str, ...]
    real: str
    operand_types: str
    members: tuple[str, ...]
    initialisers: tuple[str, ...]
    setup: tuple[str, ...]
    functions: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class TensorSourceView:
    origin: str
    op: str
    namespace: str
    driver: str
    kernels: tuple[StagesView, ...]
    groups: tuple[KernelGroup, ...]


def _stored_type(word: str, kind: Kind, program: Program, frame: Frame) -> str:
    """Return the type that the runtime converts a tensor to, if it has to."""
    only, *others = frame.words(word)
    if others:
        is_short = all(fits_32_bits(dtype_range(each)) for each in (only, *others))
        return "int32_t" if is_short else _WIDEST[kind]
    if only in DTYPES:
        return DTYPES[only].cpp
    if kind != program.typer.kind:
        return "float" if kind == Kind.FLOATING else _WIDEST[kind]
    return "Compute<T>" if only else "T"


def _other_types(name: str, program: Program) -> list[str]:
    """Return the types of a tensor that may have several, if the loops can move them all."""
    frame, own = program.typer.frame, program.typer.kind
    stored = dict(zip(frame.outputs, program.stored, strict=True))
    words = sorted(frame.words(stored.get(name, name)))
    kinds = {DTYPES[each].kind if each in DTYPES else own for each in words}
    kinds |= {k for n, k in zip(stored, program.output_kinds, strict=True) if n == name}
    if not (1 < len(words) <= _MOST_TYPES and len(kinds) == 1):
        return []
    return [DTYPES[each].cpp if each in DTYPES else "Compute<T>" if each else "T" for each in words]


def _device_types(name: str, program: Program) -> list[str]:
    """If the caller chooses the dtype of an output, a GPU's kernel writes the usual floats."""
    frame = program.typer.frame
    results = zip(frame.outputs, program.stored, program.output_kinds, strict=True)
    chosen = {own for own, word, kind in results if frame.choice_of(word) and kind == Kind.FLOATING}
    return ["c10::BFloat16", "c10::Half"] if name in chosen else _other_types(name, program)


def _walked_along_rest(schedule: Schedule) -> set[str]:
    """Return the tensors that a pass along `...` reads or writes."""
    steps = [step for step in schedule.steps if step.domain[-1:] == (ELLIPSIS,)]
    stored = {step.output for step in steps if isinstance(step, Store)}
    return stored | {load.args[0].name for step in steps for load in step.loads}


def _operand_types(program: Program, frame: Frame) -> dict[str, str]:
    """The outputs, then the inputs, and then what is saved for the backward."""
    results = zip(frame.outputs, program.stored, program.output_kinds, strict=True)
    types = {name: _stored_type(word, kind, program, frame) for name, word, kind in results}
    for name in frame.inputs:
        types[name] = _stored_type(name, program.typer.tensor_kind(name), program, frame)
    return dict(sorted(types.items(), key=lambda pair: pair[0] in frame.saved))


def _joins(context: Context) -> Iterator[str]:
    """These come last in the constructor, since a formula must see the true sizes."""
    read = {load.args[0].name for step in context.schedule.steps for load in step.loads}
    patterns = {**context.frame.outputs, **context.frame.inputs}
    for outer, inner in context.schedule.joinable.items():
        used = (name for name in patterns if name in read or name in context.frame.outputs)
        yield from context.joining(outer, inner, (name for name in used if outer in patterns[name]))


def _real(program: Program) -> str:
    """Return the type of its floats, which also decides how many lanes a vector has."""
    if program.typer.kind == Kind.FLOATING and not program.needs_double:
        return "Compute<T>"
    has_floats = Kind.FLOATING in map(program.typer.kind_of, postorder(program.outputs))
    return "double" if has_floats or program.needs_double else "float"


def _stages(op: Op, kind: Kind, device: str, nesting: Nesting) -> StagesView:
    kernel = op.formula
    assert kernel and op.infer_meta
    schedule, namer = schedule_of(kernel, kind, nesting), Namer()
    program, frame = schedule.program, schedule.frame
    types, patterns = _operand_types(program, frame), {**frame.outputs, **frame.inputs}
    operands = {name: namer.fresh(name) for name in types}
    axes = (*kernel.frame.order, *([nesting.factors.whole] if nesting.factors else []))
    sizes = {axis: namer.fresh(f"{axis_word(axis)}_size") for axis in axes}
    uniforms = Uniforms(op, program, namer, LANE_TYPES, sizes)
    skippable = frame.outputs if op.output_mask else frame.saved
    wants = {name: namer.fresh(f"wants_{name}") for name in skippable}
    planner = _TARGETS[device][0](schedule, has_mask=bool(op.output_mask))
    extents = {axis: uniforms.member(size) for axis, size in schedule.extents.items()}
    own = [each.name for each in kernel.dtypes[device] if each.kind == kind]
    roots = (root for step in schedule.steps for root in step.roots) if device == "cpu" else ()
    narrow = narrow_nodes(roots, program.typer, own)
    walks = walks_of(schedule) if device == "cpu" else {}
    dense = {operands[name] for name, walk in walks.items() if not walk.is_spaced}
    formula = kernel.formulas[kind]
    context = Context(
        planner,
        uniforms,
        operands,
        sizes | extents,
        types,
        wants,
        narrow,
        dense,
        formula.is_gradient,
    )
    writer = _TARGETS[device][1](context, namer)
    functions, along_rest = writer.functions(), _walked_along_rest(schedule)

    def declaration(name: str) -> str:
        axes = patterns[name]
        at = axes.index(ELLIPSIS) if ELLIPSIS in axes else -1
        if device == "cpu":
            others = _other_types(name, program) if len(axes) > 1 else []
        else:
            others, at = _device_types(name, program), -1 if name in along_rest else at
        rest = ", ".join(["", str(at), *others]) * bool(at >= 0 or others)
        shape = f"  // {' '.join(axes)}" * bool(axes)
        return f"Tensor<Real, {types[name]}, {len(axes)}{rest}> {operands[name]};{shape}"

    first, *others = [
        *(f"{name}(call.operands[{index}])" for index, name in enumerate(operands.values())),
        *(f"{name}(call.sizes[{index}])" for index, name in enumerate(sizes.values())),
        *(f"{flag}({operands[name]}.is_wanted())" for name, flag in wants.items()),
    ]
    initialisers = ",\n".join([f": {first}", *(f"  {each}" for each in others)]) + " {"
    setup = [*uniforms.setup(), *_joins(context)]
    return StagesView(
        functor_name(kind),
        tuple(map(comment, [str(op.infer_meta.axes), *formula.text.splitlines()])),
        _real(program),
        ", ".join(types.values()),
        (
            *["using Int = Ints<Real>;", ""] * bool(narrow),
            *map(declaration, types),
            *(f"int64_t {n};" for n in sizes.values()),
            *(f"bool {flag};" for flag in wants.values()),
            *uniforms.declarations(),
            *writer.members,
        ),
        tuple(initialisers.splitlines()),
        (
            *["const Number* const attributes = call.attributes;"] * uniforms.reads_attributes,
            *setup,
        ),
        tuple(f"  {line}".rstrip() for line in functions),
    )


def tensor_source_views(op: Op, device: str) -> Iterator[TensorSourceView]:
    """Yield one for each nesting of its loops."""
    assert op.formula
    kinds = sorted({dtype.kind for dtype in op.formula.dtypes[device]})
    groups = kernel_groups(op, device, lambda d: f"tensor::kernel<{functor_name(d.kind)}<{d.cpp}>>")
    for number, nesting in enumerate(nestings_of(op.formula, device)):
        name = nesting_name(op.name, number)
        kernels = tuple(_stages(op, kind, device, nesting) for kind in kinds)
        yield TensorSourceView(
            origin(op), name, f"op_{name}", f"tensor/{DRIVERS[device]}", kernels, groups
        )
