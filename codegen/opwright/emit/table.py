"""The view of a package's `_table.py`, which tells the runtime about each op."""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass

from opwright.base.build_options import BuildOptions
from opwright.base.names import python_name
from opwright.compatibility import FORMAT
from opwright.compiler.forms.functions import COMPARISONS
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.ir.expr import Kind, leaf_names
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.loops.schedule import schedule_of
from opwright.compiler.passes.integers import read_exactly
from opwright.compiler.passes.lower import Program
from opwright.emit.cpp.kernel_lists import compiled_devices, source_path
from opwright.emit.cpp.uniforms import Passed
from opwright.emit.deferring import deferrable
from opwright.emit.records import (
    Field,
    Part,
    argument_names,
    literals,
    mappings,
    options,
    strings,
    tuples,
)
from opwright.emit.requirements import call_requirements, shape_requirements
from opwright.emit.schemas import deferred_schemas, schemas, unspelt_defaults
from opwright.emit.spmd import takes_batch
from opwright.emit.text import origin, python_literal, python_tuple
from opwright.spec.link.exact_forms import MixedCalls
from opwright.spec.model import (
    Argument,
    Backward,
    HandWritten,
    InferMeta,
    Invocation,
    Library,
    Op,
    Operand,
    Origin,
    Reference,
)


def _source(op: Op, argument: Argument, origin: Origin) -> str:
    if origin.of == "default":
        return f'Source("constant", {python_literal(argument.default)})'
    which = python_name(op.arguments[origin.index].name) if origin.of == "input" else origin.index
    return f'Source("{origin.of}", {python_literal(which)})'


def _passed_through(backward: Backward, position: int) -> int | None:
    """The output whose gradient this one simply equals, so that no kernel need run."""
    if not (backward.op.formula and backward.op.is_elementwise):
        return None
    results = {program.outputs[position] for program in backward.op.formula.programs.values()}
    for argument, source in zip(backward.op.arguments, backward.origins, strict=True):
        is_same = all(each.op is INPUT and each.name == argument.name for each in results)
        if is_same and source.of == "output_grad":
            return source.index
    return None


def backward_part(op: Op, backward: Backward) -> Part:
    pairs = list(zip(backward.op.arguments, backward.origins, strict=True))
    saved = {argument.name for argument, origin in pairs if origin.of in ("input", "output")}
    gradients = []
    for position, gradient in enumerate(backward.gradients):
        parts = [python_literal(python_name(op.arguments[gradient.input].name))]
        if (same_as := _passed_through(backward, position)) is not None:
            parts.append(f"same_as={same_as}")
        else:
            parts += options(needs=argument_names(backward.op, gradient.needs & saved))
        gradients.append(f"Gradient({', '.join(parts)})")
    constant_in = {op.arguments[index].name for index in backward.constant_in}
    node = "".join(word[:1].upper() + word[1:] for word in op.name.split("_")) + "Backward"
    return Part(
        "backward",
        "Backward",
        (Field("gradients", "(", tuple(gradients), ")"),),
        (
            *options(op=backward.op.name, node=node),
            f"sources={python_tuple(_source(op, *pair) for pair in pairs)}",
            *options(
                constant_in=argument_names(op, constant_in),
                separable=bool(backward.op.derived_from),
                follows_entries=backward.follows_entries,
            ),
        ),
    )


@dataclass(frozen=True, slots=True)
class EntryView:
    origin: str
    name: str
    schemas: tuple[str, ...]
    options: tuple[str, ...]
    requirements: tuple[str, ...]
    parts: tuple[Part, ...]


@dataclass(frozen=True, slots=True)
class TableView:
    format: int
    project: str
    entries: tuple[EntryView, ...]


def _device_fields(op: Op) -> tuple[Field, ...]:
    lists = op.kernel.dtypes.items()
    return mappings(
        sources=literals({device: source_path(op, device) for device in compiled_devices(op)}),
        dtypes=literals({device: " ".join(d.name for d in dtypes) for device, dtypes in lists}),
        conditions=literals(
            {
                f"{device} {d.name}": d.condition
                for device, each in lists
                for d in each
                if d.condition
            }
        ),
    )


