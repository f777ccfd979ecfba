"""The view of a tensor formula's source file: its operands, its sizes, and its loops."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from opwright.axes.model import ELLIPSIS
from opwright.compiler.ir.dtypes import DTYPES
from opwright.compiler.ir.expr import Kind
from opwright.compiler.ir.frame import Frame
from opwright.compiler.loops.cpu import CpuPlanner
from opwright.compiler.loops.cuda import CudaPlanner
from opwright.compiler.loops.planner import Planner
from opwright.compiler.loops.schedule import schedule_of
from opwright.compiler.passes.lower import Program
from opwright.emit.cpp.blocks import LANE_TYPES, Context
from opwright.emit.cpp.cpu_loops import CpuWriter
from opwright.emit.cpp.cuda_loops import CudaWriter
from opwright.emit.cpp.formulas import DRIVERS, functor_name
from opwright.emit.cpp.kernel_lists import KernelGroup, kernel_groups, namespace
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
    """The type that the kernel reads or writes directly. It converts any other, more slowly."""
    only, *others = frame.words(word)
    if others:
        return _WIDEST[kind]
    if only in DTYPES:
        return DTYPES[only].cpp
    if kind != program.typer.kind:
        return "float" if kind == Kind.FLOATING else _WIDEST[kind]
    return "Compute<T>" if only else "T"


def _operand_types(program: Program, frame: Frame) -> dict[str, str]:
    """The outputs, and then the inputs."""
    results = zip(frame.outputs, program.stored, program.output_kinds, strict=True)
    types = {name: _stored_type(word, kind, program, frame) for name, word, kind in results}
    for name in frame.inputs:
        types[name] = _stored_type(name, program.typer.tensor_kind(name), program, frame)
    return types


def _joins(context: Context) -> Iterator[str]:
    """These come last in the constructor, since a formula must see the true sizes."""
    patterns = {**context.frame.outputs, **context.frame.inputs}
    for outer, inner in context.schedule.joinable.items():
        sizes = context.sizes[outer], context.sizes[inner]
        tests = " &&\n    ".join(
            f"{context.operands[name]}.continues({axes.index(outer)}, {', '.join(sizes)})"
            for name, axes in patterns.items()
            if outer in axes
        )
        yield from f"if ({tests}) {{".splitlines()
        yield from (f"  {sizes[1]} *= std::exchange({sizes[0]}, 1);", "}")


def _stages(op: Op, kind: Kind, device: str) -> StagesView:
    kernel = op.formula
    assert kernel and op.infer_meta
    frame = kernel.frame
    schedule, program, namer = schedule_of(kernel, kind), kernel.programs[kind], Namer()
    types, patterns = _operand_types(program, frame), {**frame.outputs, **frame.inputs}
    operands = {name: namer.fresh(name) for name in types}
    sizes = {axis: namer.fresh(f"{axis_word(axis)}_size") for axis in frame.order}
    uniforms = Uniforms(op, program, namer, LANE_TYPES, sizes)
    wants = {name: namer.fresh(f"wants_{name}") for name in frame.outputs if op.output_mask}
    planner = _TARGETS[device][0](schedule, has_mask=bool(wants))
    context = Context(planner, uniforms, operands, sizes, types, wants)
    writer = _TARGETS[device][1](context, namer)
    functions = writer.functions()

    def declaration(name: str) -> str:
        axes = patterns[name]
        rest = f", {axes.index(ELLIPSIS)}" if ELLIPSIS in axes and device == "cpu" else ""
        shape = f"  // {' '.join(axes)}" * bool(axes)
        return f"Tensor<Real, {types[name]}, {len(axes)}{rest}> {operands[name]};{shape}"

    first, *others = [
        *(f"{name}(call.operands[{index}])" for index, name in enumerate(operands.values())),
        *(f"{name}(call.sizes[{index}])" for index, name in enumerate(sizes.values())),
        *(f"{flag}({operands[name]}.is_wanted())" for name, flag in wants.items()),
    ]
    initialisers = ",\n".join([f": {first}", *(f"  {each}" for each in others)]) + " {"
    setup = [*uniforms.setup(), *_joins(context)]
    is_narrow = kind == Kind.FLOATING and not program.needs_double
    return StagesView(
        functor_name(kind),
        tuple(map(comment, [str(op.infer_meta.axes), *kernel.formulas[kind].text.splitlines()])),
        "Compute<T>" if is_narrow else "double",
        ", ".join(types.values()),
        (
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


def tensor_source_view(op: Op, device: str) -> TensorSourceView:
    assert op.formula
    kinds = sorted({dtype.kind for dtype in op.formula.dtypes[device]})
    return TensorSourceView(
        origin(op),
        op.name,
        namespace(op),
        f"tensor/{DRIVERS[device]}",
        tuple(_stages(op, kind, device) for kind in kinds),
        kernel_groups(op, device, lambda d: f"tensor::kernel<{functor_name(d.kind)}<{d.cpp}>>"),
    )
