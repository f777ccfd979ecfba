"""The view of a package's `_table.py`, which tells the runtime about each op."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from opwright.base import op_table as table
from opwright.base.build_options import BuildOptions
from opwright.base.names import python_name
from opwright.compatibility import FORMAT
from opwright.compiler.forms.functions import COMPARISONS
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.ir.expr import Kind, leaf_names
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.passes.integers import read_exactly
from opwright.compiler.passes.lower import Program
from opwright.emit.cpp.kernel_lists import compiled_devices, source_path
from opwright.emit.cpp.uniforms import attributes_of
from opwright.emit.deferring import deferrable
from opwright.emit.flops import counted_products
from opwright.emit.records import spell
from opwright.emit.requirements import call_requirements, shape_requirements
from opwright.emit.schemas import deferred_schemas, schemas, unspelt_defaults
from opwright.emit.spmd import takes_batch
from opwright.emit.table_loops import with_loops
from opwright.emit.text import origin
from opwright.spec.link.block_ops import Blocked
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


@dataclass(frozen=True, slots=True)
class TableView:
    format: int
    project: str
    #: For each op, where it comes from and the Python that builds its entry.
    entries: tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Derived:
    """What some formulas need beside their kernels, by their names."""

    mixed: Mapping[str, MixedCalls]
    blocked: Mapping[str, Blocked]
    #: For a backward op, the forward that has a saver.
    forwards: Mapping[str, Op]


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(python_name, names))


def _arguments(op: Op, chosen: Container[str]) -> tuple[str, ...]:
    """Return the chosen names in the order of the op's arguments."""
    return _names(each.name for each in op.arguments if each.name in chosen)


def _indices(op: Op, outputs: Container[str]) -> tuple[int, ...]:
    return tuple(index for index, each in enumerate(op.outputs) if each.name in outputs)


def _source(op: Op, argument: Argument, origin: Origin) -> table.Source:
    if origin.of == "default":
        return table.Source("constant", argument.default)
    which = python_name(op.arguments[origin.index].name) if origin.of == "input" else origin.index
    return table.Source(origin.of, which)


def _passed_through(backward: Backward, position: int) -> int | None:
    """Return the output whose gradient equals the one at `position`, which then needs no kernel."""
    if not (backward.op.formula and backward.op.is_elementwise):
        return None
    results = {program.outputs[position] for program in backward.op.formula.programs.values()}
    for argument, source in backward.sources:
        is_same = all(each.op is INPUT and each.name == argument.name for each in results)
        if is_same and source.of == "output_grad":
            return source.index
    return None


def _backward(op: Op, backward: Backward) -> table.Backward:
    saved = {*backward.taken("input"), *backward.taken("output")}
    gradients, reader = [], backward.reader
    served = {op.arguments[index].name for index in reader.serves} if reader else set()
    for position, gradient in enumerate(backward.gradients):
        name = python_name(op.arguments[gradient.input].name)
        same_as = _passed_through(backward, position)
        needs = _arguments(backward.op, gradient.needs & saved) if same_as is None else ()
        gradients.append(table.Gradient(name, needs, same_as))
    return table.Backward(
        backward.op.name,
        node="".join(word[:1].upper() + word[1:] for word in op.name.split("_")) + "Backward",
        sources=tuple(_source(op, *pair) for pair in backward.sources),
        gradients=tuple(gradients),
        constant_in=_arguments(op, {op.arguments[index].name for index in backward.constant_in}),
        separable=bool(backward.op.derived_from),
        follows_entries=backward.follows_entries,
        reader=reader.op.name if reader else "",
        reader_serves=_arguments(op, served),
        saver=backward.saver.name if backward.saver else "",
    )