def _variant(op: Op, program: Program) -> str:
    compared = {
        arg.name
        for node in program.varying
        if node.op in COMPARISONS
        for arg in node.args
        if arg.op is INPUT
    }
    is_narrow = program.typer.kind == Kind.INTEGER and op.is_elementwise
    exact = read_exactly(program.outputs) if is_narrow else set()
    sets = options(
        reads=argument_names(op, leaf_names(program.outputs, INPUT) | op.tail_sources),
        masks=argument_names(op, program.typer.masks),
        compared=argument_names(op, compared),
        exact=argument_names(op, exact - program.typer.masks),
        dtypes=tuple(map(python_name, program.stored)) * any(program.stored),
        in_double=program.needs_double,
    )
    return f"Variant({', '.join([strings(k.label for k in program.output_kinds), *sets])})"


def _cost(programs: Iterable[Program]) -> int:
    return max(
        max(1, sum(node.op.cost for node in program.varying if node.args)) for program in programs
    )


def _overwrites(op: Op, kernel: FormulaKernel) -> tuple[int, ...]:
    if not (kernel.has_axes and op.inplace):
        return ()
    schedules = [schedule_of(kernel, kind) for kind in kernel.programs]
    return tuple(
        index
        for index, output in enumerate(op.outputs)
        if output.name in op.inplace
        and all(each.may_overwrite(output.name, op.inplace[output.name]) for each in schedules)
    )


def _mixed_options(op: Op, mixed: MixedCalls) -> tuple[str, ...]:
    return options(
        integers=tuple(map(python_name, mixed.integers)),
        exact_sets=tuple(argument_names(op, each) for each in mixed.exact_sets),
        exact=mixed.exact and mixed.exact.name,
        widens=mixed.widens,
    )


def _formula_part(op: Op, kernel: FormulaKernel, mixed: MixedCalls | None) -> Part:
    passed = Passed.to(op)
    variants = {kind.label: _variant(op, program) for kind, program in kernel.programs.items()}
    return Part(
        "kernel",
        "Formula",
        _device_fields(op) + mappings(variants=variants),
        (
            *options(
                promotes_to={low.label: high.label for low, high in kernel.promotes_to.items()},
                attributes=tuple(map(python_name, passed.attributes)),
                cost=_cost(kernel.programs.values()),
                tests=tuple((python_name(name), text) for name, text in passed.tests),
                models=tuple(map(python_name, passed.models)),
                optional_attributes=tuple(map(python_name, passed.optional)),
                unpromoted=argument_names(op, kernel.unpromoted),
                overwrites=_overwrites(op, kernel),
            ),
            *(_mixed_options(op, mixed) if mixed else ()),
            *([f"axes={python_literal(kernel.frame.order)}"] if kernel.has_axes else []),
        ),
    )


def _operand(operand: Operand) -> str:
    if not isinstance(operand, Reference):
        return python_literal(operand)
    words = filter(None, (python_name(operand.name), operand.part))
    return f"Ref({', '.join(map(python_literal, words))})"


def _param(operands: Iterable[Operand]) -> str:
    return python_tuple(map(_operand, operands))


def _call(call: Invocation, ops: Mapping[str, Op]) -> str:
    target = call.target.value
    if call.is_library_op:
        target = ops[target].invoked_form.torch_name
    parts = [python_literal(target), _param(call.arguments)]
    if call.keywords:
        pairs = (f'"{name.value}": {_operand(value)}' for name, value in call.keywords)
        parts.append(f"keywords={{{', '.join(pairs)}}}")
    return f"Invoke({', '.join([*parts, *options(results=call.results)])})"


def _indices(op: Op, outputs: Container[str]) -> tuple[int, ...]:
    return tuple(index for index, each in enumerate(op.outputs) if each.name in outputs)


def _hand_written_part(op: Op, kernel: HandWritten, ops: Mapping[str, Op]) -> Part:
    typed = op.infer_meta.dtypes if op.infer_meta else {}
    passes = [f"param={_param(kernel.param)}"] * bool(kernel.python)
    if kernel.invoke:
        passes.append(f"invoke={_call(kernel.invoke, ops)}")
    return Part(
        "kernel",
        "HandWritten",
        _device_fields(op) + mappings(files=literals(kernel.files), python=literals(kernel.python)),
        (
            *options(function=kernel.function if kernel.files else ""),
            *passes,
            *options(
                data_type=tuple(map(python_name, kernel.data_type)),
                promoted=argument_names(op, set(kernel.promoted) - typed.keys()),
                fixed_dtype=kernel.fixed_dtype,
                strided=argument_names(op, kernel.strided) if kernel.files else (),
                strided_outputs=_indices(op, kernel.strided),
                unread=argument_names(op, kernel.unread),
                is_launcher=kernel.is_launcher,
                takes_any_dtype=kernel.takes_any_dtype,
                python_in_place=kernel.python_in_place,
                replay=kernel.replay,
                installed=kernel.installed,
                takes_batch=takes_batch(op, ops),
                reference="" if op.item or op.invoke else op.testing.reference,
            ),
        ),
    )


