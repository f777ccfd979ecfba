"""The view of a package's `__init__.py`."""

import textwrap
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace

from opwright.base.names import buffered_name, python_name
from opwright.compiler.kernel import FormulaKernel
from opwright.emit.schemas import defaulted_tail, may_be_none, number_sets
from opwright.emit.text import docstring, origin, python_literal
from opwright.spec.model import Argument, Form, Library, Op

_BUILTINS = frozenset({"bool", "complex", "float", "int", "list", "str", "tuple", "globals"})
_LINE_LENGTH = 100


@dataclass(frozen=True, slots=True)
class WrapperView:
    origin: str
    name: str
    #: From `def` to the colon.
    signature: str
    doc: str
    body: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class WrappersView:
    package: str
    namespace: str
    #: What `register` gets.
    arguments: str
    imports: tuple[str, ...]
    exports: tuple[str, ...]
    wrappers: tuple[WrapperView, ...]
    #: Statements that make an op whose name is a keyword reachable through `getattr`.
    aliases: tuple[str, ...]


class _Spelling:
    """Spells the names that annotations need, which an op of the same name would hide."""

    def __init__(self, wrappers: Set[str]) -> None:
        self._wrappers = wrappers
        self.imports: set[str] = set()

    def __call__(self, name: str) -> str:
        module = "builtins" if name in _BUILTINS else "torch" if name == "Tensor" else "typing"
        if name in self._wrappers:
            self.imports.add(f"from {module} import {name} as __{name}")
            return f"__{name}"
        if module != "builtins":
            self.imports.add(f"from {module} import {name}")
        return name


def _annotation(argument: Argument, may_be_number: bool, spell: _Spelling) -> str:
    type_ = argument.type
    if type_.family.is_symbol:
        spell.imports.add("import torch as _torch")
        choices = [type_.family.annotation, spell("str")]
    else:
        item = spell(type_.family.annotation)
        choices = [f"{spell('Sequence')}[{item}]"] * type_.is_sequence
        choices += [] if type_.is_list else [item]
    choices += [spell("complex")] if may_be_number else []
    return " | ".join(choices + ["None"] * argument.optional)


def _returns(op: Op, form: Form, spell: _Spelling) -> str:
    results = [
        (f"{spell('list')}[{spell('Tensor')}]" if output.type.is_list else spell("Tensor"))
        + " | None" * may_be_none(op, form, output)
        for output in (op.outputs[index] for index in op.visible_outputs)
    ]
    if not results:
        return "None"
    return results[0] if len(results) == 1 else f"{spell('tuple')}[{', '.join(results)}]"


def _takes_out(op: Op, form: Form) -> bool:
    return op.takes_out and not form.in_place


def _body(op: Op, form: Form) -> Iterator[str]:
    arguments = [*(python_name(each.name) for each in op.arguments), *["-1"] * bool(op.output_mask)]

    def call(name: str, *first: str) -> str:
        return f"(_traced if _compiling() else _eager).{name}({', '.join([*first, *arguments])})"

    if _takes_out(op, form):
        yield "if out is not None:"
        yield f"    return {call(buffered_name(form.torch_name), 'out')}"
    if len(op.visible_outputs) == len(op.declared_outputs):
        yield f"{'return ' * bool(op.declared_outputs)}{call(form.torch_name)}"
    else:
        yield f"_results = {call(form.torch_name)}"
        yield f"return {', '.join(f'_results[{i}]' for i in op.visible_outputs)}"


def _signature(op: Op, form: Form, spell: _Spelling) -> str:
    numbers = frozenset().union(*number_sets(op, form))
    defaults = [
        python_literal(each.default) if each.optional or each.default is not None else None
        for each in op.arguments
    ]
    parameters = [
        f"{python_name(each.name)}: {_annotation(each, each.name in numbers, spell)}"
        + (f" = {default}" if default else "")
        for each, default in zip(op.arguments, defaulted_tail(defaults), strict=True)
    ]
    returns = _returns(op, form, spell)
    if _takes_out(op, form):
        parameters += ["*", f"out: {returns.removesuffix(' | None')} | None = None"]
    line = f"def {form.wrapper}({', '.join(parameters)}) -> {returns}:"
    if len(line) <= _LINE_LENGTH:
        return line
    listed = "".join(f"    {each},\n" for each in parameters)
    return f"def {form.wrapper}(\n{listed}) -> {returns}:"