def _devices(op: Op) -> dict[str, table.Device]:
    own = op.hand_written or HandWritten()
    return {
        device: table.Device(
            tuple(each.name for each in dtypes),
            conditions={each.name: each.condition for each in dtypes if each.condition},
            source=source_path(op, device) if device in compiled_devices(op) else "",
            file=own.files.get(device, ""),
            python=own.python.get(device, ""),
        )
        for device, dtypes in op.kernel.dtypes.items()
    }


def _variant(op: Op, program: Program, derived: Derived) -> table.Variant:
    blocked = derived.blocked.get(op.name)
    compared = {
        arg.name
        for node in program.varying
        if node.op in COMPARISONS
        for arg in node.args
        if arg.op is INPUT
    }
    is_narrow = program.typer.kind == Kind.INTEGER and op.is_elementwise
    exact = read_exactly(program.outputs) if is_narrow else set()
    return table.Variant(
        tuple(kind.label for kind in program.output_kinds),
        reads=_arguments(op, leaf_names(program.outputs, INPUT) | op.tail_sources),
        masks=_arguments(op, program.typer.masks),
        compared=_arguments(op, compared),
        exact=_arguments(op, exact - program.typer.masks),
        dtypes=_names(program.stored) if any(program.stored) else (),
        in_double=program.needs_double,
        blocks=blocked.by_kind.get(program.typer.kind) if blocked else None,
        products=tuple(counted_products(op, program, derived.forwards.get(op.name))),
    )


def _formula(op: Op, kernel: FormulaKernel, derived: Derived) -> table.Formula:
    programs = kernel.programs.values()
    mixed = derived.mixed.get(op.name)
    costs = (sum(node.op.cost for node in each.varying if node.args) for each in programs)
    formula = table.Formula(
        devices=_devices(op),
        variants={each.typer.kind.label: _variant(op, each, derived) for each in programs},
        promotes_to={low.label: high.label for low, high in kernel.promotes_to.items()},
        unpromoted=_arguments(op, kernel.unpromoted),
        cost=max(1, *costs),
        attributes=attributes_of(op),
    )
    if kernel.has_axes:
        formula = with_loops(formula, op)
    if mixed is None:
        return formula
    return replace(
        formula,
        integers=_names(mixed.integers),
        exact_sets=tuple(_arguments(op, each) for each in mixed.exact_sets),
        exact=mixed.exact.name if mixed.exact else "",
        widens=mixed.widens,
    )


def _operand(operand: Operand) -> object:
    if isinstance(operand, Reference):
        return table.Ref(python_name(operand.name), operand.part or "")
    return operand


def _invoke(call: Invocation, ops: Mapping[str, Op]) -> table.Invoke:
    target = call.target.value
    return table.Invoke(
        ops[target].invoked_form.torch_name if call.is_library_op else target,
        arguments=tuple(map(_operand, call.arguments)),
        keywords={name.value: _operand(value) for name, value in call.keywords},
        results=call.results or (),
    )


def _hand_written(op: Op, kernel: HandWritten, ops: Mapping[str, Op]) -> table.HandWritten:
    typed = op.infer_meta.dtypes if op.infer_meta else {}
    return table.HandWritten(
        devices=_devices(op),
        invoke=_invoke(kernel.invoke, ops) if kernel.invoke else None,
        data_type=_names(kernel.data_type),
        promoted=_arguments(op, set(kernel.promoted) - typed.keys()),
        fixed_dtype=kernel.fixed_dtype,
        function=kernel.function if kernel.files else "",
        is_launcher=kernel.is_launcher,
        takes_any_dtype=kernel.takes_any_dtype,
        strided=_arguments(op, kernel.strided) if kernel.files else (),
        param=tuple(map(_operand, kernel.param)) if kernel.python else (),
        python_in_place=kernel.python_in_place,
        installed=kernel.installed,
        replay=kernel.replay,
        strided_outputs=_indices(op, kernel.strided),
        unread=_arguments(op, kernel.unread),
        takes_batch=takes_batch(op, ops),
        reference="" if op.item or op.keyed or op.invoke else op.testing.reference or "",
    )