def _shapes_part(op: Op, rule: InferMeta) -> Part:
    names = tuple(argument.name for argument in op.arguments)
    return Part(
        "shapes",
        "Shapes",
        mappings(
            dtypes=literals(rule.dtypes),
            counts={name: _operand(count) for name, count in rule.counts.items()},
        )
        + tuples(requirements=shape_requirements(op)),
        (
            *options(arguments=names, outputs=tuple(output.name for output in op.outputs)),
            *options(axes=rule.axes and str(rule.axes), func=rule.func),
            *options(sizes=dict(rule.sizes), filled=rule.filled, dynamic=rule.dynamic),
            *options(tails=dict(rule.tails)),
            *[f"param={_param(rule.param)}"] * (rule.axes is None),
        ),
    )


def _parts(op: Op, ops: Mapping[str, Op], mixed: MixedCalls | None) -> Iterator[Part]:
    if isinstance(op.kernel, FormulaKernel):
        yield _formula_part(op, op.kernel, mixed)
    else:
        yield _hand_written_part(op, op.kernel, ops)
    if op.infer_meta:
        yield _shapes_part(op, op.infer_meta)
    if op.backward:
        yield backward_part(op, op.backward)


def _entry(
    op: Op, ops: Mapping[str, Op], mixed: Mapping[str, MixedCalls], *, is_stage: bool = False
) -> EntryView:
    deferred = set() if is_stage else deferrable(op)
    own = options(
        is_backward=op.is_backward,
        output_mask=op.output_mask,
        intermediates=_indices(op, op.intermediates),
        views=_indices(op, op.views),
        mutates=tuple(map(python_name, op.mutates)),
        item=op.item and op.item.name,
        autocast="" if op.autocast == "off" else op.autocast,
        side_effects=op.has_side_effects,
        uncapturable=not op.capturable,
        collective=op.collective,
        defaults=unspelt_defaults(op),
        is_stage=is_stage,
        deferrable=argument_names(op, deferred),
        deferred_schemas=tuple(deferred_schemas(op, deferred)),
        flops=op.flops,
    )
    written = tuple(map(python_literal, schemas(op)))
    requirements = tuple(call_requirements(op))
    return EntryView(
        origin(op), op.name, written, own, requirements, tuple(_parts(op, ops, mixed.get(op.name)))
    )


def _uses_project(op: Op) -> bool:
    functions = [op.invoke and op.invoke.target.value, op.infer_meta and op.infer_meta.func]
    functions += [op.spmd_rule, op.flops]
    has_kernels = bool(op.hand_written and op.kernel.dtypes)
    return has_kernels or any(name and name.count(":") == 1 for name in functions)


def _project(
    library: Library, root: str, build: Mapping[str, BuildOptions], has_modules: bool
) -> str:
    has_hooks = any(each.signature or each.adapt for each in library.mappings)
    if not (has_modules or has_hooks or any(map(_uses_project, library.ops))):
        return "None"
    given = {device: ", ".join(options(**asdict(each))) for device, each in build.items()}
    pairs = [f'"{device}": BuildOptions({text})' for device, text in given.items() if text]
    arguments = [python_literal(root), *[f"{{{', '.join(pairs)}}}"] * bool(pairs)]
    return f"ProjectLayout({', '.join(arguments)})"


def table_view(
    library: Library,
    stages: Iterable[Op],
    mixed: Mapping[str, MixedCalls],
    root: str,
    build: Mapping[str, BuildOptions],
    has_modules: bool,
) -> TableView:
    ops = {op.name: op for op in library.ops}
    entries = (
        *(_entry(each.exact, ops, mixed, is_stage=True) for each in mixed.values() if each.exact),
        *(_entry(op, ops, mixed) for op in library.ops),
        *(_entry(op, ops, mixed, is_stage=True) for op in stages),
    )
    return TableView(FORMAT, _project(library, root, build, has_modules), entries)