def plain_signature(op: Op, form: Form) -> str:
    """As a reader would write it."""
    text = _signature(op, form, _Spelling(set()))
    return text.removeprefix("def ").removesuffix(":").replace("_torch.", "torch.")


def _formula_paragraphs(op: Op, kernel: FormulaKernel) -> list[str]:
    whole = "For each element"
    if (rule := (op.unpacked or op).infer_meta) and (axes := rule.axes):
        inputs = axes.inputs[:-1] if op.takes_key else axes.inputs
        written = replace(axes, inputs=inputs, outputs=axes.outputs[: len(op.declared_outputs)])
        whole = f"With the axes ``{str(written).rstrip()}``"
    labels: dict[str, list[str]] = {}
    for kind in kernel.programs:
        labels.setdefault(kernel.formulas[kind].text, []).append(kind.label)
    return [
        (whole if len(labels) == 1 else f"For {', '.join(kinds)} operands")
        + f"::\n\n{textwrap.indent(text, '    ')}"
        for text, kinds in labels.items()
    ]


def _dtype_paragraph(op: Op) -> str:
    if op.invoke:
        return f"It invokes `{op.invoke.target.value}`."
    if (kernel := op.hand_written) and kernel.takes_any_dtype and kernel.dtypes:
        return f"It calls `{kernel.function}`, on {' and '.join(kernel.dtypes)}."
    devices: dict[str, list[str]] = {}
    for device, dtypes in op.kernel.dtypes.items():
        devices.setdefault(", ".join(map(str, dtypes)), []).append(device)
    sentences = [
        f"Kernels on {' and '.join(names)}: {listed}." for listed, names in devices.items()
    ]
    return textwrap.fill(" ".join(sentences) or "It has no kernel.", _LINE_LENGTH - 4)


def _doc(op: Op, form: Form) -> str:
    functional = op.forms[0].wrapper
    targets = " and ".join(f"`{python_name(name)}`" for name in op.inplace.values())
    if form.in_place and functional:
        return f'"""Like :func:`{functional}`, but overwrites {targets}."""'
    summary = f"The backward of `{op.forward.op.value}`." if op.forward else f"The op `{op.name}`."
    own = op.kernel_owner
    formulas = _formula_paragraphs(own, own.formula) if own.formula else []
    lists = ["The formula holds for each position of the lists."] * bool(
        own.over_lists and not op.uncut
    )
    paragraphs = [op.doc or summary, *formulas, *lists, _dtype_paragraph(own)]
    if form.in_place:
        paragraphs.append(f"It overwrites {targets}.")
    return docstring("\n\n".join(paragraphs))


def _import_order(line: str) -> tuple[bool, bool, str]:
    return "torch" in line, line.startswith("from"), line


def wrappers_view(library: Library, package: str, namespace: str) -> WrappersView:
    ops = sorted(library.ops, key=lambda op: op.name)
    forms = [(op, form, form.wrapper) for op in ops for form in op.forms if form.wrapper]
    spell = _Spelling({name for _, _, name in forms})
    wrappers = tuple(
        WrapperView(
            origin(op), name, _signature(op, form, spell), _doc(op, form), tuple(_body(op, form))
        )
        for op, form, name in forms
    )
    aliases = tuple(
        f'{spell("globals")}()["{op.name}"] = {name}'
        for op, form, name in forms
        if python_name(op.name) != op.name and not form.in_place
    )
    exports = tuple(sorted(wrapper.name for wrapper in wrappers))
    arguments = f'"{package}", __file__, _table.OPS, _table.PROJECT'
    arguments += f', "{namespace}"' if namespace != package else ""
    imports = tuple(sorted(spell.imports, key=_import_order))
    return WrappersView(package, namespace, arguments, imports, exports, wrappers, aliases)
