"""The view of a package's `_table.py`, which tells the runtime about each op."""

from collections.abc import Iterable, Set
from dataclasses import dataclass

from opwright.emit.kernels import attribute_order, source_path
from opwright.emit.schemas import output_mask, schemas
from opwright.emit.text import origin, python_literal, python_tuple
from opwright.formula.functions import COMPARISONS, lookup
from opwright.formula.lower import Program, leaf_names
from opwright.names import python_name
from opwright.spec.model import Argument, Backward, Library, Op, Origin


@dataclass(frozen=True, slots=True)
class BackwardView:
    op: str
    node: str
    sources: str
    gradients: tuple[str, ...]
    #: Keyword arguments that differ from their defaults.
    options: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class EntryView:
    origin: str
    name: str
    schemas: tuple[str, ...]
    sources: tuple[tuple[str, str], ...]
    dtypes: tuple[tuple[str, str], ...]
    variants: tuple[tuple[str, str], ...]
    options: tuple[str, ...]
    backward: BackwardView | None


def _strings(values: Iterable[str]) -> str:
    return python_tuple(map(python_literal, values))


def _arguments(op: Op, chosen: Set[str]) -> str:
    return _strings(python_name(each.name) for each in op.arguments if each.name in chosen)


def _variant(op: Op, program: Program) -> str:
    reads = leaf_names(program.outputs, "tensor")
    compared = {
        arg.name
        for node in program.varying
        if node.op in COMPARISONS
        for arg in node.args
        if arg.op == "tensor"
    }
    sets = {"reads": reads, "masks": program.typer.masks, "compared": compared}
    parts = [f"{key}={_arguments(op, names)}" for key, names in sets.items() if names]
    return f"Variant({', '.join([_strings(k.label for k in program.output_kinds), *parts])})"


def _cost(programs: Iterable[Program]) -> int:
    return max(
        max(1, sum(lookup(node.op).cost for node in program.varying if node.args))
        for program in programs
    )


def _source(op: Op, argument: Argument, origin: Origin) -> str:
    if origin.of == "default":
        return f'Source("constant", {python_literal(argument.default)})'
    which = python_name(op.arguments[origin.index].name) if origin.of == "input" else origin.index
    return f'Source("{origin.of}", {python_literal(which)})'


def _passed_through(backward: Backward, position: int) -> int | None:
    """The output whose gradient this one simply equals, so that no kernel need run."""
    assert backward.op.kernel
    results = {program.outputs[position] for program in backward.op.kernel.programs.values()}
    for argument, source in zip(backward.op.arguments, backward.origins, strict=True):
        is_same = all(each.op == "tensor" and each.name == argument.name for each in results)
        if is_same and source.of == "output_grad":
            return source.index
    return None


def _backward(op: Op, backward: Backward) -> BackwardView:
    pairs = list(zip(backward.op.arguments, backward.origins, strict=True))
    saved = {argument.name for argument, origin in pairs if origin.of in ("input", "output")}
    gradients = []
    for position, gradient in enumerate(backward.gradients):
        parts = [python_literal(python_name(op.arguments[gradient.input].name))]
        if (same_as := _passed_through(backward, position)) is not None:
            parts.append(f"same_as={same_as}")
        elif needs := gradient.needs & saved:
            parts.append(f"needs={_arguments(backward.op, needs)}")
        gradients.append(f"Gradient({', '.join(parts)})")
    constant_in = {op.arguments[index].name for index in backward.constant_in}
    options = [f"constant_in={_arguments(op, constant_in)}"] if constant_in else []
    return BackwardView(
        backward.op.name,
        "".join(word[:1].upper() + word[1:] for word in op.name.split("_")) + "Backward",
        python_tuple(_source(op, *pair) for pair in pairs),
        tuple(gradients),
        (*options, *["separable=True"] * bool(backward.op.derived_from)),
    )


def _entry(op: Op) -> EntryView:
    kernel = op.kernel
    assert kernel
    options = []
    if kernel.promotes_to:
        pairs = (f'"{low.label}": "{high.label}"' for low, high in kernel.promotes_to.items())
        options.append(f"promotes_to={{{', '.join(pairs)}}}")
    if attributes := attribute_order(op):
        options.append(f"attributes={_strings(map(python_name, attributes))}")
    if mask := output_mask(op):
        options.append(f'output_mask="{mask}"')
    return EntryView(
        origin(op),
        op.name,
        tuple(map(python_literal, schemas(op))),
        tuple((device, source_path(op, device)) for device in kernel.dtypes),
        tuple(
            (device, " ".join(d.name for d in listed)) for device, listed in kernel.dtypes.items()
        ),
        tuple((kind.label, _variant(op, program)) for kind, program in kernel.programs.items()),
        (*options, f"cost={_cost(kernel.programs.values())}"),
        _backward(op, op.backward) if op.backward else None,
    )


def table_view(library: Library) -> tuple[EntryView, ...]:
    return tuple(map(_entry, library.ops))
