"""Reads a `kernel` section that has a formula."""

from collections.abc import Sequence

from opwright.base.types import TENSOR, Family
from opwright.diagnostics import MistakeError, Reporter, Span
from opwright.formula.dtypes import DEVICES
from opwright.formula.expr import Expr, Kind, attribute, postorder, tensor
from opwright.formula.kernel import FormulaKernel, build_kernel
from opwright.formula.parse import Formula, Scope, parse_formula
from opwright.formula.size import check_compile_time
from opwright.spec.keys import EXPR_CASES
from opwright.spec.model import Argument, Output
from opwright.spec.read.dtype_lists import read_dtypes
from opwright.spec.syntax.fields import Fields
from opwright.spec.syntax.yaml_tree import Map

# The kind of a Scalar is that of its value.
_ATTRIBUTE_KINDS = {
    Family.BOOL: Kind.BOOL,
    Family.INTEGER: Kind.INTEGER,
    Family.FLOAT: Kind.FLOATING,
}


def _check_signature(arguments: Sequence[Argument], outputs: Sequence[Output], span: Span) -> None:
    parts: list[Argument | Output] = [*arguments, *outputs]
    for part in parts:
        family = part.type.family
        if family.is_symbol or (family is Family.TENSOR and part.type != TENSOR):
            message = f"an op with a formula cannot have a `{part.type}`"
            hint = "formulas take single tensors, and get their dtype and device from those"
            raise MistakeError("formula-type", message, part.span, hint)
    if not any(argument.is_tensor and not argument.optional for argument in arguments):
        hint = "give the op a `Tensor` argument that is not optional"
        raise MistakeError("formula-type", "a formula needs a tensor for its shape", span, hint)


def _leaf(argument: Argument) -> Expr | None:
    if argument.is_tensor:
        return tensor(argument.name)
    is_number = argument.type.family.is_number and not argument.type.is_sequence
    return attribute(argument.name) if is_number else None


def _read_formulas(section: Fields, scope: Scope) -> dict[Kind, Formula]:
    cases, labels = section, {"expr": "default"}
    if isinstance(section.nodes["expr"], Map):
        cases = section.section("expr")
        labels = {label: label for label in cases.keys if label in EXPR_CASES}
    parsed = {
        label: parse_formula(cases.texts(key), cases.nodes[key].span, scope)
        for key, label in labels.items()
    }
    chosen = {kind: parsed.get(kind.label) or parsed.get("default") for kind in Kind}
    return {kind: formula for kind, formula in chosen.items() if formula}


def _warn_of_inverted_flags(kernel: FormulaKernel, reporter: Reporter) -> None:
    """Python's `~True` is -2, which nobody means, so a formula reads it as `not`."""
    spans = {
        formula.spans[arg]
        for kind, program in kernel.programs.items()
        for formula in [kernel.formulas[kind]]
        for node in postorder(formula.outputs)
        if program.typer.kind_of(program.typer.lower(node)) != Kind.BOOL
        for arg in node.args[node.op == "where" :]
        if arg.op == "bitwise_not"
        and arg.uniform
        and program.typer.kind_of(program.typer.lower(arg)) == Kind.BOOL
    }
    for span in sorted(spans, key=lambda span: span.start):
        message = "`~` of a bool is read as `not` here, where Python would give -1 or -2"
        reporter.warning("formula-type", message, span, "write `not`")


def read_formula_kernel(
    section: Fields, arguments: Sequence[Argument], outputs: Sequence[Output], reporter: Reporter
) -> FormulaKernel | None:
    """None if there is a mistake, which has been reported."""
    node, errors_before = section.nodes["expr"], reporter.error_count
    leaves = {argument.name: _leaf(argument) for argument in arguments}
    optional = frozenset(argument.name for argument in arguments if argument.optional)
    with reporter.attempt():
        listed = read_dtypes(section, DEVICES, reporter)
        dtypes = listed if isinstance(listed, dict) else dict.fromkeys(DEVICES, listed)
    with reporter.attempt():
        _check_signature(arguments, outputs, node.span)
        scope = Scope(leaves, optional, [output.name for output in outputs])
        formulas = _read_formulas(section, scope)
    if reporter.error_count > errors_before:
        return None

    for dtype in (dtype for listed in dtypes.values() for dtype in listed):
        if dtype.kind not in formulas:
            hint = f"add a `{dtype.kind.label}` or `default` case, or change `kernel.dtypes`"
            raise MistakeError("formula-type", f"no formula covers {dtype.name}", node.span, hint)
    attributes = {
        argument.name: _ATTRIBUTE_KINDS.get(argument.type.family)
        for argument in arguments
        if leaves[argument.name] and not argument.is_tensor
    }
    kernel = build_kernel(formulas, attributes, dtypes)
    check_compile_time(kernel.programs, kernel.dtypes.values(), "this formula", node.span)
    _warn_of_inverted_flags(kernel, reporter)
    return kernel