def _shapes(op: Op, rule: InferMeta) -> table.Shapes:
    return table.Shapes(
        arguments=tuple(argument.name for argument in op.arguments),
        outputs=tuple(output.name for output in op.outputs),
        axes=str(rule.axes) if rule.axes else None,
        func=rule.func,
        param=() if rule.axes else tuple(map(_operand, rule.param)),
        dtypes=dict(rule.dtypes),
        counts={name: _operand(count) for name, count in rule.counts.items()},
        sizes=dict(rule.sizes),
        filled=rule.filled,
        dynamic=rule.dynamic,
        tails=dict(rule.tails),
        requirements=tuple(shape_requirements(op)),
    )


def _uncast(op: Op) -> tuple[str, ...]:
    if not (op.formula and op.autocast == "lower"):
        return ()
    words = op.formula.frame.words
    listed = (
        name for name in op.tensors_by_name if words(name).isdisjoint({"", "float16", "bfloat16"})
    )
    return _arguments(op, set(listed))


def _entry(
    op: Op, ops: Mapping[str, Op], derived: Derived, *, is_stage: bool = False
) -> tuple[str, str]:
    deferred = set() if is_stage else deferrable(op)
    entry = table.Op(
        op.name,
        schemas=tuple(schemas(op)),
        defaults=unspelt_defaults(op),
        deferrable=_arguments(op, deferred),
        deferred_schemas=tuple(deferred_schemas(op, deferred)),
        is_backward=op.is_backward,
        is_stage=is_stage,
        output_mask=op.output_mask,
        intermediates=_indices(op, op.intermediates),
        views=_indices(op, op.views),
        mutates=_names(op.mutates),
        item=op.item.name if op.item else "",
        keyed=op.keyed.name if op.keyed else "",
        autocast=cast(Any, op.autocast),
        uncast=_uncast(op),
        side_effects=op.has_side_effects,
        uncapturable=not op.capturable,
        collective=cast(Any, op.collective),
        flops=op.flops or "",
        requirements=tuple(call_requirements(op)),
        kernel=_formula(op, op.kernel, derived)
        if isinstance(op.kernel, FormulaKernel)
        else _hand_written(op, op.kernel, ops),
        shapes=_shapes(op, op.infer_meta) if op.infer_meta else None,
        backward=_backward(op, op.backward) if op.backward else None,
    )
    return origin(op), spell(entry, "    ")


def _uses_project(op: Op) -> bool:
    functions = [op.invoke and op.invoke.target.value, op.infer_meta and op.infer_meta.func]
    functions += [op.spmd_rule, op.flops]
    has_kernels = bool(op.hand_written and op.kernel.dtypes)
    return has_kernels or any(name and name.count(":") == 1 for name in functions)


def _project(
    library: Library, root: str, build: Mapping[str, BuildOptions], has_modules: bool
) -> table.ProjectLayout | None:
    has_hooks = any(each.signature or each.adapt for _, each in library.mappings)
    if not (has_modules or has_hooks or any(map(_uses_project, library.ops))):
        return None
    given = {device: each for device, each in build.items() if each != BuildOptions()}
    return table.ProjectLayout(root, given)


def table_view(
    library: Library,
    stages: Iterable[Op],
    derived: Derived,
    root: str,
    build: Mapping[str, BuildOptions],
    has_modules: bool,
) -> TableView:
    ops = {op.name: op for op in library.ops}
    steps = (op for each in derived.blocked.values() for op in each.ops)
    exact = (each.exact for each in derived.mixed.values() if each.exact)
    entries = (
        *(_entry(op, ops, derived, is_stage=True) for op in (*steps, *exact, *library.twins)),
        *(_entry(op, ops, derived) for op in library.ops),
        *(_entry(op, ops, derived, is_stage=True) for op in stages),
    )
    return TableView(FORMAT, spell(_project(library, root, build, has_modules), ""), entries)
