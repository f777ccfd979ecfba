"""The view of a package's `legacy.py`."""

from dataclasses import dataclass

from opwright.emit.records import options
from opwright.emit.text import origin, python_literal
from opwright.spec.model import LegacyArgument, LegacyMapping, Library, Reference


@dataclass(frozen=True, slots=True)
class MappingView:
    origin: str
    type: str
    arguments: tuple[str, ...]
    options: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class LegacyView:
    package: str
    mappings: tuple[MappingView, ...]
    unmapped: tuple[str, ...]


def _argument(each: LegacyArgument, is_listed: bool) -> str:
    argument, name = each.argument, python_literal(each.name)
    if each.name is None:
        return f"Constant({python_literal(each.value)})"
    if argument.is_tensor:
        own = options(
            is_list=argument.type.is_list, optional=argument.optional, unlisted=not is_listed
        )
        return f"Input({', '.join([name, *own])})"
    parts = [name, python_literal(str(argument.type))]
    if each.value is not None or argument.optional:
        parts.append(python_literal(each.value))
    parts += options(tensor=each.tensor, tensors=each.tensors)
    return f"Attribute({', '.join(parts)})"


def _mapping(mapping: LegacyMapping) -> MappingView:
    op, kernel = mapping.op, mapping.op.hand_written
    passed = {each.name for each in kernel.param if isinstance(each, Reference)} if kernel else ()
    is_whole = not (kernel and kernel.param)
    arguments = [_argument(a, is_whole or a.argument.name in passed) for a in mapping.arguments]
    # An op that has only an in-place wrapper updates its state, as an optimiser does.
    form = op.forms[1] if op.inplace and op.name.endswith("_") else op.invoked_form
    return MappingView(
        origin(op),
        python_literal(mapping.type),
        (*arguments, *["Constant(-1)"] * bool(op.output_mask)),
        options(
            op=form.torch_name,
            kernel=(kernel and kernel.function) or op.name,
            outputs=mapping.outputs,
            ignored_inputs=mapping.ignored_inputs,
            ignored_attrs=mapping.ignored_attrs,
            signature=mapping.signature,
            adapt=mapping.adapt,
        ),
    )


def legacy_view(library: Library, package: str) -> LegacyView:
    mappings = tuple(map(_mapping, library.mappings))
    unmapped = (
        f"{python_literal(t)}: {python_literal(op)}" for t, op in sorted(library.unmapped.items())
    )
    return LegacyView(package, mappings, tuple(unmapped))
